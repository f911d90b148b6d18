"""The engine's lead over its peers, in the experiments that compare them."""

import math
from collections.abc import Iterator

import pandas as pd

from megatrain.bench.report.cells import EMPTY, Table, labelled, number, ratio_with_range, speed_ups
from megatrain.bench.report.plots import headline_plot
from megatrain.bench.report.pooling import current, drifted

NAME = "headline"
AUTO_NAME = "headline_auto"

_EXPERIMENTS = (NAME, "chat", "agent", "moe")
_NOTE = (
    "How many times as fast the exact engine is, with all state on the host, as stock zero3 and as the fastest peer "
    "that also offloads all its optimizer state."
)
_RECOMPUTED = " A smaller train.micro_batch_size would let a peer recompute fewer layers, which may narrow the lead."
_OLDER = " Some peers' records are from a release in which they always recomputed every layer."
_AUTO_NOTE = "The same with placement=auto, against the fastest of all peers, some of which keep state on the GPU too."


def headline_table(all_runs: pd.DataFrame) -> Table:
    runs = leads_over_offloading(all_runs)
    panels = [
        (f"{group['setting'].iloc[0]}\n{group['hardware'].iloc[0]}", _bars(group))
        for _, group in runs.groupby(["hardware", "workload"], sort=False)
    ]
    note = _NOTE + _caveat(runs)
    return Table(NAME, "The engine against its peers", note, pd.DataFrame(_rows(runs)), 3, headline_plot(panels))


def auto_table(all_runs: pd.DataFrame) -> Table:
    runs = leads(all_runs, "auto")
    cells = pd.DataFrame(_rows(runs)).drop(columns="zero3", errors="ignore")
    return Table(AUTO_NAME, "With state in spare GPU memory", _AUTO_NOTE + _caveat(runs), cells, 3)


def leads_over_offloading(all_runs: pd.DataFrame) -> pd.DataFrame:
    runs = leads(all_runs, "host")
    return runs[~runs["system"].str.contains("native|offload_ratio")]


def fastest_peer(group: pd.DataFrame) -> pd.DataFrame:
    """The fastest peer's runs, among the runs of one workload."""
    return group[group["system"] == group.groupby("system")["lead"].median().idxmin()]


def leads(all_runs: pd.DataFrame, placement: str) -> pd.DataFrame:
    """Each finished run of a peer, with the `lead` that the engine's median on the same machine has over it."""
    runs = current(all_runs[all_runs["experiment"].isin(_EXPERIMENTS) & all_runs["step_seconds"].notna()])
    runs = runs[(runs["system"] == f"megatrain {placement}") | ~runs["system"].str.startswith("megatrain")]
    peers = runs.assign(lead=speed_ups(runs, placement), drifted=runs["machine"].isin(drifted(all_runs)))
    peers = peers[peers["lead"].notna()].reset_index(drop=True)
    if peers.empty:
        return peers
    # Labels must tell workloads apart across machines too.
    setting = labelled(peers.assign(machine=peers["hardware"]))["setting"]
    peers = peers.assign(setting=setting, changed=peers["settings"].map(len))
    return peers.sort_values(["hardware", "model", "layers", "changed", "batch"])


def _caveat(runs: pd.DataFrame) -> str:
    tunable = runs[runs["system"] != "zero3"]  # which stays as the paper ran it
    workloads = tunable.groupby(["hardware", "workload"])
    recomputes = any(_most_recomputed(fastest_peer(group)) > 0 for _, group in workloads)
    return _RECOMPUTED * recomputes + _OLDER * any(tunable["recomputed_all"])


def _most_recomputed(runs: pd.DataFrame) -> float:
    return (runs["layers"] - runs["uncheckpointed_layers"]).max()


def _rows(runs: pd.DataFrame) -> Iterator[dict[str, str]]:
    for _, group in runs.groupby(["hardware", "workload"], sort=False):
        best = fastest_peer(group)
        yield {
            "GPU": group["hardware"].iloc[0],
            "Workload": group["setting"].iloc[0],
            "Fastest peer": best["system"].iloc[0],
            "Layers it recomputed": f"{number(_most_recomputed(best))} of {number(best['layers'].iloc[0])}",
            "Lead over it": _lead(best),
            "zero3": _lead(group[group["system"] == "zero3"]),
        }


def _lead(runs: pd.DataFrame) -> str:
    if runs.empty:
        return EMPTY
    return ratio_with_range(runs["lead"]) + (", drifted" if runs["drifted"].any() else "")


def _bars(group: pd.DataFrame) -> pd.DataFrame:
    """The runs with the columns that a plot reads. Times are relative to the engine's step."""
    bars = group.groupby("system")["lead"].agg(relative_step="median", fastest_step="min", slowest_step="max")
    bars.loc["megatrain host"] = [1.0, math.nan, math.nan]
    bars = bars.assign(step_seconds=bars["relative_step"], status="ok", source="").sort_values("relative_step")
    bars.loc[bars["fastest_step"] == bars["slowest_step"], "fastest_step"] = math.nan
    return bars.reset_index()
