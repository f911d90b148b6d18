"""`experiment=headline` at a glance: each system's step against the engine's."""

import math
from typing import Any

import pandas as pd

from megatrain.bench.record import RESULTS
from megatrain.report.cells import GROUP, MISSING, Table, cell, labelled, ratio, speed_ups, system_order
from megatrain.report.plots import headline_plot
from megatrain.report.runs import latest

NAME = "headline"
AUTO_NAME = "headline_auto"

_PARTLY_OFFLOADED = "zero3_tuned, offload_ratio="
_BEST_RATIO = "zero3_tuned, best offload_ratio"
_NOTE = (
    "How many times as long a step takes as the engine's, with fp32 masters and all state on the host. Each ratio is "
    'measured on one machine, but a row may join machines with the same GPU; "Systems compared" has every run. '
    "From zero3 to zero3_tuned to reflow, the columns show how the ratio changes as the baseline is tuned."
)
_AUTO_NOTE = (
    "The same against the engine with placement=auto, which keeps state in spare GPU memory. Its like-for-like peers "
    "are zero3_tuned with an offload_ratio below 1, and native."
)


def headline_table(all_runs: pd.DataFrame) -> Table:
    groups = _groups(all_runs, "host")
    panels = [
        (f"{group['setting'].iloc[0]}\n{group['hardware'].iloc[0]}", group.sort_values("relative_step", kind="stable"))
        for group in groups
    ]
    return Table(NAME, "The engine against its peers", _NOTE, _cells(groups, "host"), 2, headline_plot(panels))


def auto_table(all_runs: pd.DataFrame) -> Table:
    cells = _cells(_groups(all_runs, "auto"), "auto")
    return Table(AUTO_NAME, "With state in spare GPU memory", _AUTO_NOTE, cells, 2)


def _groups(all_runs: pd.DataFrame, placement: str) -> list[pd.DataFrame]:
    runs = latest(all_runs[(all_runs["experiment"] == NAME) & all_runs["status"].isin(RESULTS)])
    runs = _beside_the_engine(runs, placement)
    return [group for _, group in runs.groupby(["hardware", "workload"], sort=False) if len(group) > 1]


def _cells(groups: list[pd.DataFrame], placement: str) -> pd.DataFrame:
    shown = [{run.system: _ratio_cell(run) for run in group.itertuples()} for group in groups]
    if len({system for row in shown for system in row if system.startswith(_PARTLY_OFFLOADED)}) > 1:
        shown = [_with_best_ratio(row, group) for row, group in zip(shown, groups, strict=True)]
    systems = sorted({system for row in shown for system in row} - {f"megatrain {placement}"}, key=system_order)
    return pd.DataFrame(
        {"GPU": group["hardware"].iloc[0], "Workload": group["setting"].iloc[0]}
        | {system: row.get(system, MISSING) for system in systems}
        for row, group in zip(shown, groups, strict=True)
    )


def _ratio_cell(run: Any) -> str:
    return ratio(run.relative_step) if run.status == "ok" else cell(run, "relative_step")


def _with_best_ratio(row: dict[str, str], group: pd.DataFrame) -> dict[str, str]:
    """Of the partly offloaded settings, only the one that comes closest to the engine stays."""
    tried = list(group[group["system"].str.startswith(_PARTLY_OFFLOADED)].sort_values("relative_step")["system"])
    if not tried:
        return row
    best = f"{row[tried[0]]} ({tried[0].partition(', ')[2]}; {len(tried)} tried)"
    return {system: text for system, text in row.items() if system not in tried} | {_BEST_RATIO: best}


def _beside_the_engine(runs: pd.DataFrame, placement: str) -> pd.DataFrame:
    """For each kind of GPU, workload and system, the latest run that shared its machine with one of the engine."""
    is_engine = (runs["system"] == f"megatrain {placement}") & (runs["status"] == "ok")
    runs = runs.assign(relative_step=speed_ups(runs, placement).mask(is_engine, 1.0), fastest_step=math.nan)
    runs = runs[is_engine.groupby([runs[key] for key in GROUP]).transform("any")]
    runs = runs.drop_duplicates(["hardware", "workload", "system"], keep="last")
    if runs.empty:
        return runs
    # Labels must tell workloads apart across machines too.
    runs = labelled(runs.assign(machine=runs["hardware"], changed=runs["settings"].map(len)))
    return runs.sort_values(["hardware", "model", "layers", "changed", "batch"])
