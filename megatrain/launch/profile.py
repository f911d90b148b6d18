"""Turns a system's timeline of a step into a record's fields."""

from typing import Any

from megatrain.hardware.lanes import TRANSFER_WAIT, UPDATE_WAIT
from megatrain.hardware.timeline import Span

TIMELINE_STEPS = 2  # a run's last two: a steady step, and one that also waits for its own update
_SHORTEST_WAIT_SECONDS = 5e-5  # two marks with nothing between them are a few microseconds apart


def step_split(spans: list[Span], seconds: float) -> dict[str, float]:
    """Compute is the time that is left after the waits for the update and for transfers."""
    update, transfers = (
        sum(span.end - span.start for span in spans if span.lane == lane) for lane in (UPDATE_WAIT, TRANSFER_WAIT)
    )
    return {"compute": seconds - update - transfers, "update_wait": update, "transfer_wait": transfers}


def timeline_rows(spans: list[Span], step: int, origin: float) -> list[dict[str, Any]]:
    """The spans as a record holds them, with times in seconds since `origin`."""
    return [
        {"step": step, "lane": lane, "name": name, "start": round(start - origin, 6), "end": round(end - origin, 6)}
        for lane, name, start, end in spans
        if lane not in (UPDATE_WAIT, TRANSFER_WAIT) or end - start >= _SHORTEST_WAIT_SECONDS
    ]
