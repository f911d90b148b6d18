"""How far the loss falls under each setting, beside native PyTorch and beside the effect of another seed."""

import math
from collections.abc import Iterator

import pandas as pd

from megatrain.bench.report.cells import COMMIT, EMPTY, Table, commit_cell, number, system_order
from megatrain.bench.report.plots import loss_plot
from megatrain.bench.report.pooling import pooled, workloads_but_for

NAME = "convergence"

_NOTE = (
    "The loss on held-out rows after the last step, with the lowest seed, and at the best of the learning rates that "
    "were tried with that seed. The gap is to native PyTorch with the same seed. A gap means little unless it exceeds "
    "the spread, which is the range of the final loss over the seeds."
)
_VARIED = ("train.seed", "optim.name", "optim.lr", "optim.clip")  # among runs that learn the same rows


def has_final_loss(runs: pd.DataFrame) -> pd.Series:
    return (runs["experiment"] == NAME) & (runs["status"] == "ok") & runs["eval_loss"].notna()


def convergence_table(all_runs: pd.DataFrame) -> Table:
    runs = all_runs[has_final_loss(all_runs)]
    rows, panels = [], []
    if not runs.empty:
        runs = pooled(runs).assign(
            seed=lambda runs: [values.get("train.seed", 0) for values in runs["settings"]],
            lr=lambda runs: [values.get("optim.lr", math.nan) for values in runs["settings"]],
        )
        for _, group in runs.groupby(workloads_but_for(runs, *_VARIED)):
            best = group.sort_values(["seed", "eval_loss"]).drop_duplicates("system")
            best = best.sort_values("system", key=lambda systems: systems.map(system_order))
            first = best.iloc[0]
            title = f"{first['model']}, {first['data']}, {len(first['losses']):,} x {number(first['batch'])} rows"
            rows += [{"Workload": title, **row} for row in _rows(best, group)]
            panels.append((title, best))
    return Table(NAME, "Convergence", _NOTE, pd.DataFrame(rows), 2, loss_plot(panels))


def _rows(best: pd.DataFrame, group: pd.DataFrame) -> Iterator[dict[str, str]]:
    native = group[group["system"] == "native"].groupby("seed")["eval_loss"].min()
    for run in best.itertuples():
        own = group[group["system"] == run.system]
        seeds = own[own["lr"] == run.lr].groupby("seed")["eval_loss"].last()
        gap = run.eval_loss / native.get(run.seed, math.nan) - 1
        yield {
            "System": run.system,
            "GPU": run.hardware,
            "Learning rate": f"{run.lr:g}",
            "Rates tried": str(own.loc[own["seed"] == run.seed, "lr"].nunique()),
            "Final loss": f"{run.eval_loss:.4f}",
            "Gap to native": EMPTY if math.isnan(gap) or run.system == "native" else f"{gap:+.2%}",
            "Spread between seeds": f"{seeds.max() / seeds.min() - 1:.2%}" if len(seeds) > 1 else EMPTY,
            COMMIT: commit_cell(own["commit"]),
        }
