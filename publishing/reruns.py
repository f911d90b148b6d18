"""Records from the older commits that the tables still use, each beside a run of the same setting on today's code."""

from publishing.records import gpu_of, records_in
from publishing.tables import Rows

# Each setting with its older record and its rerun.
_RERUNS = {
    "7B, all state on the host": ("1349e6", "1bce60"),
    "7B, micro-batches of 16 rows": ("209c0f", "0c3100"),
    "7B in fp8": ("cc67bf", "c4cb6f"),
    "7B, part of the state on the GPU": ("0c6a63", "9240cb"),
    "72B with Adafactor and a disk": ("34a234", "9209fa"),
    "Width 1, folded": ("05bd4b", "6501a3"),
    "Width 1.5": ("072728", "36053a"),
    "Width 2, folded": ("787f3e", "936af4"),
    "Width 1, `fsdp`": ("90077e", "4f6882"),
    "Width 1, `zero3`": ("88b70f", "d1ae6e"),
}


def reruns() -> Rows:
    records = records_in("*")
    for setting, names in _RERUNS.items():
        older, rerun = (records[name] for name in names)
        yield {
            "Setting": setting,
            "GPU": gpu_of(older),
            "Older commit": older["environment"]["commit"][:7],
            "Tokens a second": f"{older['tokens_per_second']:,.0f}",
            "Rerun": f"{rerun['tokens_per_second']:,.0f}",
            "Change": f"{rerun['tokens_per_second'] / older['tokens_per_second'] - 1:+z.1%}",
        }
