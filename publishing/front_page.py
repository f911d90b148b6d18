"""The README's tables."""

import pandas as pd

from megatrain.bench.report.cells import ratio_with_range
from megatrain.bench.report.headline import fastest_peer, leads
from publishing.records import (
    PUBLISHED,
    clipped_leads,
    gpu_of,
    precision_of,
    records_in,
    reference_runs,
    runs,
    runs_under,
)
from publishing.tables import Rows

# The README's choice of runs, each with its setting and what the paper's figures work out to.
_FRONT_PAGE = {
    "639b3e": ("all state on the host, batch 160", "about 6,000"),
    "bde854": ("part of the state on the GPU", ""),
    "bc3ce4": ("all state on the host, batch 512", "about 6,000"),
    "c4cb6f": ("part of the state on the GPU, in fp8, which is not exact", ""),
    "124b35": ("capped at 24 GB", ""),
    "4c4954": ("capped at 24 GB and 60 GB of RAM, with int8 moments", ""),
    "775749": ("one row of 524,288 tokens", "about 600"),
    "bec053": ("part of the state on the GPU", "about 2,980"),
    "0cd3b9": ("the same, in fp8, which is not exact", ""),
    "c293df": ("with bf16 weights", ""),
    "9b2d6e": ("exact, with 17 GB on disk, batch 192", ""),
    "8e49e5": ("capped at 24 GB, with int8 moments, batch 64", ""),
    "f024e7": ("int8 moments and no clipping, batch 16", ""),
    "f750de": ("folded", "about 1,270"),
    "ef02a6": ("int8 moments, bf16 weights and no clipping, with 58 GB on disk, batch 56", ""),
    "5d0ece": ("Adafactor, bf16 weights and no clipping, batch 8", ""),
    "68096e": ("folded", ""),
    "357ccc": ("Adafactor, bf16 weights and no clipping, batch 42", ""),
    "e6582a": ("folded", ""),
}


def three_results() -> Rows:
    whole = leads(runs_under(PUBLISHED), "auto").query("model == '7b'")
    yield {
        "Result": "Speed against the fastest fully offloaded peer",
        "Measured": f"14B cut to 12 layers, with all state on the host: {_worded(clipped_leads(reference_runs()))}. "
        f"Whole 7B: {_worded(whole)}",
    }

    real = runs().query("status == 'ok' and kind != 'folded' and system.str.startswith('megatrain')")
    by_size, by_length = ["parameters", "tokens_per_second"], ["seq_len", "parameters"]
    yield {
        "Result": "Largest model",
        "Measured": f"{_greatest(real, by_size)}. The largest exact run is {_greatest(real.query('exact'), by_size)}",
    }
    yield {"Result": "Longest context", "Measured": _greatest(real.query("exact"), by_length)}


def _worded(peers: pd.DataFrame) -> str:
    cells = []
    for _, group in peers.groupby("workload", sort=False):
        best = fastest_peer(group)
        run = best.iloc[0]
        rows = f"on {run['batch']:.0f} chat rows" if run["experiment"] == "chat" else f"at batch {run['batch']:.0f}"
        cells.append(f"{ratio_with_range(best['lead'])} `{run['system']}` {rows}")
    return ", and ".join(cells)


def _greatest(found: pd.DataFrame, order: list[str]) -> str:
    run = found.sort_values(order).iloc[-1]
    rows = f" on rows of {run['seq_len']:,.0f} tokens" if run["seq_len"] != 1024 else ""
    rate = f"{run['tokens_per_second']:,.0f} tokens a second on one {gpu_of(run['record'])}"
    return f"{run['model'].upper()}{rows} at {rate}" + ("" if run["exact"] else f", with {precision_of(run['record'])}")


def beside_the_paper() -> Rows:
    records = records_in("*")
    for name, (setting, paper) in _FRONT_PAGE.items():
        model = records[name]["config"]["model"]["name"]
        yield {
            "Model": "gpt-oss-120b" if model == "120b" else model.upper(),
            "GPU": gpu_of(records[name]),
            "Setting": setting,
            "Tokens a second": f"{records[name]['tokens_per_second']:,.0f}",
            "The paper (second-hand, GH200)": paper,
        }
