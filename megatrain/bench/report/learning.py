"""The loss curve of the largest model that trained on real text."""

import pandas as pd

from megatrain.bench.report.cells import COMMIT, Table, commit_cell, number
from megatrain.bench.report.plots import loss_plot

NAME = "learning"

_LEAST_STEPS = 10  # over fewer, a sound run's loss may rise by chance


def should_learn(runs: pd.DataFrame) -> pd.Series:
    """Random tokens teach nothing, and a folded run makes no update."""
    return runs["data"].astype(bool) & (runs["kind"] != "folded") & (runs["losses"].map(len) >= _LEAST_STEPS)


def learning_table(all_runs: pd.DataFrame) -> Table:
    """Of that model's runs, the longest."""
    runs = all_runs[should_learn(all_runs) & (all_runs["status"] == "ok")]
    runs = runs.assign(steps=runs["losses"].map(len)).sort_values(["parameters", "steps"], na_position="first").tail(1)
    rows = [
        {
            "Model": run.model,
            "System": run.system,
            "GPU": run.hardware,
            "Steps": f"{run.steps:,} x {number(run.batch)} rows",
            "Training loss": f"{run.losses[0]:.2f} to {run.losses[-1]:.2f}",
            COMMIT: commit_cell([run.commit]),
        }
        for run in runs.itertuples()
    ]
    panels = [(f"{row['Model']} on one {row['GPU']}: the loss goes from {row['Training loss']}", runs) for row in rows]
    return Table(NAME, "The largest model on real text", "Its longest run.", pd.DataFrame(rows), 1, loss_plot(panels))
