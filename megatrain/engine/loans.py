"""Copies of host state on the compute device, from one step's backward pass to the next one's forward pass."""

from torch import Tensor

from megatrain.engine.optimizer import Optimizer
from megatrain.engine.state import UnitState
from megatrain.engine.streams import Event, Streams
from megatrain.engine.units import Unit


class Loans:
    """A copy is `arriving` until the update. The host's state is as good as it, but gets no gradient.

    After the update it is leaving, and the host's state is stale until the optimizer has sent the copy home.
    """

    def __init__(self, states: dict[Unit, UnitState], optimizer: Optimizer, streams: Streams) -> None:
        self.arriving: dict[Unit, UnitState] = {}
        self._states = states
        self._optimizer = optimizer
        self._streams = streams
        self._wanted: dict[Unit, int] = {}
        self._unsettled: list[Unit] = []
        self._leaving: dict[Unit, UnitState] = {}
        self._due: dict[Unit, int] = {}
        self._updated: Event = None

    def expect(self, layers: dict[Unit, int]) -> None:
        """Borrow each of these units in the coming step, from the backward pass of a later layer on."""
        self.arriving, self._wanted, self._unsettled = {}, layers, list(layers)

    def turn(self) -> None:
        """Before a backward pass."""
        self.end()
        while self._unsettled:
            self._wait(self._unsettled.pop())  # or a table's last rows could be fetched before their update

    def fetch(self, layer: int) -> None:
        """Queue a share of every loan beside this layer's backward pass, so that no weights wait behind a whole one."""
        for unit, first in self._wanted.items():
            if layer > first:
                continue
            state = self._states[unit]
            if layer == first:
                self.arriving[unit] = state.empty_copy(self._streams.device)
            # Queued kernels may still use the memory that the allocator has just handed out again.
            free = self._streams.computed()
            for away, home in zip(self.arriving[unit].update_arrays(), state.update_arrays(), strict=True):
                target, source = (array.tensor_split(first + 1)[layer] for array in (away, home))
                self._streams.upload(target, source, free, name=f"state of {unit.name}")

    def update(self, lr: float, grad_norm: float) -> None:
        """Begin an update of every unit, lent or not."""
        self._leaving, self._due, self.arriving = self.arriving, self._wanted, {}
        self._optimizer.start(lr, grad_norm, self._leaving)
        self._updated = self._streams.computed()

    def newest_weights(self, unit: Unit) -> tuple[Tensor, Event]:
        """Where the unit's weights are, and when."""
        if unit in self._leaving:
            return self._leaving[unit].weights, self._updated
        return self._states[unit].weights, None

    def end(self, layer: int | None = None) -> None:
        """Free the leaving copies whose memory this layer's forward pass needs, or all of them."""
        for unit in [unit for unit in self._leaving if layer is None or layer > self._due[unit]]:
            self._wait(unit)  # or its update would never reach the host
            del self._leaving[unit]

    def _wait(self, unit: Unit) -> None:
        with self._streams.timeline.waiting(f"state of {unit.name}") as wait:
            wait.updated_at = self._optimizer.wait(unit)
