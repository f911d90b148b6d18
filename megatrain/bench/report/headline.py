"""The engine's lead over its peers, in the experiments that compare them."""

from collections.abc import Iterator

import pandas as pd

from megatrain.bench.report.cells import (
    COMMIT,
    EMPTY,
    Table,
    commit_cell,
    labelled,
    number,
    ratio_with_range,
    speed_ups,
)
from megatrain.bench.report.paper_plots import lead_plot
from megatrain.bench.report.pooling import current, drifted

NAME = "headline"
AUTO_NAME = "headline_auto"
ROW = ["hardware", "host", "workload"]  # a lead depends on the host, so kinds of host are never pooled

_EXPERIMENTS = (NAME, "chat", "agent", "moe")
_NOTE = (
    "How many times as fast the exact engine is, with all state on the host, as the fastest peer that also offloads "
    "all its optimizer state, and as stock zero3, which keeps all state on the host. A lead depends on the host, and "
    "Reflow gains more than the engine from optim.clip=0."
)
_RECOMPUTED = " A smaller train.micro_batch_size would let a peer recompute fewer layers, which may narrow the lead."
_OLDER = " Some peers' records are from a release in which they always recomputed every layer."
_AUTO_NOTE = (
    "The same with placement=auto, against the fastest of all peers. A unit is a layer, the embedding or the head, "
    "and whatever is not named stays on the host."
)


def headline_table(all_runs: pd.DataFrame) -> Table:
    runs = leads_over_offloading(all_runs)
    cells = pd.DataFrame(_rows(runs)).drop(columns="The engine's state", errors="ignore")
    plot = lead_plot([(group, fastest_peer(group)) for _, group in runs.groupby(ROW, sort=False)])
    return Table(NAME, "The engine against its peers", _NOTE + _caveat(runs), cells, 5, plot)


def auto_table(all_runs: pd.DataFrame) -> Table:
    runs = leads(all_runs, "auto")
    cells = pd.DataFrame(_rows(runs)).drop(columns="zero3", errors="ignore")
    return Table(AUTO_NAME, "With state in spare GPU memory", _AUTO_NOTE + _caveat(runs), cells, 6)


def offloads_everything(runs: pd.DataFrame) -> pd.Series:
    """Whether each run of a peer kept all its optimizer state off the GPU."""
    return ~runs["system"].str.contains("native|offload_ratio")


def leads_over_offloading(all_runs: pd.DataFrame) -> pd.DataFrame:
    runs = leads(all_runs, "host")
    return runs[offloads_everything(runs)]


def fastest_peer(group: pd.DataFrame) -> pd.DataFrame:
    """The fastest peer's runs, among the runs of one workload."""
    return group[group["system"] == group.groupby("system")["lead"].median().idxmin()]


def leads(all_runs: pd.DataFrame, placement: str) -> pd.DataFrame:
    """Each finished run of a peer, with the `lead` that the engine's median on the same machine has over it."""
    runs = current(all_runs[all_runs["experiment"].isin(_EXPERIMENTS) & all_runs["step_seconds"].notna()])
    is_engine = runs["system"] == f"megatrain {placement}"
    engines = runs[is_engine].groupby(["machine", "workload"])[["state", "commit"]].last().add_prefix("engine_")
    runs = runs[is_engine | ~runs["system"].str.startswith("megatrain")]
    peers = runs.assign(lead=speed_ups(runs, placement), drifted=runs["machine"].isin(drifted(all_runs)))
    peers = peers[peers["lead"].notna()].reset_index(drop=True)
    if peers.empty:
        return peers
    # Labels must tell workloads apart across machines too.
    setting = labelled(peers.assign(machine=""))["setting"]
    peers = peers.assign(setting=setting, changed=peers["settings"].map(len)).join(engines, on=["machine", "workload"])
    return peers.sort_values(["model", "layers", "changed", "batch", "hardware", "host"])


def _caveat(runs: pd.DataFrame) -> str:
    tunable = runs[runs["system"] != "zero3"]  # which stays as the paper ran it
    recomputes = any(_most_recomputed(fastest_peer(group)) > 0 for _, group in tunable.groupby(ROW))
    return (_RECOMPUTED if recomputes else "") + (_OLDER if any(tunable["recomputed_all"]) else "")


def _most_recomputed(runs: pd.DataFrame) -> float:
    return (runs["layers"] - runs["uncheckpointed_layers"]).max()


def _rows(runs: pd.DataFrame) -> Iterator[dict[str, str]]:
    for _, group in runs.groupby(ROW, sort=False):
        best = fastest_peer(group)
        yield {
            "Workload": group["setting"].iloc[0],
            "GPU": group["hardware"].iloc[0],
            "Host": group["host"].iloc[0] or EMPTY,
            "The engine's state": " or ".join(best["engine_state"].unique()),
            "Fastest peer": best["system"].iloc[0],
            "Its state": " or ".join(best["state"].unique()),
            "Layers it recomputed": f"{number(_most_recomputed(best))} of {number(best['layers'].iloc[0])}",
            "Lead over it": lead_cell(best),
            "zero3": lead_cell(group[group["system"] == "zero3"]),
            COMMIT: commit_cell([*group["commit"], *group["engine_commit"]]),
        }


def lead_cell(runs: pd.DataFrame) -> str:
    if runs.empty:
        return EMPTY
    return ratio_with_range(runs["lead"]) + (", drifted" if runs["drifted"].any() else "")
