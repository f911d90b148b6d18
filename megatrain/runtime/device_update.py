"""Runs a rule that needs whole tensors. It runs on the compute device, and the new weights come down afterwards."""

from collections.abc import Sequence
from contextlib import ExitStack, nullcontext

from torch import Tensor

from megatrain.hardware.lanes import COMPUTE
from megatrain.model.units import Unit
from megatrain.optim.optimizer import Optimizer
from megatrain.runtime.gradients import Gradients
from megatrain.runtime.prefetch import Prefetcher
from megatrain.runtime.remainders import Remainders
from megatrain.runtime.routes import Graph
from megatrain.runtime.streams import Streams
from megatrain.state.buffers import DISK_SLOTS
from megatrain.state.unit_state import States, UnitState


class DeviceUpdate:
    def __init__(self, states: States, optimizer: Optimizer, prefetcher: Prefetcher, streams: Streams) -> None:
        self._states = states
        self._optimizer = optimizer
        self._prefetcher = prefetcher
        self._streams = streams
        streamed = {unit: state for unit, state in states.items() if "remainder" in state.arrays and not state.resident}
        self._remainders = {
            on_disk: Remainders(slots, {u: s for u, s in streamed.items() if s.on_disk == on_disk}, streams)
            for on_disk, slots in ((False, 1), (True, DISK_SLOTS))
            if streamed
        }

    def expect(self, order: Sequence[Unit]) -> None:
        """The order in which `apply` will be called."""
        for remainders in self._remainders.values():
            remainders.expect(order)

    def apply(self, unit: Unit, gradient: Tensor) -> None:
        """The unit must be bound, and the optimizer's step begun."""
        state = self._states[unit]
        arrays = {**state.arrays, "gradient": gradient}
        with ExitStack() as stack:
            if not state.resident:
                arrays["weights"] = self._prefetcher.for_writing()
                if self._remainders:
                    arrays["remainder"] = stack.enter_context(self._remainders[state.on_disk].for_writing(unit))
            on_device = UnitState(state.layout, arrays, resident=True, frozen_size=state.frozen_size)
            on_device.statistics = state.statistics
            self._optimizer.apply_to_tensors(unit, on_device)

    def apply_stored(self, gradients: Gradients) -> None:
        """After backward, stream every unit through the device once more, with its stored gradient."""
        training = {unit: state for unit, state in self._states.items() if unit.trained}
        self._prefetcher.expect([(unit, Graph.NONE) for unit in training])
        self.expect(list(training))
        for unit, state in training.items():
            fetching = nullcontext(state.gradient) if state.resident else gradients.fetched(unit)
            with (
                self._prefetcher.bound(unit),
                fetching as gradient,
                self._streams.timeline.working(COMPUTE, f"update: {unit.name}"),
            ):
                self.apply(unit, gradient)
            if state.resident:
                state.gradient = None

    def reset(self) -> None:
        for remainders in self._remainders.values():
            remainders.reset()
