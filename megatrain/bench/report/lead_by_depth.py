"""The engine's lead in the paper's comparison at 14B, on as many of the model's layers as ran."""

import pandas as pd

from megatrain.bench.report.cells import COMMIT, EMPTY, Table, commit_cell, number, speed_ups
from megatrain.bench.report.headline import lead_cell, offloads_everything
from megatrain.bench.report.paper import of_model
from megatrain.bench.report.paper_plots import lead_by_depth_plot
from megatrain.bench.report.pooling import current, drifted

NAME = "lead_by_depth"

_NOTE = (
    "14B cut to its first layers, at batch 96 on rows of 1,024 tokens. The engine and stock zero3 both keep all "
    "state on the host."
)


def leads_at_14b(all_runs: pd.DataFrame) -> pd.DataFrame:
    """Each run of a fully offloaded peer in the paper's setting but for its depth, with the engine's `lead` over it."""
    runs = current(of_model(all_runs, "14b"))
    is_free = runs["settings"].map(lambda keys: not any(key.startswith(("memory.", "optim.clip")) for key in keys))
    runs = runs[is_free.astype(bool) & (runs["batch"] == 96) & (runs["seq_len"] == 1024) & (runs["layers"] <= 48)]
    runs = runs.assign(lead=speed_ups(runs, "host"), drifted=runs["machine"].isin(drifted(all_runs)))
    return runs[runs["lead"].notna() & ~runs["system"].str.startswith("megatrain") & offloads_everything(runs)]


def lead_by_depth_table(all_runs: pd.DataFrame) -> Table:
    """Empty with fewer than two depths, which show no trend."""
    runs = leads_at_14b(all_runs[all_runs["hardware"] != "CPU"]).query("system == 'zero3'")
    if runs["layers"].nunique() < 2:
        runs = runs.iloc[:0]
    cells = pd.DataFrame(
        {
            "Layers": f"{number(own['layers'].iloc[0])} of 48",
            "GPU": own["hardware"].iloc[0],
            "Host": own["host"].iloc[0] or EMPTY,
            "Lead over zero3": lead_cell(own),
            COMMIT: commit_cell(own["commit"]),
        }
        for _, own in runs.groupby(["hardware", "host", "layers"])
    )
    return Table(NAME, "The lead over ZeRO-3 as the model deepens", _NOTE, cells, 3, lead_by_depth_plot(runs))
