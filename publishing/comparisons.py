"""The tables that set the engine beside its peers."""

from pathlib import Path
from typing import Any

import pandas as pd

from megatrain.bench.report.cells import GROUP, cell, ratio, ratio_with_range
from megatrain.bench.report.headline import leads
from megatrain.bench.report.pooling import pooled
from publishing.records import PUBLISHED, SUPPORTING, clipped_leads, reference_runs, runs_under
from publishing.tables import Rows, memory_cells


def median_leads(folder: Path = PUBLISHED) -> Rows:
    """On the reference model with clipping, over all machines and GPUs."""
    for (system, batch), own in clipped_leads(reference_runs(folder)).groupby(["system", "batch"]):
        yield {
            "Over": f"`{system}`",
            "Batch": f"{batch:.0f}",
            "Speed-up": ratio_with_range(own["lead"]),
            "Machines": str(own["machine"].nunique()),
        }


def against_the_baselines(folder: Path = PUBLISHED) -> Rows:
    """On the reference model with clipping."""
    found = reference_runs(folder)
    both = _with_the_engine(found, clipped_leads(found), "host")
    fastest_first = both.sort_values(["hardware", "batch", "step_seconds"], ascending=[False, False, True])
    for (hardware, system), group in fastest_first.groupby(["hardware", "system"], sort=False):
        row = {"GPU": str(hardware).split()[0], "System": f"`{system}`"}
        for run in group.sort_values("batch").itertuples():
            row |= {
                f"Seconds a step, batch {run.batch:.0f}": cell(run, "step_seconds", with_steps=False),
                f"Speed-up at {run.batch:.0f}": run.speed_up,
            }
        yield row | {f"{heading} at {run.batch:.0f}": text for heading, text in memory_cells(run).items()}


def steps_at_96() -> Rows:
    found = reference_runs().query("batch == 96")
    both = _with_the_engine(found, clipped_leads(found), "host")
    for run in both.sort_values(["hardware", "step_seconds"], ascending=[False, True]).itertuples():
        yield {"GPU": run.hardware.split()[0], "System": f"`{run.system}`", **_parts_of_a_step(run)}


def without_clipping() -> Rows:
    found = pooled(reference_runs().query("unclipped"))
    (reflow_seconds,) = found.query("system == 'reflow'")["step_seconds"]
    for run in found.sort_values("step_seconds").itertuples():
        yield {
            "System": f"`{run.system}`",
            "Seconds a step": f"{run.step_seconds:.2f}",
            "Speed-up over Reflow": "" if run.system == "reflow" else ratio(reflow_seconds / run.step_seconds),
            **_parts_of_a_step(run),
        }


def whole_7b() -> Rows:
    found = runs_under(PUBLISHED).query("model == '7b'")
    both = _with_the_engine(found, leads(found, "auto"), "auto")
    for run in both.sort_values(["hardware", "seq_len", "step_seconds"]).itertuples():
        yield {
            "GPU": run.hardware.split()[0],
            "Rows": _rows_of(run),
            "System": f"`{run.system}`",
            "Tokens a second": cell(run, "tokens_per_second", with_steps=False),
            "Speed-up": run.speed_up,
            **memory_cells(run),
        }


def reflow_sizes() -> Rows:
    """On 7B, pooled over the runs with the same plan. The hosts differ in the update, which is left out."""
    found = runs_under(PUBLISHED, SUPPORTING).query("model == '7b' and system == 'reflow'")
    sizes = found.assign(recomputed=found["layers"] - found["uncheckpointed_layers"])
    for (_, rows, recomputed), own in sizes.groupby(["seq_len", "micro_batch", "recomputed"]):
        yield {
            "Rows": _rows_of(own.iloc[0]),
            "In a micro-batch": f"{rows:.0f}",
            "Layers recomputed, of 28": f"{recomputed:.0f}",
            "Seconds of forward and backward passes": f"{own['compute'].median():.2f}",
            "Runs": str(len(own)),
        }


def _with_the_engine(found: pd.DataFrame, peers: pd.DataFrame, placement: str) -> pd.DataFrame:
    """Pooled over the machines of each GPU that ran both sides. A peer has its `speed_up` as text."""
    engines = found[found["system"] == f"megatrain {placement}"].merge(peers[GROUP].drop_duplicates())
    both, keys = pooled(pd.concat([engines, peers], ignore_index=True), "hardware"), ["hardware", "workload", "system"]
    texts = peers.groupby(keys)["lead"].agg(ratio_with_range).rename("speed_up")
    return both.join(texts, on=keys).fillna({"speed_up": ""})


def _rows_of(run: Any) -> str:
    return f"{run.batch:.0f} of " + ("chat lengths" if run.experiment == "chat" else f"{run.seq_len:,.0f} tokens")


def _parts_of_a_step(run: Any) -> dict[str, str]:
    return {
        "Layers recomputed": f"{run.layers - run.uncheckpointed_layers:.0f}",
        "Compute and transfers": f"{run.step_seconds - run.update_wait:.2f}",
        "Waiting for the update": f"{run.update_wait:.2f}",
    }
