"""Streams a layer's experts a group at a time, where the device has no room for whole layers.

Only the layer's core then goes through the usual slots. Its stacks stay on the host. Each product fetches their weights
group by group, and their gradients go back the same way.
"""

from collections import deque
from collections.abc import Iterator
from contextlib import AbstractContextManager
from functools import partial
from itertools import islice
from typing import NamedTuple

import torch
from torch import Tensor

from megatrain.kernels.fetching import fetching
from megatrain.kernels.grouped import GroupedProduct, Part, in_parts
from megatrain.kernels.norms import square_sum
from megatrain.model.units import Entry, Unit
from megatrain.runtime.slots import Slot, make_slots, take_next
from megatrain.runtime.streams import Event, Streams
from megatrain.state.buffers import GROUP_SLOTS
from megatrain.state.unit_state import States, weights_dtype


class _Sent(NamedTuple):
    """A stack's gradient so far in this step."""

    arrived: Event  # on the host
    square_sum: Tensor


class ExpertGroups:
    """With a `count` of 1, every unit goes through the slots whole."""

    def __init__(self, count: int, states: States, streams: Streams) -> None:
        self._states, self._streams = states, streams
        stacks = [(unit, stack) for unit, state in states.items() if not state.resident for stack in unit.stacks]
        self._units = {stack: unit for unit, stack in stacks if count > 1}
        self._experts = {stack: -(-len(stack.placeholder) // count) for stack in self._units}  # in one group
        sizes = {stack: experts * stack.placeholder.shape[1:].numel() for stack, experts in self._experts.items()}
        trained = [size for stack, size in sizes.items() if not stack.frozen]
        dtype = weights_dtype(states)
        self._weight_slots = deque(make_slots(GROUP_SLOTS, max(sizes.values(), default=0), dtype, streams))
        self._gradient_slots = deque(make_slots(GROUP_SLOTS, max(trained, default=0), dtype, streams))
        # Whatever read a stand-in, and did not fetch the stack, would give NaN.
        self._stand_ins = {
            stack: torch.full((), torch.nan, dtype=dtype, device=streams.device).expand(stack.placeholder.shape)
            for stack in self._units
        }
        self._sent: dict[Entry, _Sent] = {}

    def stand_ins(self, unit: Unit) -> dict[Entry, Tensor]:
        """For the unit's stacks that stream in groups."""
        return {stack: self._stand_ins[stack] for stack in unit.stacks if stack in self._stand_ins}

    def whole(self, unit: Unit) -> range:
        """The stretch of the unit that is on the device all at once."""
        return unit.core if self.stand_ins(unit) else range(unit.size)

    def fetching(self, unit: Unit) -> AbstractContextManager[None]:
        return fetching({stand_in: partial(self._fetch, stack) for stack, stand_in in self.stand_ins(unit).items()})

    def add(self, stack: Entry, product: GroupedProduct) -> None:
        """Add to the stack's gradient on the host. That rounds it, as a gradient accumulation step does."""
        streams, earlier = self._streams, self._sent.get(stack)
        stored, name = self._on_host(stack, "gradient"), f"gradient of {self._units[stack].name}"
        arrived, squares = None, torch.zeros((), dtype=torch.float64, device=streams.device)
        for part in in_parts(product.ends, self._experts[stack]):
            slot, target = take_next(self._gradient_slots), stored[part.groups]
            if earlier:
                slot.upload(target.view(-1), earlier.arrived, name=name)
            gradient = slot.for_compute(target.numel()).view(target.shape)
            if earlier:
                product.of(part).add_to(total := gradient.float())
                gradient.copy_(total)
            else:
                product.of(part).write_to(gradient)
            squares += square_sum(gradient.view(-1))
            slot.release(arrived := streams.download(target, gradient, streams.computed(), name=name))
        self._sent[stack] = _Sent(arrived, squares)

    def finish(self, unit: Unit) -> Tensor | float:
        """After the unit's last contribution. Returns the sum of the squares of its stacks' gradients."""
        return sum(self._sent.pop(stack).square_sum for stack in unit.stacks if stack in self._sent)

    def reset(self) -> None:
        """No stream may have work left."""
        self._sent.clear()
        for slot in (*self._weight_slots, *self._gradient_slots):
            slot.reset()

    def _fetch(self, stack: Entry, ends: Tensor) -> Iterator[tuple[Part, Tensor]]:
        weights, name = self._on_host(stack, "weights"), self._units[stack].name

        def upload(part: Part) -> tuple[Part, Slot]:
            slot = take_next(self._weight_slots)
            slot.upload(weights[part.groups].view(-1), name=name)
            return part, slot

        uploads = (upload(part) for part in in_parts(ends, self._experts[stack]) if part.rows.stop > part.rows.start)
        ahead = deque(islice(uploads, GROUP_SLOTS))
        while ahead:
            part, slot = ahead.popleft()
            yield part, slot.for_compute(weights[part.groups].numel()).view(weights[part.groups].shape)
            slot.release(self._streams.computed())
            ahead.extend(islice(uploads, 1))

    def _on_host(self, stack: Entry, array: str) -> Tensor:
        unit = self._units[stack]
        return unit.views_from(0, self._states[unit].arrays[array])[stack]
