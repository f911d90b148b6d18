"""The README's table. It holds every figure that the README quotes, each with its scope."""

import pandas as pd

from megatrain.bench.report.cells import ratio_with_range
from megatrain.bench.report.claims import claims_table
from megatrain.bench.report.headline import ROW, fastest_peer
from publishing.records import (
    PUBLISHED,
    SUPPORTING,
    clipped_leads,
    gpu_of,
    precision_of,
    reference_runs,
    runs,
    runs_under,
    whole_7b_leads,
)
from publishing.tables import Rows


def headline_results() -> Rows:
    reference, whole = clipped_leads(reference_runs(PUBLISHED, SUPPORTING)), whole_7b_leads(PUBLISHED, SUPPORTING)
    on_reference = (f"{_range(own)} at batch {batch:.0f}" for batch, own in reference.groupby("batch"))
    yield {
        "Result": "Lead over DeepSpeed's Reflow, which keeps its weights on the GPU",
        "Measured": f"14B cut to 12 layers, our state all on the host: {', '.join(on_reference)}. "
        f"Whole 7B, part of our state on the GPU: {_range(whole)}. Both sides are exact and clip; "
        "[without clipping](docs/results.md#without-clipping) our default has no lead at batch 96",
    }

    stock = reference.query("system == 'zero3' and batch == 96")["lead"]
    yield {
        "Result": "Lead over stock ZeRO-3, with all state of both on the host",
        "Measured": f"14B cut to 12 layers: {ratio_with_range(stock)} at batch 96",
    }

    real = runs().query("status == 'ok' and kind != 'folded' and system.str.startswith('megatrain')")
    real = real[[not record["config"]["model"].get("lora_rank") for record in real["record"]]]
    by_size, by_length = ["parameters", "tokens_per_second"], ["seq_len", "parameters"]
    yield {
        "Result": "Largest model",
        "Measured": f"{_greatest(real, by_size)}. Exact: {_greatest(real.query('exact'), by_size)}",
    }
    yield {"Result": "Longest context", "Measured": f"Exact: {_greatest(real.query('exact'), by_length)}"}

    claims = claims_table(runs_under(PUBLISHED)).cells
    yield {
        "Result": "[The paper's claims](results/published/report/report.md)",
        "Measured": ". ".join(claims["Claim"] + ": " + claims["Verdict"]),
    }
    yield {"Result": "Machines", "Measured": "One H100 or H200, 16 cores and 135 GB of RAM"}


def _range(peers: pd.DataFrame) -> str:
    """Of every run of Reflow, over all kinds of host."""
    assert all(fastest_peer(group)["system"].iloc[0] == "reflow" for _, group in peers.groupby(ROW))
    own = peers.query("system == 'reflow'")
    ratios = own["lead"]
    return f"{ratios.min():.2f}x to {ratios.max():.2f}x ({len(ratios)} runs on {own['machine'].nunique()} machines)"


def _greatest(found: pd.DataFrame, order: list[str]) -> str:
    run = found.sort_values(order).iloc[-1]
    rows = f" on rows of {run['seq_len']:,.0f} tokens" if run["seq_len"] != 1024 else ""
    state = "state partly on the GPU" if "GPU" in run["state"] else f"state {run['state']}"
    scope = "; ".join(filter(None, [gpu_of(run["record"]), precision_of(run["record"]), state]))
    return f"{run['model'].upper()}{rows} at {run['tokens_per_second']:,.0f} tokens a second ({scope})"
