"""The rule for the paper's claim that the engine and the baselines train to the same exact match."""

import math
from collections.abc import Iterator

import pandas as pd

from megatrain.bench.report.accuracy import exact_match_points, is_accuracy, is_stand_in, scored_on
from megatrain.bench.report.convergence import has_final_loss
from megatrain.bench.report.pooling import pooled, workloads_but_for
from megatrain.bench.report.runs import UNTUNED
from megatrain.bench.report.verdicts import Finding, Scope

_PAPERS_GAP_POINTS = 0.2  # between its best system and its worst
_LEAST_GAIN_POINTS = 10  # over the untuned model. Systems that learn nothing agree whatever their faults


def accuracy_findings(all_runs: pd.DataFrame) -> Iterator[Finding]:
    runs = pooled(all_runs[(is_accuracy(all_runs) | has_final_loss(all_runs)) & all_runs["exact"]])
    runs = runs[(runs["status"] == "ok") & (runs["kind"] != "folded")]
    runs = runs.assign(points=exact_match_points(runs), test=runs["settings"].map(scored_on))
    untuned, tuned = runs[runs["system"] == UNTUNED], runs[runs["system"] != UNTUNED]
    for _, group in tuned.groupby(workloads_but_for(tuned, "train.seed")):
        first = group.iloc[0]
        if not _beside_a_peer(scored := group[group["points"].notna()]).empty:
            before = untuned[(untuned["model"] == first["model"]) & (untuned["test"] == first["test"])]
            yield _from_exact_match(scored, before["points"].max())
        elif not _beside_a_peer(evaluated := group[group["eval_loss"] > 0]).empty:
            yield _from_losses(evaluated)


def _from_exact_match(runs: pd.DataFrame, untuned_points: float) -> Finding:
    """A smaller test is noisier, so there a gap may be as large as that between two seeds of one system."""
    compared, first = _beside_a_peer(runs), runs.iloc[0]
    gap, between_seeds = _mean_gap(compared), _between_seeds(runs, "points")
    evidence = (
        f"With the model {first['model']} on {first['data']}, {_systems(compared)} reach an exact match of up to "
        f"{compared['points'].max():.1f}% and differ by {gap:.2f} points."
    )
    if (seeds := compared["workload"].nunique()) > 1:
        widest = _widest_range(compared, "workload", "points")
        evidence += f" That is the mean of {seeds} seeds, and with one seed they differ by up to {widest:.2f}."
    if not math.isnan(between_seeds):
        evidence += f" A baseline's own seeds differ by {between_seeds:.2f}."
    if (ours := _widest_range(runs[runs["system"].str.startswith("megatrain")], "system", "points")) > 0:
        evidence += f" The engine's own runs differ by {ours:.2f}."
    is_smaller = is_stand_in(first["model"], first["settings"])
    obstacle = None
    if math.isnan(untuned_points):
        obstacle = "No run scores the untuned model, so nothing shows that they learned."
    elif compared["points"].max() < untuned_points + _LEAST_GAIN_POINTS:
        obstacle = f"The untuned model has {untuned_points:.1f}%, so they learned too little to tell."
    elif (compared["hardware"] == "CPU").any():
        obstacle = "A CPU does not run the GPU's kernels."
    elif is_smaller and math.isnan(between_seeds):
        obstacle = "Without a second seed, nothing tells a gap from noise."
    if obstacle:
        return Finding(None, False, f"{evidence} {obstacle}", frozenset(runs["commit"]))
    evidence += f" The untuned model has {untuned_points:.1f}%."
    allowed = max(_PAPERS_GAP_POINTS, between_seeds) if is_smaller else _PAPERS_GAP_POINTS
    holds = round(gap, 6) <= round(allowed, 6)
    return Finding(Scope.SMALLER if is_smaller else Scope.PAPER, holds, evidence, frozenset(runs["commit"]))


def _from_losses(runs: pd.DataFrame) -> Finding:
    """A loss is not an accuracy, so this decides nothing."""
    compared, first = _beside_a_peer(runs), runs.iloc[0]
    loss, between_seeds = compared["eval_loss"].min(), _between_seeds(runs, "eval_loss")
    seeds = "" if math.isnan(between_seeds) else f", and seeds by {between_seeds / loss:.2%}"
    evidence = (
        f"In held-out loss, which is not accuracy, {_systems(compared)} differ by "
        f"{_widest_range(compared, 'workload', 'eval_loss') / loss:.2%}{seeds} ({first['model']}, {first['hardware']})."
    )
    return Finding(None, True, evidence, frozenset(runs["commit"]))


def _beside_a_peer(runs: pd.DataFrame) -> pd.DataFrame:
    """The runs of those seeds that both the engine and a peer ran."""
    sides = runs.assign(is_engine=runs["system"].str.startswith("megatrain")).groupby("workload")["is_engine"]
    return runs[sides.transform("nunique") == 2]


def _mean_gap(runs: pd.DataFrame) -> float:
    """Between the best system and the worst. The widest gap of any one seed would grow with the number of seeds."""
    engine = runs[runs["system"].str.startswith("megatrain")].groupby("workload")["points"].mean()
    means = (runs["points"] - runs["workload"].map(engine)).groupby(runs["system"]).mean()
    return means.max() - means.min()


def _between_seeds(runs: pd.DataFrame, figure: str) -> float:
    """Only the peers' seeds count, or an erratic engine would widen its own allowance."""
    peers = runs[~runs["system"].str.startswith("megatrain")]
    return _widest_range(peers[peers.groupby("system")["workload"].transform("nunique") > 1], "system", figure)


def _widest_range(runs: pd.DataFrame, key: str, figure: str) -> float:
    values = runs.groupby(key)[figure]
    return (values.max() - values.min()).max()


def _systems(runs: pd.DataFrame) -> str:
    *others, last = runs["system"].unique()
    return f"{', '.join(others)} and {last}"
