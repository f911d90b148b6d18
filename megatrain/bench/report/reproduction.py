"""Lays our runs beside the paper's values, with one table and one plot for each of its own."""

import re
from collections.abc import Iterator
from typing import Any

import pandas as pd

from megatrain.bench.report import plots
from megatrain.bench.report.cells import (
    EMPTY,
    HEADINGS,
    Table,
    cell,
    labelled,
    median_speed_ups,
    number,
    ratio,
    system_order,
)
from megatrain.bench.report.paper import Shape, paper_values, projected_host_memory
from megatrain.bench.report.pooling import pooled
from megatrain.bench.report.runs import plain_text

_IDLE = "counts idle experts"  # which can pass the GPU's peak, so such a figure is not plotted
_CARDS = {24: "RTX 3090", 48: "RTX A6000"}  # the paper's, by the cap that stands for each


def paper_table(shape: Shape, all_runs: pd.DataFrame) -> Table:
    selected = shape.select(all_runs)
    command = f"python run.py -m experiment={shape.experiment}"
    if selected.empty:
        return Table(shape.experiment, shape.title, f"There are no runs of this yet: {command}", pd.DataFrame(), 0)
    ours, theirs = _ours(shape, selected), paper_values(shape.experiment)
    note = shape.note
    if lacking := [case for case in theirs["case"].unique() if case not in set(ours["case"])]:
        note += f" The paper also has {', '.join(lacking)}: {command}"
    if shape.experiment == "host_memory":
        theirs = projected_host_memory()
        cells, label_columns = pd.DataFrame(_memory_rows(ours, theirs)), 1
    else:
        cells, label_columns = pd.DataFrame(_rows(shape, ours, theirs)), 3
    both = pd.concat([ours.assign(ours=True), theirs.assign(ours=False)], ignore_index=True)
    plot = plots.experiment_plot(both[both["caveat"] != _IDLE], shape)
    return Table(shape.experiment, shape.title, note, cells, label_columns, plot)


def _ours(shape: Shape, selected: pd.DataFrame) -> pd.DataFrame:
    ours = pooled(selected.assign(lead=median_speed_ups(selected)), "hardware")
    ours = labelled(ours.assign(machine=ours["hardware"])).assign(source=ours["hardware"])
    ours["case"] = [shape.case(run) for run in ours.itertuples()]
    counts_idle = [
        shape.metrics[0] == "tflops_paper" and "model.shape.num_local_experts" in keys for keys in ours["settings"]
    ]
    ours["caveat"] = [_IDLE if idle else None for idle in counts_idle]
    order = {
        run.Index: (_case_order(run.case), run.source, run.setting, system_order(run.system))
        for run in ours.itertuples()
    }
    ours["setting"] = [_setting(run, ours, shape) for run in ours.itertuples()]
    return ours.loc[sorted(order, key=order.__getitem__)]


def _case_order(case: str) -> tuple[float, str]:
    size = re.match(r"\d+(\.\d+)?", case)
    return (float(size[0]), case) if size else (0, "" if case == "everything on" else case)


def _rows(shape: Shape, ours: pd.DataFrame, theirs: pd.DataFrame) -> Iterator[dict[str, str]]:
    metric = shape.metrics[0]
    for run in ours.itertuples():
        is_peer = not run.system.startswith("megatrain")
        figure = cell(run, metric, with_steps=False)
        if is_peer and pd.notna(run.lead):
            figure += f" (engine {ratio(run.lead)})"
        yield {
            shape.axis: run.case,
            "System": "megatrain" if shape.experiment == "ablation" and not is_peer else run.system,
            "Setting": run.setting,
            HEADINGS[metric]: figure,
            "The paper's (second-hand)": _paper_cell(run, theirs, shape),
            **{
                HEADINGS[other]: number(getattr(run, other)) if run.status == "ok" else EMPTY
                for other in shape.metrics[1:]
            },
        }


def _setting(run: Any, ours: pd.DataFrame, shape: Shape) -> str:
    """The GPU and the batch, and whatever else tells the row from another."""
    parts = [re.sub(r" \d+GB HBM\w*$", "", run.hardware), f"batch {number(run.batch)}"]
    if shape.model not in (None, run.model):
        parts.append(run.model)
    if pd.notna(run.gpu_cap_gb):
        parts.append(f"{run.gpu_cap_gb:g} GB")
    if run.kind == "folded":
        parts.append("folded")
    shown = ["case", "system", "hardware", "batch", "model", "gpu_cap_gb", "kind"]
    alike = ours[(ours[shown].fillna(0) == ours.loc[run.Index, shown].fillna(0)).all(axis=1)]["settings"]
    differing = [key for key, value in run.settings.items() if any(other.get(key) != value for other in alike)]
    return plain_text(", ".join(parts + [f"{key}={run.settings[key]}" for key in differing]))


def _paper_cell(run: Any, theirs: pd.DataFrame, shape: Shape) -> str:
    system = "megatrain" if run.system.startswith("megatrain") else run.system
    hardware = [_CARDS.get(run.gpu_cap_gb)] if shape.experiment == "small_gpu" else ["GH200", "H200"]
    same = (theirs["case"] == run.case) & theirs["system"].str.startswith(system) & theirs["hardware"].isin(hardware)
    found = next(theirs[same].assign(fastest_step=float("nan")).itertuples(), None)
    return EMPTY if found is None else cell(found, shape.metrics[0])


def _memory_rows(ours: pd.DataFrame, projected: pd.DataFrame) -> Iterator[dict[str, str]]:
    figures = {(row.case, row.system): f"{number(row.host_gb)} (projected)" for row in projected.itertuples()}
    for key, equal in ours[ours["status"] == "ok"].groupby(["case", "system"]):
        figures[key] = number(equal["host_gb"].median())
    cases = sorted({case for case, _ in figures}, key=_case_order)
    systems = sorted({system for _, system in figures}, key=system_order)
    systems = [system for system in systems if 2 * sum((case, system) in figures for case in cases) >= len(cases)]
    yield from ({"Model": case, **{system: figures.get((case, system), EMPTY) for system in systems}} for case in cases)
