"""The largest model that each system and setting trained on a machine."""

from collections.abc import Iterator

import pandas as pd

from megatrain.bench.report.cells import COMMIT, EMPTY, Table, commit_cell, labelled, metric_cells, number, system_order
from megatrain.bench.report.pooling import pooled
from megatrain.launch.record import RESULTS

NAME = "capacity"

_NOTE = (
    "The largest model that was tried and trained, unfolded. Where no larger one ran out of memory, the limit may lie "
    "above it. A row that is not exact is not the paper's full-precision AdamW, and the last column gives the state "
    "which that would need, at 14 bytes a parameter."
)
_EXACT_BYTES = 14


def capacity_table(all_runs: pd.DataFrame) -> Table:
    runs = all_runs[(all_runs["experiment"] == NAME) & all_runs["status"].isin(RESULTS)]
    runs = runs[runs["kind"] != "folded"]
    cells = pd.DataFrame([] if runs.empty else _rows(labelled(pooled(runs)))).fillna(EMPTY)
    return Table(NAME, "The largest model that trains", _NOTE, cells, 3)


def _rows(runs: pd.DataFrame) -> Iterator[dict[str, str]]:
    for (source, caps), group in runs.groupby([runs["source"], runs["settings"].map(_caps)]):
        for system in sorted(set(group["system"]), key=system_order):
            own = group[group["system"] == system]
            row = {"Machine": f"{source}{caps}", "System": system, "Exact": "yes" if own["exact"].all() else "no"}
            finished = own[own["status"] == "ok"].sort_values("parameters", kind="stable")
            if finished.empty:
                yield row | {"Largest model": "none", COMMIT: commit_cell(own["commit"])}
                continue
            *_, run = finished.itertuples()
            is_limit = ((own["status"] == "out_of_memory") & ~(own["parameters"] <= run.parameters)).any()
            yield {
                **row,
                "Largest model": run.model if is_limit else f"{run.model} or more",
                "Billions of parameters": number(run.parameters / 1e9),
                **metric_cells(run, ("tokens_per_second", "host_gb", "gpu_gb")),
                "Disk GB": number(run.on_disk_gb) if run.on_disk_gb else EMPTY,
                "Exact state, GB": number(_EXACT_BYTES * run.parameters / 1e9),
                COMMIT: commit_cell(own["commit"]),
            }


def _caps(settings: dict[str, object]) -> str:
    return "".join(f", {key}={value}" for key, value in sorted(settings.items()) if key.startswith("memory."))
