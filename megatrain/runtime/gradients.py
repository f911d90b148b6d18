"""Sums a unit's gradient over micro-batches in fp32, and sends it to where the unit's state lives."""

from collections import Counter, deque
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any, NamedTuple

import torch
from torch import Tensor

from megatrain.hardware.ranks import Ranks, Sum
from megatrain.kernels.fp8_linear import Fp8Product
from megatrain.kernels.grouped import GroupedProduct
from megatrain.kernels.norms import square_sum
from megatrain.model.units import Unit
from megatrain.runtime.expert_groups import ExpertGroups
from megatrain.runtime.slots import Slot, make_slots, take_next
from megatrain.runtime.streams import Event, Streams
from megatrain.state.unit_state import States, weights_dtype, within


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


Pending = Product | GroupedProduct | Fp8Product
Gradient = Tensor | Pending | None
Add = Callable[[Sequence[Gradient]], None]


def ignore(gradients: Sequence[Gradient]) -> None:
    """The `Add` of a forward pass."""


def _fastest_add(has_triton: bool) -> Callable[[Tensor, Tensor], object]:
    if not has_triton:
        return Tensor.add_
    from megatrain.kernels.sums import add_into

    return add_into


class Gradients:
    """A unit may get several contributions in a step: one from each accumulation step, and two if it is tied."""

    def __init__(
        self, slots: int, states: States, streams: Streams, ranks: Ranks, groups: ExpertGroups, compiled: bool
    ) -> None:
        self.has_updated = False  # whether this step's backward pass has changed any weight
        self._states = states
        self._streams = streams
        self._dtype = weights_dtype(states)
        self._groups = groups
        sizes = [state.trained_size - groups.whole(unit).start for unit, state in states.items() if not state.resident]
        self._slots = deque(make_slots(slots, max(sizes, default=0), self._dtype, streams))
        self._ranks = ranks
        self._memory = torch.empty(0, dtype=torch.uint8, device=streams.device)  # for a sum; it grows when it must
        self._with_experts = {unit for unit in states if any(entry.is_grouped for entry in unit.trained)}
        self._reducing: tuple[Unit, Sum] | None = None
        self._square_sum = torch.zeros((), dtype=torch.float64, device=streams.device)
        self._due: Counter[Unit] = Counter()
        self._stored: dict[Unit, Event] = {}  # units with a contribution in this step, and when it reaches the host
        self._unfinished: dict[Unit, Tensor] = {}  # sums that wait for the next depth-first group
        self._add_into = _fastest_add(compiled and streams.device.type == "cuda")

    def reset(self) -> None:
        """No stream may have work left."""
        self._unfinished.clear()
        self._reducing = None
        for slot in self._slots:
            slot.reset()

    def expect(self, contributions: Sequence[Unit]) -> None:
        self._due = Counter(contributions)
        self._stored.clear()
        self._square_sum.zero_()
        for state in self._states.values():
            if state.resident:
                state.gradient = None

    def norm(self) -> float:
        return self._ranks.add_up(self._square_sum.clone()).sqrt().item()

    @contextmanager
    def collecting(self, unit: Unit, continues: bool = False, in_one_piece: bool = False) -> Iterator[Add]:
        """Collect one contribution. The yielded function takes the gradients of the unit's parameters.

        If the contribution `continues` in a later call, its sum stays on the compute device, unrounded.
        If it comes `in_one_piece` and is the step's only one, there is nothing to sum. A layer of experts then gets it
        in the weights' type, since their fp32 sum would take the memory of several more layers.
        """
        is_only = in_one_piece and not continues and self._due[unit] == 1 and unit not in self._stored
        is_narrow = is_only and unit in self._with_experts and not self._ranks.is_joined
        total = self._unfinished.pop(unit, None)
        written = set(unit.trained if total is not None else ())
        start = self._groups.whole(unit).start
        if total is None:
            total = self._new_sum(unit.trained_size - start, self._dtype if is_narrow else torch.float32)
        views = unit.views_from(start, total)

        def add(gradients: Sequence[Gradient]) -> None:
            for entry, gradient in zip(unit.trained, gradients, strict=True):
                if gradient is None:
                    continue
                if isinstance(gradient, GroupedProduct) and entry not in views:
                    self._groups.add(entry, gradient)
                elif isinstance(gradient, GroupedProduct) and entry not in written:
                    gradient.write_to(views[entry])
                elif isinstance(gradient, Pending):
                    gradient.add_to(views[entry])
                elif gradient.is_sparse:
                    views[entry].add_(gradient.float().coalesce())  # a row that came twice would be added in any order
                else:
                    self._add_into(views[entry], gradient)
                written.add(entry)

        if continues:
            yield add
            self._unfinished[unit] = total
        elif self._ranks.is_joined:
            with self._delivering_earlier():
                yield add
            self._reducing = unit, self._ranks.start_sum(total)
        else:
            with self._delivering(unit, total):
                yield add

    def finish(self) -> None:
        """After the last contribution."""
        with self._delivering_earlier():
            pass

    @contextmanager
    def fetched(self, unit: Unit) -> Iterator[Tensor]:
        """A streamed unit's stored gradient, back on the compute device."""
        slot = take_next(self._slots)
        slot.upload(self._states[unit].gradient, name=f"gradient of {unit.name}")
        yield slot.for_compute(unit.trained_size)
        slot.release(self._streams.computed())

    @contextmanager
    def _delivering_earlier(self) -> Iterator[None]:
        """Around the arithmetic behind which the ranks add up the last unit's gradient."""
        if self._reducing is None:
            yield
            return
        (unit, reduced), self._reducing = self._reducing, None
        with self._delivering(unit, reduced.part):
            yield
            with self._streams.timeline.waiting("other ranks"):
                reduced.wait()

    @contextmanager
    def _delivering(self, unit: Unit, total: Tensor) -> Iterator[None]:
        """Around the arithmetic that fills `total`, which is then added to the stored gradient."""
        state = self._states[unit]
        if state.resident:
            yield
            if state.gradient is None:
                state.gradient = torch.empty_like(total, dtype=self._dtype)
            self._store(unit, total, state.gradient)
            self._stored[unit] = None
            return
        slot = take_next(self._slots)
        if unit in self._stored:  # fetch the earlier contributions, once they have reached the host
            slot.upload(self._stored_part(unit), self._stored[unit], name=f"gradient of {unit.name}")
        yield
        self._store(unit, total, slot.for_compute(len(total)))
        self._stored[unit] = self._download(unit, slot)

    def _stored_part(self, unit: Unit) -> Any:
        """Where a streamed unit's sum goes."""
        return within(self._states[unit].gradient, self._groups.whole(unit))

    def _download(self, unit: Unit, slot: Slot) -> Event:
        target = self._stored_part(unit)
        source = slot.for_compute(len(target))
        # Without the event, the download would take the slot before the gradient is in it.
        arrived = self._streams.download(target, source, self._streams.computed(), name=f"gradient of {unit.name}")
        slot.release(arrived)
        return arrived

    def _new_sum(self, size: int, dtype: torch.dtype) -> Tensor:
        """Of the unfinished sums, the first has the shared memory. That is the head's, often the largest."""
        if self._unfinished or self._ranks.is_joined:
            return self._memory.new_zeros(size, dtype=dtype)
        if (size_bytes := size * dtype.itemsize) > len(self._memory):
            self._memory = self._memory.new_empty(0)  # frees the smaller one first
            self._memory = self._memory.new_empty(size_bytes)
        return self._memory[:size_bytes].view(dtype).zero_()

    def _store(self, unit: Unit, total: Tensor, stored: Tensor) -> None:
        if unit in self._stored:
            total.add_(stored)
        stored.copy_(total)
        self._count(unit, total)

    def _count(self, unit: Unit, total: Tensor) -> bool:
        """Count a contribution. Returns whether it was the last, after which `total` is part of the norm."""
        self._due[unit] -= 1
        if not self._due[unit]:
            self._square_sum += square_sum(total) + self._groups.finish(unit)
        return not self._due[unit]
