"""Lays our runs beside the paper's values, in the shape of each of its tables."""

import re
from collections.abc import Iterator
from typing import Any

import pandas as pd

from megatrain.config import SYSTEMS
from megatrain.report import plots
from megatrain.report.cells import (
    EMPTY,
    HEADINGS,
    MISSING,
    Table,
    cell,
    labelled,
    metric_cells,
    ratio,
    speed_ups,
    system_name,
    system_order,
)
from megatrain.report.paper import Shape, paper_values, projected_host_memory
from megatrain.report.runs import latest

_ROW = ["case", "source", "setting", "machine", "workload"]
_IDLE = "counts idle experts"  # which can pass the GPU's peak, so such a figure is not plotted


def paper_tables(shape: Shape, all_runs: pd.DataFrame) -> Iterator[Table]:
    """The table itself, and then the engine's speed-ups if any can be formed."""
    runs = _combined(shape, all_runs)
    note = shape.note
    if not (runs["ours"] & (runs["status"] != MISSING)).any():
        note += f" There are no runs of this yet: python run.py -m experiment={shape.experiment}"
    rows = _grid_rows(shape, runs) if len(shape.metrics) == 1 else _list_rows(shape, runs)
    cells = pd.DataFrame(rows)
    label_columns = 3 if len(shape.metrics) == 1 else 4
    plot = plots.experiment_plot(runs[(runs["status"] != MISSING) & (runs["caveat"] != _IDLE)], shape)
    yield Table(shape.experiment, shape.title, note, cells, label_columns, plot)

    ratios = pd.DataFrame(_speed_up_rows(shape, runs))
    if shape.experiment not in ("host_memory", "ablation") and not ratios.empty:
        note = "How many times as fast as each baseline the engine was, on one machine and with equal settings."
        yield Table(f"{shape.experiment}_speed_up", f"{shape.title}: speed-ups", note, ratios.fillna(EMPTY), 4)


def _combined(shape: Shape, all_runs: pd.DataFrame) -> pd.DataFrame:
    ours = shape.select(all_runs)
    if not ours.empty:
        ours = labelled(latest(ours))
        ours = ours.assign(case=[shape.case(run) for run in ours.itertuples()], speed=ours["tokens_per_second"])
        if shape.metrics[0] == "tflops_paper":
            ours["caveat"] = [_IDLE if "model.shape.num_local_experts" in keys else None for keys in ours["settings"]]
    theirs = paper_values(shape.experiment)
    lacking = [case for case in theirs["case"].unique() if case not in set(ours.get("case", []))]
    gaps = pd.DataFrame({"case": lacking}).assign(source="ours", status=MISSING, system="megatrain host")
    parts = [ours.assign(ours=True), gaps.assign(ours=True), theirs.assign(ours=False, speed=theirs["tflops_paper"])]
    if shape.experiment == "host_memory":
        parts[1] = projected_host_memory().assign(ours=False)
    runs = pd.concat([part for part in parts if not part.empty] or parts, ignore_index=True)
    runs = runs.reindex(columns=dict.fromkeys([*runs.columns, *all_runs.columns, *_ROW, "speed", "caveat"]))
    runs[_ROW] = runs[_ROW].astype(object).fillna("")
    order = {
        row.Index: (_case_order(row.case), not row.ours, row.source, row.setting, system_order(row.system))
        for row in runs.itertuples()
    }
    return runs.loc[sorted(order, key=order.__getitem__)]


def _case_order(case: str) -> tuple[float, str]:
    size = re.match(r"\d+(\.\d+)?", case)
    return (float(size[0]), case) if size else (0, "" if case == "everything on" else case)


def _labels(shape: Shape, run: Any) -> dict[str, str]:
    return {shape.axis: run.case, "Source": run.source, "Setting": run.setting or EMPTY}


def _grid_rows(shape: Shape, runs: pd.DataFrame) -> Iterator[dict[str, str]]:
    systems = sorted(set(runs["system"]), key=system_order)
    for _, group in runs.groupby(_ROW, sort=False):
        first = next(group.itertuples())
        found = {run.system: cell(run, shape.metrics[0]) for run in group.itertuples()}
        gaps = {system: MISSING if first.ours and system_name(system) in SYSTEMS else EMPTY for system in systems}
        yield {**_labels(shape, first), **gaps, **found}


def _list_rows(shape: Shape, runs: pd.DataFrame) -> Iterator[dict[str, str]]:
    for run in runs.itertuples():
        figures = metric_cells(run, shape.metrics)
        figures[HEADINGS[shape.metrics[0]]] = cell(run, shape.metrics[0])
        yield {**_labels(shape, run), "System": run.system, **figures}


def _speed_up_rows(shape: Shape, runs: pd.DataFrame) -> Iterator[dict[str, str]]:
    runs = runs.assign(host=speed_ups(runs, "host", "speed"), auto=speed_ups(runs, "auto", "speed"))
    for _, group in runs.groupby(_ROW, sort=False):
        baselines = [run for run in group.itertuples() if not run.system.startswith("megatrain")]
        for placement in ("host", "auto"):
            if found := {run.system: value for run in baselines if pd.notna(value := getattr(run, placement))}:
                ratios = {f"over {system}": ratio(value) for system, value in found.items()}
                yield {**_labels(shape, baselines[0]), "Placement": placement, **ratios}
