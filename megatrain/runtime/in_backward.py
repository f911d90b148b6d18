"""Updates each unit as soon as its gradient is whole, so that no gradient is stored."""

import math
from collections.abc import Iterator, Sequence
from contextlib import contextmanager

import torch
from torch import Tensor

from megatrain.errors import MegaTrainError
from megatrain.hardware.host_memory import allocate_host
from megatrain.hardware.ranks import Ranks
from megatrain.model.units import Unit
from megatrain.optim.optimizer import Optimizer
from megatrain.runtime.device_update import DeviceUpdate
from megatrain.runtime.expert_groups import ExpertGroups
from megatrain.runtime.gradients import Gradients
from megatrain.runtime.slots import take_next
from megatrain.runtime.streams import Streams
from megatrain.state.buffers import GRADIENT_BUFFERS
from megatrain.state.unit_state import States, largest_gradient


class AppliedGradients(Gradients):
    """With a rule that runs on the CPU, a gradient passes through one of a few host buffers."""

    def __init__(
        self,
        slots: int,
        states: States,
        streams: Streams,
        ranks: Ranks,
        groups: ExpertGroups,
        compiled: bool,
        optimizer: Optimizer,
        on_device: DeviceUpdate | None,
    ) -> None:
        super().__init__(0 if on_device else slots, states, streams, ranks, groups, compiled)
        self._optimizer = optimizer
        self._on_device = on_device
        self._earlier: dict[Unit, Tensor] = {}  # a tied unit's gradient from the head, until the embedding adds its own
        self._square_sums: dict[Unit, Tensor] = {}  # of the step's gradient so far, as each unit was updated
        self._buffers: list[tuple[Tensor, Unit | None]] = []  # each with its last user, the longest ago first
        size = largest_gradient(states)
        for _ in range(GRADIENT_BUFFERS if size and not on_device else 0):
            buffer = allocate_host(size * self._dtype.itemsize, pinned=streams.device.type == "cuda")
            self._buffers.append((buffer.view(self._dtype), None))

    def expect(self, contributions: Sequence[Unit]) -> None:
        super().expect(contributions)
        if self._on_device:  # a tied unit is updated at its last contribution
            self._on_device.expect(list(dict.fromkeys(reversed(contributions)))[::-1])

    def reset(self) -> None:
        super().reset()
        self._earlier.clear()
        self._square_sums.clear()

    def finish(self) -> None:
        super().finish()
        if not self._square_sums:
            return
        are_finite = self._ranks.add_up(torch.stack(list(self._square_sums.values()))).isfinite().tolist()
        for unit, is_finite in zip(self._square_sums, are_finite, strict=True):
            if not is_finite:
                raise MegaTrainError(
                    f"The gradient of the {unit.name} is not finite, and with update_in_backward the step cannot be "
                    "skipped: later layers have taken it. Resume from a checkpoint, with a lower learning rate."
                )

    @contextmanager
    def _delivering(self, unit: Unit, total: Tensor) -> Iterator[None]:
        if in_groups := bool(self._groups.whole(unit).start):  # its experts' gradients leave during the arithmetic
            self._states[unit].gradient = self._free_buffer(unit)
        yield
        if unit in self._earlier:
            total.add_(self._earlier.pop(unit))
        if not self._count(unit, total):
            self._earlier[unit] = total.to(self._dtype, copy=True)
            return
        # Reading the norm makes the host wait for the device. Once a unit has changed, that could save nothing.
        if not self.has_updated and not math.isfinite(self.norm()):
            return  # the norm stays so for the rest of the step, which is therefore skipped
        self.has_updated = True
        self._square_sums[unit] = self._square_sum.clone()
        if self._on_device:
            self._on_device.apply(unit, total)
        elif self._states[unit].resident:
            self._states[unit].gradient = total.to(self._dtype)
            self._optimizer.launch([unit])
        else:
            if not in_groups:
                self._states[unit].gradient = self._free_buffer(unit)
            slot = take_next(self._slots)
            slot.for_compute(len(total)).copy_(total)
            self._optimizer.launch([unit], self._download(unit, slot))

    def _free_buffer(self, unit: Unit) -> Tensor:
        """The one used longest ago, passing over any that waits for the disk, which takes far longer than the CPU."""
        is_slow = [
            user is not None and self._states[user].on_disk and not self._optimizer.is_done(user)
            for _, user in self._buffers
        ]
        buffer, user = self._buffers.pop(is_slow.index(min(is_slow)))
        self._buffers.append((buffer, unit))
        if user is not None and user is not unit:
            with self._streams.timeline.waiting(user.name) as wait:
                wait.updated_at = self._optimizer.wait(user)  # or the download would overwrite what it still reads
            self._states[user].gradient = None
        return buffer[: self._states[unit].trained_size]
