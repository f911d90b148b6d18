"""Where the time went: each run's split of a step, and the timelines that runs were asked to keep."""

import pandas as pd

from megatrain.bench.report.cells import Table, labelled, number
from megatrain.bench.report.plots import timeline_plot
from megatrain.bench.report.pooling import pooled

NAME = "step_split"

_NOTE = (
    "Seconds of the mean timed step, as the compute stream saw them. The wait for the update includes a share of the "
    "last one, which no forward pass hides. A baseline is timed from outside: its wait for the update is its "
    "optimizer's step, and any wait within forward or backward counts as compute. A timeline shows the last two steps "
    "of a run with measure.timeline=true."
)
_PARTS = {"Compute": "compute", "Waiting for the update": "update_wait", "Waiting for transfers": "transfer_wait"}


def split_table(all_runs: pd.DataFrame) -> Table:
    runs = labelled(pooled(all_runs))
    runs = runs[runs["compute"].notna()].sort_values(["source", "model", "layers", "width", "seq_len", "batch"])
    cells = pd.DataFrame(
        {
            "Machine": run.source,
            "Workload": run.setting,
            "System": run.system,
            "Step": number(run.step_seconds),
            **{heading: _seconds(getattr(run, part)) for heading, part in _PARTS.items()},
        }
        for run in runs.itertuples()
    )
    timelines = [(f"{run.system}: {run.setting} ({run.source})", run.timeline) for run in runs.itertuples()]
    plot = timeline_plot([(title, spans) for title, spans in timelines if spans])
    return Table(NAME, "Where a step goes", _NOTE, cells, 3, plot)


def _seconds(value: float) -> str:
    return "not separated" if pd.isna(value) else f"{value:.3f}"
