"""Streams weights through the GPU's slots, one unit ahead of the arithmetic."""

from collections import deque
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass

import torch
from torch import Tensor, nn

from megatrain.engine.loans import Loans
from megatrain.engine.optimizer import Optimizer
from megatrain.engine.state import UnitState
from megatrain.engine.streams import Event, Streams
from megatrain.engine.timeline import Timeline
from megatrain.engine.units import Unit


@dataclass(eq=False)
class Slot:
    """A buffer on the compute device, with the events that guard it."""

    buffer: Tensor
    filled: Event = None
    released: Event = None


def make_slots(count: int, states: dict[Unit, UnitState], device: torch.device) -> list[Slot]:
    """Slots that can hold any streamed unit's weights or gradient."""
    size = max((unit.size for unit, state in states.items() if not state.resident), default=0)
    dtype = next(iter(states.values())).weights.dtype
    return [Slot(torch.empty(size, dtype=dtype, device=device)) for _ in range(count)]


@dataclass(frozen=True)
class _Booking:
    unit: Unit
    slot: Slot
    upload: bool  # False when the slot still holds the unit


class WeightSlots:
    def __init__(self, count: int, states: dict[Unit, UnitState], optimizer: Optimizer, streams: Streams) -> None:
        self.loans = Loans(states, optimizer, streams)
        self._states = states
        self._optimizer = optimizer
        self._streams = streams
        self._slots = make_slots(count, states, streams.device)
        self._waiting: deque[_Booking] = deque()  # not yet uploaded
        self._issued: deque[_Booking] = deque()  # uploaded or on their way, and not yet released

    @property
    def timeline(self) -> Timeline:
        return self._streams.timeline

    def expect(self, order: Sequence[Unit]) -> None:
        """Book a slot for every visit of a step.

        A unit takes the slot used longest ago, unless a slot still holds it. Backward retraces forward, so a kept
        layer returns to the slot that its saved graph points into.
        """
        self._waiting.clear()
        self._issued.clear()
        holds: dict[Slot, Unit | None] = dict.fromkeys(self._slots)  # least recently used first
        for unit in order:
            if not self._states[unit].resident:
                slot = next((slot for slot, held in holds.items() if held is unit), next(iter(holds)))
                self._waiting.append(_Booking(unit, slot, upload=holds.pop(slot) is not unit))
                holds[slot] = unit

    @contextmanager
    def bound(self, unit: Unit, whole: bool = True) -> Iterator[list[nn.Parameter]]:
        """Bind the next expected unit to its weights on the compute device.

        Unless it must be `whole`, rows of its table that the batch does not look up may still await their update.
        """
        state = self._states[unit]
        with self.timeline.waiting(unit.name) as wait:
            wait.updated_at = self._optimizer.wait(unit, whole)  # or the layer would compute with half-updated weights
            self._prefetch()
            slot = None if state.resident else self._issued[0].slot
            if slot:
                self._streams.compute_after(slot.filled)  # or it would read the slot's previous unit
        if slot and unit in self.loans.arriving:
            self.loans.arriving[unit].weights.copy_(slot.buffer[: unit.size])
        try:
            yield unit.bind(slot.buffer if slot else state.weights)
        finally:
            unit.unbind()
        if slot:
            self._release(slot)

    def _release(self, slot: Slot) -> None:
        slot.released = self._streams.computed()
        self._issued.popleft()

    def _prefetch(self) -> None:
        """Queue every upload whose slot is free and whose update is done, without blocking."""
        while self._waiting:
            booking = self._waiting[0]
            unit, slot = booking.unit, booking.slot
            if any(other.slot is slot for other in self._issued) or not self._optimizer.is_done(unit):
                return
            if booking.upload:
                # Without `released`, the upload would overwrite weights that queued kernels have yet to read.
                target, (weights, updated) = slot.buffer[: unit.size], self.loans.newest_weights(unit)
                slot.filled = self._streams.upload(target, weights, slot.released, updated, name=unit.name)
            self._issued.append(self._waiting.popleft())
