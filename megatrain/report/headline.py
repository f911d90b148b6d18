"""`experiment=headline` at a glance: each system's step against the engine's."""

import math

import pandas as pd

from megatrain.bench.record import RESULTS
from megatrain.report.cells import GROUP, MISSING, Table, cell, labelled, ratio, speed_ups, system_order
from megatrain.report.plots import headline_plot
from megatrain.report.runs import latest

NAME = "headline"

_ENGINE = "megatrain host"
_NOTE = (
    "How many times as long a step takes as the engine's, with fp32 masters and all state on the host. Each ratio is "
    "measured on one machine, but a row may join machines with the same GPU; the next table has every run. From zero3 "
    "to zero3_tuned to reflow, the columns show how the ratio changes as the baseline is tuned."
)


def headline_table(all_runs: pd.DataFrame) -> Table:
    runs = _beside_the_engine(latest(all_runs[(all_runs["experiment"] == NAME) & all_runs["status"].isin(RESULTS)]))
    groups = [group for _, group in runs.groupby(["hardware", "workload"], sort=False) if len(group) > 1]
    systems = sorted({system for group in groups for system in group["system"]} - {_ENGINE}, key=system_order)
    rows, panels = [], []
    for group in groups:
        hardware, setting = group["hardware"].iloc[0], group["setting"].iloc[0]
        shown = {
            run.system: ratio(run.relative_step) if run.status == "ok" else cell(run, "relative_step")
            for run in group.itertuples()
        }
        rows.append({"GPU": hardware, "Workload": setting, **{name: shown.get(name, MISSING) for name in systems}})
        panels.append((f"{setting}\n{hardware}", group.sort_values("relative_step", kind="stable")))
    return Table(NAME, "The engine against its peers", _NOTE, pd.DataFrame(rows), 2, headline_plot(panels))


def _beside_the_engine(runs: pd.DataFrame) -> pd.DataFrame:
    """For each kind of GPU, workload and system, the latest run that shared its machine with one of the engine."""
    is_engine = (runs["system"] == _ENGINE) & (runs["status"] == "ok")
    runs = runs.assign(relative_step=speed_ups(runs, "host").mask(is_engine, 1.0), fastest_step=math.nan)
    runs = runs[is_engine.groupby([runs[key] for key in GROUP]).transform("any")]
    runs = runs.drop_duplicates(["hardware", "workload", "system"], keep="last")
    if runs.empty:
        return runs
    # Labels must tell workloads apart across machines too.
    return labelled(runs.assign(machine=runs["hardware"])).sort_values(["hardware", "model", "layers", "batch"])
