"""Notes when each stream worked and when the arithmetic stood still, without making any of them wait."""

import math
import time
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from typing import NamedTuple

import torch

from megatrain.hardware.lanes import TRANSFER_WAIT, UPDATE_WAIT

Mark = torch.cuda.Event | float  # a place in a stream, or a time on the host


class Span(NamedTuple):
    lane: str
    name: str
    start: float  # on the clock of time.perf_counter
    end: float


@dataclass
class Wait:
    """A wait counts against the update if the weights that it was for were still being updated when it began."""

    updated_at: float = -math.inf


class Timeline:
    def __init__(self, device: torch.device) -> None:
        self._cuda = device.type == "cuda"
        self._notes: list[tuple[str | Wait, str, Mark, Mark]] = []
        self._waiting = False
        self._anchor: tuple[torch.cuda.Event, float] | None = None

    def clear(self) -> None:
        self._notes.clear()

    def add(self, lane: str, name: str, start: float, end: float) -> None:
        self._notes.append((lane, name, start, end))

    @contextmanager
    def working(self, lane: str, name: str) -> Iterator[None]:
        """Time the work that is queued on the current stream inside this context."""
        start = self._mark()
        yield
        self._notes.append((lane, name, start, self._mark()))

    @contextmanager
    def waiting(self, name: str) -> Iterator[Wait]:
        """Time whatever holds up the compute stream inside this context. A nested wait is part of the outer one."""
        wait = Wait()
        if self._waiting:
            yield wait
            return
        start, self._waiting = self._mark(), True
        try:
            yield wait
        finally:
            self._waiting = False
        self._notes.append((wait, name, start, self._mark()))

    def synchronise(self) -> None:
        """Tie the GPU's clock to the host's. Every other stream that has marks must be idle."""
        if isinstance(event := self._mark(), torch.cuda.Event):
            event.synchronize()
            self._anchor = (event, time.perf_counter())

    def spans(self) -> list[Span]:
        """The recorded spans. Call `synchronise` first, and queue nothing in between."""
        spans = []
        for lane, name, *marks in self._notes:
            start, end = map(self._seconds, marks)
            if isinstance(lane, Wait):
                spans.append(Span(UPDATE_WAIT if lane.updated_at > start else TRANSFER_WAIT, name, start, end))
            else:
                spans.append(Span(lane, name, start, end))
        return spans

    def _mark(self) -> Mark:
        if not self._cuda:
            return time.perf_counter()
        event = torch.cuda.Event(enable_timing=True)
        event.record()
        return event

    def _seconds(self, mark: Mark) -> float:
        if isinstance(mark, float):
            return mark
        assert self._anchor is not None
        event, seconds = self._anchor
        return seconds - mark.elapsed_time(event) / 1000
