"""How far and how fast each system goes as the context grows, among runs of one model on one machine."""

from collections.abc import Iterator
from typing import Any

import pandas as pd

from megatrain.bench.report.cells import (
    COMMIT,
    MISSING,
    Table,
    cell,
    commit_cell,
    labelled,
    number,
    ratio,
    speed_ups,
    system_order,
)
from megatrain.bench.report.pooling import pooled
from megatrain.launch.record import RESULTS

NAME = "context_reach"
EXPERIMENTS = ("long_context", "context_reach")

_NOTE = (
    "Tokens a second at each context, and how many times as fast the engine was with host placement. Where a system "
    "never ran out of memory, its limit may lie above the longest context that was tried."
)


def reach_table(all_runs: pd.DataFrame) -> Table:
    runs = all_runs[all_runs["experiment"].isin(EXPERIMENTS) & all_runs["status"].isin(RESULTS)]
    cells = pd.DataFrame([] if runs.empty else _rows(labelled(pooled(runs))))
    return Table(NAME, "Longest context beside the baselines", _NOTE, cells, 3)


def _rows(runs: pd.DataFrame) -> Iterator[dict[str, str]]:
    runs = runs.assign(speed_up=speed_ups(runs, "host"), subject=runs["settings"].map(_subject))
    shared = runs[runs.groupby(["source", "subject"])["system"].transform("nunique") > 1]
    systems = sorted(set(shared["system"]), key=system_order)
    for (*_, source), group in shared.groupby(["subject", "seq_len", "source"]):
        first = group.iloc[0]
        cap = f", GPU capped at {number(first['gpu_cap_gb'])} GB" if pd.notna(first["gpu_cap_gb"]) else ""
        yield {
            "Machine": str(source),
            "Model": f"{first['model']}, {number(first['layers'])} layers{cap}",
            "Context": number(first["seq_len"]),
            **dict.fromkeys(systems, MISSING),
            **{str(run.system): _speed(run) for run in group.itertuples()},
            COMMIT: commit_cell(group["commit"]),
        }


def _speed(run: Any) -> str:
    lead = f" ({ratio(run.speed_up)})" if pd.notna(run.speed_up) else ""
    return cell(run, "tokens_per_second", with_steps=False) + lead


def _subject(settings: dict[str, object]) -> str:
    """What stays the same as the context grows."""
    return repr(sorted(item for item in settings.items() if item[0].startswith(("model.", "memory.", "kind"))))
