"""Sums a unit's gradient over micro-batches in fp32, and sends it to where the unit's state lives."""

import itertools
from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from typing import NamedTuple

import torch
from torch import Tensor

from megatrain.engine.slots import make_slots
from megatrain.engine.state import UnitState
from megatrain.engine.streams import Event, Streams
from megatrain.engine.units import UNIT_ALIGNMENT, Unit


class Product(NamedTuple):
    """A gradient that is still to be multiplied out. Doing so straight into the sum spares writing and reading it."""

    left: Tensor
    right: Tensor

    def add_to(self, total: Tensor) -> None:
        if self.left.dtype == total.dtype:
            total.addmm_(*self)
        elif total.is_cuda:
            torch.addmm(total, self.left, self.right, out_dtype=total.dtype, out=total)
        else:  # a CPU has no product from bf16 into fp32
            total.add_(self.left @ self.right)


Add = Callable[[Sequence[Tensor | Product | None]], None]


def ignore(gradients: Sequence[Tensor | Product | None]) -> None:
    """The `Add` of a forward pass."""


class Gradients:
    """A unit may get several contributions in a step: one from each wave, and two from a tied embedding."""

    def __init__(self, slots: int, states: dict[Unit, UnitState], streams: Streams) -> None:
        self._states = states
        self._streams = streams
        self._slots = itertools.cycle(make_slots(slots, states, streams.device))
        self._sum = torch.empty(max(unit.size for unit in states), dtype=torch.float32, device=streams.device)
        self._square_sum = torch.zeros((), dtype=torch.float64, device=streams.device)
        self._due: Counter[Unit] = Counter()
        self._stored: dict[Unit, Event] = {}  # units with a contribution in this step, and when it reaches the host
        self._unfinished: dict[Unit, Tensor] = {}  # sums that wait for the next round trip

    def expect(self, contributions: Sequence[Unit]) -> None:
        self._due = Counter(contributions)
        self._stored.clear()
        self._unfinished.clear()
        self._square_sum.zero_()
        for state in self._states.values():
            if state.resident:
                state.gradient = None

    def norm(self) -> float:
        return self._square_sum.sqrt().item()

    @contextmanager
    def collecting(self, unit: Unit, lent: UnitState | None = None, continues: bool = False) -> Iterator[Add]:
        """Collect one contribution. The yielded function takes the gradients of the unit's parameters.

        If the unit's state is `lent`, this is its last contribution, and the gradient goes to that copy.
        If the contribution `continues` in a later call, its sum stays on the compute device, unrounded.
        """
        state, streams = self._states[unit], self._streams
        total = self._unfinished.pop(unit) if unit in self._unfinished else self._new_sum(unit)
        views = unit.views(total)

        def add(gradients: Sequence[Tensor | Product | None]) -> None:
            for view, gradient in zip(views, gradients, strict=True):
                if isinstance(gradient, Product):
                    gradient.add_to(view)
                elif gradient is not None:
                    view.add_(gradient)

        if continues:
            yield add
            self._unfinished[unit] = total
            return

        if state.resident:
            yield add
            if state.gradient is None:
                state.gradient = torch.empty_like(state.weights)
            self._finish(unit, total, state.gradient)
            self._stored[unit] = None
            return

        assert state.gradient is not None
        slot = next(self._slots)
        outgoing, name = slot.buffer[: unit.size], f"gradient of {unit.name}"
        free = slot.released
        if unit in self._stored:
            # Fetch the earlier contributions, once they have reached the host and the slot's last load has left.
            free = streams.upload(outgoing, state.gradient, self._stored[unit], free, name=name)
        yield add
        streams.compute_after(free)  # or this would overwrite a gradient that is still being copied
        self._finish(unit, total, outgoing)
        if lent:
            assert lent.gradient is not None
            lent.gradient.copy_(outgoing)
            slot.released = streams.computed()
            return
        # Without the event, the download would take the slot before the gradient is in it.
        slot.released = self._stored[unit] = streams.download(state.gradient, outgoing, streams.computed(), name=name)

    def _new_sum(self, unit: Unit) -> Tensor:
        """Of the unfinished sums, the first has the shared buffer. That is the head's, often the largest."""
        return self._sum.new_zeros(unit.size) if self._unfinished else self._sum[: unit.size].zero_()

    def _finish(self, unit: Unit, total: Tensor, stored: Tensor) -> None:
        if unit in self._stored:
            total.add_(stored)
        stored.copy_(total)
        self._due[unit] -= 1
        if not self._due[unit]:
            # One long fp32 sum loses digits on a CPU. Short rows do not, and they are added in fp64.
            rows = torch.linalg.vector_norm(total.view(-1, UNIT_ALIGNMENT), dim=1)
            self._square_sum += rows.double().square().sum()
