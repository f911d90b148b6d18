"""Lays our runs beside the paper's values, with one table and one plot for each of its own."""

import math
import re
from collections.abc import Iterator
from typing import Any

import pandas as pd

from megatrain.bench.report import paper_plots
from megatrain.bench.report.cells import (
    COMMIT,
    EMPTY,
    HEADINGS,
    PROJECTED,
    Table,
    cell,
    commit_cell,
    labelled,
    median_speed_ups,
    number,
    ratio,
    short_gpu,
    system_order,
)
from megatrain.bench.report.paper import Shape, paper_values, projected_host_gb
from megatrain.bench.report.pooling import current, pooled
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
        return _memory_table(shape, ours, note)
    papers = [_papers_run(run, theirs, shape) for run in ours.itertuples()]
    ours = ours.assign(
        paper_cell=[cell(run, shape.metrics[0]) if run else EMPTY for run in papers],
        paper_figure=[getattr(run, shape.metrics[0]) if run else math.nan for run in papers],
        paper_is_doubtful=[bool(run) and run.caveat == "doubtful" for run in papers],
    )
    plot = paper_plots.experiment_plot(ours[ours["caveat"] != _IDLE], theirs, shape)
    return Table(shape.experiment, shape.title, note, pd.DataFrame(_rows(shape, ours)), 3, plot)


def _ours(shape: Shape, selected: pd.DataFrame) -> pd.DataFrame:
    ours = pooled(selected.assign(lead=median_speed_ups(selected)), "hardware")
    ours = labelled(ours.assign(machine=ours["hardware"])).assign(source=ours["hardware"])
    keys = ["hardware", "workload", "system"]
    ours = ours.join(current(selected).groupby(keys)["commit"].agg(commit_cell).rename("commits"), on=keys)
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


def _rows(shape: Shape, ours: pd.DataFrame) -> Iterator[dict[str, str]]:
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
            "The paper's (second-hand)": run.paper_cell,
            **{
                HEADINGS[other]: number(getattr(run, other)) if run.status == "ok" else EMPTY
                for other in shape.metrics[1:]
            },
            COMMIT: run.commits,
        }


def _setting(run: Any, ours: pd.DataFrame, shape: Shape) -> str:
    """The GPU and the batch, and whatever else tells the row from another."""
    parts = [short_gpu(run.hardware), f"batch {number(run.batch)}"]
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


def _papers_run(run: Any, theirs: pd.DataFrame, shape: Shape) -> Any:
    system = "megatrain" if run.system.startswith("megatrain") else run.system
    hardware = [_CARDS.get(run.gpu_cap_gb)] if shape.experiment == "small_gpu" else ["GH200", "H200"]
    same = (theirs["case"] == run.case) & theirs["system"].str.startswith(system) & theirs["hardware"].isin(hardware)
    return next(theirs[same].assign(fastest_step=math.nan).itertuples(), None)


def _memory_table(shape: Shape, ours: pd.DataFrame, note: str) -> Table:
    figures = {key: (gb, PROJECTED) for key, gb in projected_host_gb().items()}
    finished = ours[(ours["status"] == "ok") & ours["host_gb"].notna()]
    for key, equal in finished.groupby(["case", "system"]):
        figures[key] = (equal["host_gb"].median(), "measured")
    cases = sorted({case for case, _ in figures}, key=_case_order)
    systems = sorted({system for _, system in figures}, key=system_order)
    systems = [system for system in systems if 2 * sum((case, system) in figures for case in cases) >= len(cases)]
    texts = {key: number(gb) + (f" ({kind})" if kind == PROJECTED else "") for key, (gb, kind) in figures.items()}
    commits = commit_cell(finished.loc[finished["system"].isin(systems), "commit"])
    cells = pd.DataFrame(
        {"Model": case, **{system: texts.get((case, system), EMPTY) for system in systems}, COMMIT: commits}
        for case in cases
    )
    return Table(shape.experiment, shape.title, note, cells, 1, paper_plots.memory_plot(figures, cases))
