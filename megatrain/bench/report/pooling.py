"""The one rule that turns repeated runs into a figure: the median of the equal runs, with their range and count."""

import json

import pandas as pd

from megatrain.launch.record import RESULTS

_RATES = ["tokens_per_second", "tflops", "tflops_paper"]
_MEDIANS = ["gpu_gb", "host_gb", "compute", "update_wait", "transfer_wait"]
_STEP_DRIFT, _UPDATE_DRIFT = 1.1, 1.25  # the slowest over the fastest
_LEAST_UPDATE_SECONDS = 0.5  # a shorter one says little of the host


def pooled(runs: pd.DataFrame, place: str = "machine") -> pd.DataFrame:
    """One row for each workload and system on each machine, or with `place="hardware"` on each kind of GPU."""
    keys = [place, "workload", "system"]
    runs = _undisturbed(current(runs), keys)
    ranked = runs.sort_values("status", key=lambda statuses: statuses == "ok", kind="stable")
    result = ranked.drop_duplicates(keys, keep="last").sort_index().assign(runs=1)
    for _, equal in runs[runs["step_seconds"].notna()].groupby(keys):
        if len(equal) > 1:
            last, steps = equal.index[-1], equal["step_seconds"]
            result.loc[last, _RATES] = equal.loc[last, _RATES].astype(float) * steps[last] / steps.median()
            result.loc[last, _MEDIANS] = equal[_MEDIANS].fillna(0).median().where(equal[_MEDIANS].notna().any())
            spread = [steps.median(), steps.min(), steps.max(), len(equal)]
            result.loc[last, ["step_seconds", "fastest_step", "slowest_step", "runs"]] = spread
    return result


def current(runs: pd.DataFrame) -> pd.DataFrame:
    """On each machine, the last result of a workload and system, with the earlier ones of the same code and status.

    Among those, a run that lacked its cores counts only if all did.
    """
    keys = ["machine", "workload", "system"]
    ranked = runs.sort_values("status", key=lambda statuses: statuses.isin(RESULTS), kind="stable")
    last = ranked.groupby(keys)[["commit", "status"]].transform("last")
    return _undisturbed(ranked[(ranked[["commit", "status"]] == last).all(axis=1)].sort_index(), keys)


def workloads_but_for(runs: pd.DataFrame, *keys: str) -> pd.Series:
    """Equal for runs whose settings differ only in those keys."""
    others = ({key: value for key, value in settings.items() if key not in keys} for settings in runs["settings"])
    return pd.Series([json.dumps(each, sort_keys=True) for each in others], index=runs.index, dtype=object)


def _undisturbed(runs: pd.DataFrame, keys: list[str]) -> pd.DataFrame:
    return runs[~runs["lacked_cores"] | runs.groupby(keys)["lacked_cores"].transform("all")]


def drifted(runs: pd.DataFrame) -> list[str]:
    """Machines on which the same work took clearly different times: whole steps, or the engine's update."""
    finished = current(runs[runs["step_seconds"].notna()])
    offloaded = finished[(finished["system"] == "megatrain host") & (finished["last_update"] > _LEAST_UPDATE_SECONDS)]
    steps = finished.groupby(["machine", "workload", "system"])["step_seconds"]
    updates = offloaded.groupby(["machine", "commit", "kind", "parameters", "batch", "seq_len"])["last_update"]
    ratios = ((times.max() / times.min() > limit) for times, limit in ((steps, _STEP_DRIFT), (updates, _UPDATE_DRIFT)))
    return sorted({machine for exceeds in ratios for machine, *_ in exceeds[exceeds].index})
