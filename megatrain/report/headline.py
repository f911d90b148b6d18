"""`experiment=headline` at a glance: each system's step against the engine's."""

import math

import pandas as pd

from megatrain.bench.record import RESULTS
from megatrain.report.cells import GROUP, MISSING, Table, cell, labelled, ratio, speed_ups, system_order
from megatrain.report.plots import headline_plot
from megatrain.report.runs import latest

NAME = "headline"
AUTO_NAME = "headline_auto"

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
    others = {system for group in groups for system in group["system"]} - {f"megatrain {placement}"}
    systems, rows = sorted(others, key=system_order), []
    for group in groups:
        hardware, setting = group["hardware"].iloc[0], group["setting"].iloc[0]
        shown = {
            run.system: ratio(run.relative_step) if run.status == "ok" else cell(run, "relative_step")
            for run in group.itertuples()
        }
        rows.append({"GPU": hardware, "Workload": setting, **{name: shown.get(name, MISSING) for name in systems}})
    return pd.DataFrame(rows)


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
