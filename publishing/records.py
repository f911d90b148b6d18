"""The published records."""

import json
from functools import cache
from pathlib import Path
from statistics import fmean
from typing import Any

import pandas as pd

from megatrain.bench.report.headline import leads, leads_over_offloading
from megatrain.bench.report.pooling import pooled
from megatrain.bench.report.runs import find_files, host_label, read_runs
from megatrain.config.migration import migrated
from megatrain.config.parsing import parse_config
from megatrain.launch.rates import rates

ROOT = Path(__file__).parents[1]
PUBLISHED = ROOT / "results/published"
SUPPORTING = ROOT / "results/supporting"  # runs that the docs cite, and that would only crowd the report

HOSTS = {"Intel Xeon, 300 MiB cache": "faster", "Intel Xeon, 105 MiB cache": "slower"}

Record = dict[str, Any]


def host_of(record: Record) -> str:
    return HOSTS[host_label(record["environment"])]


def gpu_of(record: Record) -> str:
    return record["environment"]["gpu"].split()[1]


def precision_of(record: Record) -> str:
    """The record's settings that are not exact."""
    config = parse_config(record["config"])
    inexact = {
        "Adafactor": config.optim.name == "adafactor",
        "int8 moments": config.system.moments == "int8",
        "bf16 weights": config.system.weights == "bf16",
        "fp8": config.system.fp8,
    }
    return " and ".join(name for name, is_on in inexact.items() if is_on)


def records_in(folder: str) -> dict[str, Record]:
    """The records, oldest first, keyed by the six characters that end each file's name."""
    files = [file for place in (PUBLISHED, SUPPORTING) for file in sorted(place.glob(f"{folder}/*.json"))]
    return {file.stem[-6:]: migrated(json.loads(file.read_text())) for file in files}


def runs_under(*folders: Path) -> pd.DataFrame:
    """One row for each record, not pooled."""
    return read_runs(file for folder in folders for file in find_files(folder))[0]


@cache
def runs() -> pd.DataFrame:
    """The runs as the report sees them, each with its `record`."""
    found, records = pooled(runs_under(PUBLISHED, SUPPORTING)), records_in("*")
    return found.assign(record=[records[name[-11:-5]] for name in found["file"]])


def reference_runs(*folders: Path) -> pd.DataFrame:
    """The headline runs of `model=reference`, each marked if it is `unclipped`."""
    found = runs_under(*folders).query("experiment == 'headline' and layers == 12")
    return found.assign(unclipped=["optim.clip" in settings for settings in found["settings"]])


def clipped_leads(found: pd.DataFrame) -> pd.DataFrame:
    """Among `reference_runs`, each of a fully offloaded peer with clipping, with the engine's `lead` over it."""
    return leads_over_offloading(found).query("not unclipped")


def whole_7b_leads(*folders: Path) -> pd.DataFrame:
    """Each run of a peer on full or chat rows, with the `lead` that the engine's defaults have over it."""
    return leads(runs_under(*folders), "auto").query("model == '7b' and experiment in ('headline', 'chat')")


def timed_mean(record: Record, field: str) -> float:
    """Of a field with one value for each step, over the steps that the record's rates count."""
    return fmean(record[field][-rates(record)["timed_steps"] :])


def steady_seconds(record: Record) -> float:
    """In a steady step, the update runs beside a forward pass. The last step also waited for one that could not."""
    return record["step_seconds"][-1] - record["last_update_seconds"]
