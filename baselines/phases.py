"""Times a baseline's passes and its optimizer from outside, so that the library runs as it is."""

from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager

import torch

from megatrain.hardware.lanes import COMPUTE, UPDATE_WAIT
from megatrain.hardware.timeline import Span, Timeline


class Phases:
    """Every mark is on the compute stream, and no other stream is ever waited for."""

    def __init__(self, device: torch.device) -> None:
        self._timeline = Timeline(device)

    @contextmanager
    def step(self) -> Iterator[None]:
        self._timeline.clear()
        yield
        self._timeline.synchronise()

    def passes(self) -> AbstractContextManager[None]:
        return self._timeline.working(COMPUTE, "forward and backward")

    def update(self) -> AbstractContextManager[None]:
        return self._timeline.working(UPDATE_WAIT, "optimizer step")

    @contextmanager
    def flush(self) -> Iterator[None]:
        with self._timeline.working(UPDATE_WAIT, "flush"):
            yield
        self._timeline.synchronise()

    def spans(self) -> list[Span]:
        return self._timeline.spans()
