"""Records from the older commits that the tables still use, each beside a run of the same setting on today's code."""

from collections.abc import Iterator

from publishing.records import Record, gpu_of, records_in
from publishing.tables import Rows

# Each setting with its older record and its rerun, in the order of the older commits.
_OF_RATES = {
    "180 layers, folded": ("5191df", "8cfdc4"),
    "Width 1, folded": ("05bd4b", "6501a3"),
    "Width 2, folded": ("787f3e", "936af4"),
    "Width 3, folded": ("12c133", "8a0652"),
    "7B at 512K": ("bb3c9f", "775749"),
    "7B, all state on the host": ("1349e6", "23863e"),
    "`zero3_tuned` at 32K": ("3f3bd0", "e28d69"),
    "Width 1, all state on the GPU": ("e6c0e1", "a971df"),
    "Width 1.5, all state on the host": ("072728", "36053a"),
    "7B, micro-batches of 16 rows": ("209c0f", "0c3100"),
    "72B with Adafactor and a disk": ("34a234", "9209fa"),
    "7B in fp8": ("cc67bf", "c4cb6f"),
}
_OF_LOSSES = {
    "0.5B, exact": ("3479d8", "dc5b65"),
    "120B with Adafactor and bf16 weights": ("346482", "9fc244"),
    "Four layers of Qwen3.5-9B in 24 GB": ("dc864d", "178dbd"),
    "7B on 8 chat rows": ("3209ac", "9b886d"),
}


def rerun_rates() -> Rows:
    for cells, older, rerun in _pairs(_OF_RATES):
        yield {
            **cells,
            "Tokens a second": f"{older['tokens_per_second']:,.0f}",
            "Rerun": f"{rerun['tokens_per_second']:,.0f}",
            "Change": f"{rerun['tokens_per_second'] / older['tokens_per_second'] - 1:+z.1%}",
        }


def rerun_losses() -> Rows:
    for cells, older, rerun in _pairs(_OF_LOSSES):
        changes = [abs(new / old - 1) for old, new in zip(older["losses"], rerun["losses"], strict=True)]
        yield {**cells, "Steps": f"{len(changes)}", "Largest change in a step's loss": f"{max(changes):.2%}"}


def _pairs(settings: dict[str, tuple[str, str]]) -> Iterator[tuple[dict[str, str], Record, Record]]:
    records = records_in("*")
    for setting, names in settings.items():
        older, rerun = (records[name] for name in names)
        commit = older["environment"]["commit"][:7]
        yield {"Older commit": commit, "Setting": setting, "GPU": gpu_of(older)}, older, rerun
