"""Which steps of a record are timed, and the rates that follow from them."""

from collections.abc import Mapping
from typing import Any

_DEEPSPEED = ("zero3", "zero3_tuned", "reflow", "infinity")


def rates(record: Mapping[str, Any]) -> dict[str, Any]:
    """The record's fields that hold its rates."""
    steps = record["timed_steps"] - times_settling(record)
    seconds, tokens, flops = (sum(record[f"step_{name}"][-steps:]) for name in ("seconds", "tokens", "flops"))
    return {
        "timed_steps": steps,
        "tokens_per_second": tokens / seconds,
        "tflops": flops / seconds / 1e12,
        "tflops_paper": record["paper_flops_per_token"] * (tokens / seconds) / 1e12,
    }


def times_settling(record: Mapping[str, Any]) -> bool:
    """Whether the timed steps begin with a second step of DeepSpeed's that lowers its rate.

    ZeRO-3 traces its first pass, and during the second works out for each module which weights to release. A second
    step that is no slower than the rest stays: Reflow's waits for no earlier update, which offsets its last one.
    """
    system, seconds = record["config"].get("system", {}).get("name"), record["step_seconds"]
    if system not in _DEEPSPEED or not 1 < record.get("timed_steps", 0) == len(seconds) - 1:
        return False
    tokens = record["step_tokens"]
    return bool(seconds[1] * sum(tokens[2:]) > tokens[1] * sum(seconds[2:]))
