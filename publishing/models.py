"""Tables of the models that train and of those that do not, from the findings of tests/model/survey.py."""

import json
from collections import defaultdict
from collections.abc import Iterator
from typing import Any

from publishing.records import ROOT

_FINDINGS = json.loads((ROOT / "publishing/models.json").read_text())


def models_that_train() -> Iterator[dict[str, str]]:
    groups = defaultdict(list)
    for name, found in _FINDINGS["models"].items():
        if "packing" in found:
            groups[_abilities(found)].append(name)
    for (experts, kernels, packing, slices), names in sorted(groups.items()):
        heading = f"Trains in transformers {_FINDINGS['transformers']}"
        yield {heading: _listed(names), "Experts": experts, "Kernels": kernels, "Packing": packing, "Slices": slices}


def models_that_do_not() -> Iterator[dict[str, str]]:
    groups, untried = defaultdict(list), []
    for name, found in _FINDINGS["models"].items():
        if "refused" in found:
            cause = found["refused"].partition(" (")[0].rstrip(".")
            groups["its layers share weights" if cause.endswith("shared between layers") else cause].append(name)
        elif "untried" in found:
            untried.append(name)
    for cause, names in sorted(groups.items()):
        yield {"Others": _listed(names), "Finding": f"Refused: {cause}"}
    yield {"Others": _listed(untried), "Finding": "Unknown: plain transformers did not train our small version either"}


def _abilities(found: dict[str, Any]) -> tuple[str, str, str, str]:
    experts = "with balancing loss" if found.get("balancing") else "yes" if found["experts"] else ""
    return experts, ", ".join(found["scans"]), "yes" if found["packing"] else "", "yes" if found["slices"] else ""


def _listed(names: list[str]) -> str:
    return ", ".join(f"`{name}`" for name in names)
