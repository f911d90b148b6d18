"""Streams weights through the GPU's slots, one unit ahead of the arithmetic."""

from collections import deque
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import NamedTuple

import torch
from torch import Tensor, nn

from megatrain.hardware.ranks import Ranks
from megatrain.model.units import Unit
from megatrain.optim.optimizer import Optimizer
from megatrain.runtime.expert_groups import ExpertGroups
from megatrain.runtime.routes import Graph
from megatrain.runtime.slots import Slot, make_slots
from megatrain.runtime.streams import Streams
from megatrain.state.parts import fp32_parameters
from megatrain.state.unit_state import States, within


class _Booking(NamedTuple):
    unit: Unit
    slot: Slot
    upload: bool  # False when the slot still holds the unit


class Prefetcher:
    """The units of every model share the slots.

    A slot is booked for a visit by `expect`, taken when its upload is queued, and released when the visit's arithmetic
    is. The next upload into it waits for that arithmetic.
    """

    def __init__(self, slots: int, dtype: torch.dtype, streams: Streams, ranks: Ranks) -> None:
        self._dtype, self._streams, self._ranks = dtype, streams, ranks
        self._states: States = {}
        self._optimizers: dict[Unit, Optimizer] = {}  # of the units that are updated
        self._groups: dict[Unit, ExpertGroups] = {}
        self._in_place: set[Unit] = set()
        self._slot_size = 0
        self._slots = make_slots(slots, 0, dtype, streams)
        self._own: dict[Unit, Slot] = {}
        self._waiting: deque[_Booking] = deque()  # not yet uploaded
        self._issued: deque[_Booking] = deque()  # uploaded or on their way, and not yet released
        self._is_written = False
        self._updated_in: dict[Slot, Unit] = {}  # slots that still hold weights which were updated there

    def add(
        self, states: States, groups: ExpertGroups, optimizer: Optimizer | None = None, cached: Sequence[Unit] = ()
    ) -> None:
        """Take on a model's units. The `cached` ones have a slot each, so a step uploads them once."""
        self._streams.drain()  # or another stream could use a slot before this one has finished with its memory
        self._states |= states
        self._groups |= dict.fromkeys(states, groups)
        self._optimizers |= dict.fromkeys(states, optimizer) if optimizer else {}
        self._in_place |= {unit for unit, state in states.items() if state.resident and not self._ranks.is_joined}
        streamed = [unit for unit in states if unit not in self._in_place]
        if self.growth_bytes(largest := max((len(groups.whole(unit)) for unit in streamed), default=0)):
            self.forget()
            count, self._slots, self._slot_size = len(self._slots), [], largest
            self._slots = make_slots(count, self._slot_size, self._dtype, self._streams)
        for unit in set(cached).intersection(streamed):
            (self._own[unit],) = make_slots(1, unit.size, self._dtype, self._streams)

    def growth_bytes(self, largest: int) -> int:
        """What the slots must grow by to take that many elements."""
        return max(0, largest - self._slot_size) * len(self._slots) * self._dtype.itemsize

    def expect(self, order: Sequence[tuple[Unit, Graph]]) -> None:
        """Book a slot for every visit of a step.

        A unit takes the slot used longest ago, unless a slot still holds it. A visit that uses a saved graph gets the
        slot that the graph points into, whatever came between. Weights that were updated in a slot stay for the next
        route, whose first units are the ones that an update in backward reached last.
        """
        self._waiting.clear()
        holds = {slot: self._updated_in.get(slot) for slot in self._slots}  # least recently used first
        saved_in: dict[Unit, Slot] = {}
        uploaded: set[Unit] = set()
        for unit, graph in order:
            if unit in self._own:
                self._waiting.append(_Booking(unit, self._own[unit], upload=unit not in uploaded))
                uploaded.add(unit)
            elif unit not in self._in_place:
                slot = next((slot for slot, held in holds.items() if held is unit), next(iter(holds)))
                if graph is Graph.SAVES:
                    saved_in[unit] = slot
                elif graph is Graph.USES:
                    slot = saved_in.pop(unit)
                self._waiting.append(_Booking(unit, slot, upload=holds.pop(slot) is not unit))
                holds[slot] = unit

    def forget(self) -> None:
        """Before weights change anywhere but in a slot."""
        self._updated_in.clear()

    def close(self) -> None:
        self.forget()
        for held in (self._states, self._optimizers, self._groups, self._slots, self._own, self._waiting, self._issued):
            held.clear()

    def reset(self) -> None:
        """No stream may have work left."""
        self._issued.clear()
        self._is_written = False
        for slot in (*self._slots, *self._own.values()):
            slot.reset()

    @contextmanager
    def bound(self, unit: Unit, whole: bool = True) -> Iterator[tuple[list[nn.Parameter], int]]:
        """Bind the next expected unit to its weights on the compute device. Yields the parameters that train, and
        the weights' address.

        Unless it must be `whole`, rows of its table that the batch does not look up may still await their update.
        """
        state, in_place, groups = self._states[unit], unit in self._in_place, self._groups[unit]
        stretch = groups.whole(unit)
        with self._streams.timeline.waiting(unit.name) as wait:
            if optimizer := self._optimizers.get(unit):
                wait.updated_at = optimizer.wait(unit, whole)  # or the layer would compute with half-updated weights
            self._prefetch()
            weights = state.weights if in_place else self._issued[0].slot.for_compute(len(stretch))
        exact = fp32_parameters(unit, state, self._streams.device, self._ranks)
        try:
            with groups.fetching(unit):
                yield unit.bind_for_training(weights, groups.stand_ins(unit) | exact, stretch.start), weights.data_ptr()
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
        if self._is_written:
            slot.write_back(self._states[unit].weights, name=f"weights of {unit.name}")
            self._updated_in = {each: held for each, held in self._updated_in.items() if held is not unit}
            self._updated_in[slot] = unit
        else:
            slot.release(self._streams.computed())
        self._is_written = False

    def _prefetch(self) -> None:
        """Queue every upload whose slot is free and whose unit is ready."""
        while self._waiting:
            unit, slot, upload = self._waiting[0]
            if slot.in_use or not self._is_ready(unit):
                return
            slot.take()
            if upload:
                self._updated_in.pop(slot, None)
            if upload and self._ranks.is_joined:
                slot.gather(unit, self._states[unit], self._ranks)
            elif upload:
                slot.upload(within(self._states[unit].weights, self._groups[unit].whole(unit)), name=unit.name)
            self._issued.append(self._waiting.popleft())

    def _is_ready(self, unit: Unit) -> bool:
        """Ranks must gather in one order, whenever their updates end. So they stay one unit ahead, and wait for it."""
        optimizer = self._optimizers.get(unit)
        if not self._ranks.is_joined:
            return optimizer is None or optimizer.is_done(unit)
        if (is_next := len(self._issued) < 2) and optimizer:
            with self._streams.timeline.waiting(unit.name) as wait:
                wait.updated_at = optimizer.wait(unit)
        return is_next
