"""Streams weights through the GPU's slots, one unit ahead of the arithmetic."""

from collections import deque
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import NamedTuple

from torch import Tensor, nn

from megatrain.hardware.ranks import Ranks
from megatrain.model.units import Unit
from megatrain.optim.optimizer import Optimizer
from megatrain.runtime.model_state import States, weights_dtype
from megatrain.runtime.slots import Slot, make_slots
from megatrain.runtime.streams import Streams
from megatrain.state.parts import fp32_parameters


class _Booking(NamedTuple):
    unit: Unit
    slot: Slot
    upload: bool  # False when the slot still holds the unit


class Prefetcher:
    def __init__(
        self, slots: int, states: States, optimizer: Optimizer, streams: Streams, cached: Sequence[Unit], ranks: Ranks
    ) -> None:
        """The `cached` units have a slot each, so a step uploads them once."""
        self._states = states
        self._optimizer = optimizer
        self._streams = streams
        self._ranks = ranks
        self._in_place = {unit for unit, state in states.items() if state.resident and not ranks.is_joined}
        largest = max((unit.size for unit in states if unit not in self._in_place), default=0)
        self._slots = make_slots(slots, largest, weights_dtype(states), streams)
        streamed = (unit for unit in cached if unit not in self._in_place)
        self._own = {unit: make_slots(1, unit.size, weights_dtype(states), streams)[0] for unit in streamed}
        self._waiting: deque[_Booking] = deque()  # not yet uploaded
        self._issued: deque[_Booking] = deque()  # uploaded or on their way, and not yet released
        self._is_written = False

    def expect(self, order: Sequence[Unit]) -> None:
        """Book a slot for every visit of a step.

        A unit takes the slot used longest ago, unless a slot still holds it. Backward retraces forward, so an
        uncheckpointed layer returns to the slot that its saved graph points into.
        """
        self._waiting.clear()
        holds: dict[Slot, Unit | None] = dict.fromkeys(self._slots)  # least recently used first
        uploaded: set[Unit] = set()
        for unit in order:
            if unit in self._own:
                self._waiting.append(_Booking(unit, self._own[unit], upload=unit not in uploaded))
                uploaded.add(unit)
            elif unit not in self._in_place:
                slot = next((slot for slot, held in holds.items() if held is unit), next(iter(holds)))
                self._waiting.append(_Booking(unit, slot, upload=holds.pop(slot) is not unit))
                holds[slot] = unit

    def reset(self) -> None:
        """No stream may have work left."""
        self._issued.clear()
        self._is_written = False
        for slot in (*self._slots, *self._own.values()):
            slot.reset()

    @contextmanager
    def bound(self, unit: Unit, whole: bool = True) -> Iterator[list[nn.Parameter]]:
        """Bind the next expected unit to its weights on the compute device, and yield the parameters that train.

        Unless it must be `whole`, rows of its table that the batch does not look up may still await their update.
        """
        state, in_place = self._states[unit], unit in self._in_place
        with self._streams.timeline.waiting(unit.name) as wait:
            wait.updated_at = self._optimizer.wait(unit, whole)  # or the layer would compute with half-updated weights
            self._prefetch()
            weights = state.weights if in_place else self._issued[0].slot.for_compute(unit.size)
        exact = fp32_parameters(unit, state, self._streams.device, self._ranks)
        try:
            yield unit.bind_for_training(weights, exact)
        finally:
            unit.unbind()
        if not in_place:
            self._release(self._issued.popleft())

    def for_writing(self) -> Tensor:
        """The bound unit's weights in their slot. They are downloaded when its visit ends."""
        unit, slot, _ = self._issued[0]
        self._is_written = True
        return slot.for_compute(unit.size)

    def _release(self, booking: _Booking) -> None:
        unit, slot, _ = booking
        last_reader = self._streams.computed()
        if self._is_written:
            target, source = self._states[unit].weights, slot.for_compute(unit.size)
            last_reader = self._streams.download(target, source, last_reader, name=f"weights of {unit.name}")
        self._is_written = False
        slot.release(last_reader)

    def _prefetch(self) -> None:
        """Queue every upload whose slot is free and whose unit is ready."""
        while self._waiting:
            unit, slot, upload = self._waiting[0]
            if slot.in_use or not self._is_ready(unit):
                return
            slot.take()
            if upload and self._ranks.is_joined:
                slot.gather(unit, self._states[unit], self._ranks)
            elif upload:
                slot.upload(self._states[unit].weights, name=unit.name)
            self._issued.append(self._waiting.popleft())

    def _is_ready(self, unit: Unit) -> bool:
        """Ranks must gather in one order, whenever their updates end. So they stay one unit ahead, and wait for it."""
        if not self._ranks.is_joined:
            return self._optimizer.is_done(unit)
        if is_next := len(self._issued) < 2:
            with self._streams.timeline.waiting(unit.name) as wait:
                wait.updated_at = self._optimizer.wait(unit)
        return is_next
