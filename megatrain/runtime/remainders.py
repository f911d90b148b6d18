"""Brings the masters' remainders to the compute device ahead of their update, and takes them back afterwards."""

from collections import deque
from collections.abc import Iterator, Sequence
from contextlib import contextmanager

import torch
from torch import Tensor

from megatrain.model.units import Unit
from megatrain.runtime.slots import Slot, make_slots
from megatrain.runtime.streams import Streams
from megatrain.state.unit_state import States, largest_gradient


class Remainders:
    def __init__(self, slots: int, states: States, streams: Streams) -> None:
        self._states = states
        self._streams = streams
        self._slots = make_slots(slots, largest_gradient(states), torch.int16, streams)
        self._waiting: deque[Unit] = deque()
        self._issued: dict[Unit, Slot] = {}

    def expect(self, order: Sequence[Unit]) -> None:
        """The order of the updates. Units that are not in `states` are passed over."""
        self._waiting = deque(unit for unit in order if unit in self._states)
        for slot in self._slots:
            self._fill(slot)

    @contextmanager
    def for_writing(self, unit: Unit) -> Iterator[Tensor]:
        slot = self._issued.pop(unit)
        yield slot.for_compute(unit.trained_size)
        slot.write_back(self._states[unit].arrays["remainder"], name=f"remainder of {unit.name}")
        self._fill(slot)

    def reset(self) -> None:
        """No stream may have work left."""
        self._issued.clear()
        for slot in self._slots:
            slot.reset()

    def _fill(self, slot: Slot) -> None:
        if self._waiting:
            unit = self._waiting.popleft()
            slot.take()
            slot.upload(self._states[unit].arrays["remainder"], name=f"remainder of {unit.name}")
            self._issued[unit] = slot
