"""Measures how many of its cores a run lacked because something else had them."""

import os
import time
from contextlib import suppress
from pathlib import Path
from typing import Any, NamedTuple

import psutil

from megatrain.hardware.machine import core_pools, stolen_seconds, usable_cores

_LEAST_SECONDS = 0.5  # the kernel counts in hundredths of a second, so a shorter stretch is mostly rounding


class Sample(NamedTuple):
    """Counters that only grow."""

    clock_seconds: float
    own_seconds: float  # CPU time of this process and of all that it started
    pools: list[tuple[float, float]]  # see `core_pools`
    stolen_seconds: float
    queued_seconds: dict[str, float]  # for each of our threads, how long it has waited for a core. Linux only


def cores_lacked(first: Sample, last: Sample, cores: int) -> float:
    """The mean between two samples.

    Other processes count as far as they left the run fewer than its `cores`, and its threads then had to wait.
    """
    seconds, own_seconds = last.clock_seconds - first.clock_seconds, last.own_seconds - first.own_seconds
    left = min(
        size - max(0, after - before - own_seconds) / seconds
        for (size, before), (_, after) in zip(first.pools, last.pools, strict=False)
    )
    taken = max(0, cores - left)
    if last.queued_seconds:
        waits = (queued - first.queued_seconds.get(thread, 0) for thread, queued in last.queued_seconds.items())
        taken = min(taken, sum(waits) / seconds)
    return taken + (last.stolen_seconds - first.stolen_seconds) / seconds


class Contention:
    """Follows the timed steps. If they are too short to measure, it takes the time since the run's start."""

    def __init__(self) -> None:
        self._start = self._warm = _sample()

    def after(self, fields: dict[str, Any]) -> dict[str, float]:
        """What the record gains from one of the child's reports. Only a step that ends in a pause is worth a sample."""
        if fields.get("last_update_seconds") is None:
            return {}
        now = _sample()
        if not fields["step"]["timed"]:
            self._warm = now
            return {}
        first = self._warm if now.clock_seconds - self._warm.clock_seconds >= _LEAST_SECONDS else self._start
        return {"cores_lacked": round(cores_lacked(first, now, usable_cores()), 3)}


def _sample() -> Sample:
    own_seconds, queued_seconds = 0.0, {}
    for process in (supervisor := psutil.Process(), *supervisor.children(recursive=True)):
        with suppress(psutil.Error, OSError):
            own_seconds += sum(process.cpu_times()[:4])  # with the children that have ended
            for thread in os.scandir(f"/proc/{process.pid}/task"):
                with suppress(OSError, IndexError):
                    queued_seconds[thread.name] = int(Path(thread, "schedstat").read_text().split()[1]) / 1e9
    return Sample(time.monotonic(), own_seconds, core_pools(), stolen_seconds(), queued_seconds)
