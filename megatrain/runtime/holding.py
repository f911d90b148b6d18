"""For a program that passes through a model many times: some units stay on the device, and the others stream."""

from collections.abc import Callable, Collection, Iterator
from contextlib import contextmanager

from torch import Tensor, nn

from megatrain.model.units import Unit
from megatrain.runtime.models import StreamedModel
from megatrain.runtime.routes import Graph
from megatrain.runtime.runtime import Runtime
from megatrain.runtime.slots import make_slots
from megatrain.state.parts import fp32_parameters


def holding_bytes(runtime: Runtime, model: StreamedModel, unit: Unit) -> int:
    """What keeping the unit on the device takes. That is nothing if its whole weights lie there anyway."""
    weights = model.states[unit].weights
    is_there = isinstance(weights, Tensor) and weights.device.type == runtime.device.type and len(weights) == unit.size
    return 0 if is_there else unit.size * runtime.dtype.itemsize


class Holding:
    """No update may run while it lasts, since the held weights would miss it. `tidy` is called before each unit."""

    def __init__(
        self, runtime: Runtime, model: StreamedModel, tidy: Callable[[], None], held: Collection[Unit]
    ) -> None:
        self._tidy = tidy
        self._runtime, self._model, self.decoder = runtime, model, model.decoder
        self._parameters = {unit: self._fetch(unit) for unit in model.decoder.units if unit in held}
        order = [self.decoder.embedding, *self.decoder.layers, self.decoder.head]
        self._streamed = [unit for unit in order if unit not in held]

    @property
    def is_whole(self) -> bool:
        return not self._streamed

    def begin_pass(self) -> None:
        """The pass must then bind the embedding, each layer and the head, in that order."""
        if self._streamed:
            self._runtime.ranks.most(1)  # which `finish` waits for
            self._book()

    def finish(self) -> None:
        """After this rank's last pass. Ranks gather a streamed unit together, so it helps until all have ended."""
        while self._streamed and self._runtime.ranks.most(0):
            self._book()
            for unit in self._streamed:
                with self.bound(unit):
                    pass

    @contextmanager
    def bound(self, unit: Unit) -> Iterator[None]:
        self._tidy()
        if unit not in self._parameters:
            with self._runtime.prefetcher.bound(unit):
                yield
            return
        for entry, parameter in zip(unit.entries, self._parameters[unit], strict=True):
            entry.assign(parameter)
        try:
            yield
        finally:
            unit.unbind()

    def _book(self) -> None:
        self._runtime.streams.timeline.clear()  # or it would grow with every token
        self._runtime.prefetcher.expect([(unit, Graph.NONE) for unit in self._streamed])

    def _fetch(self, unit: Unit) -> list[nn.Parameter]:
        runtime, state = self._runtime, self._model.states[unit]
        weights = state.weights
        if holding_bytes(runtime, self._model, unit):
            [slot] = make_slots(1, unit.size, runtime.dtype, runtime.streams)
            slot.take()
            slot.release(runtime.streams.computed())  # or the upload could overwrite memory that is still being read
            slot.take()
            if runtime.ranks.is_joined:
                slot.gather(unit, state, runtime.ranks)
            else:
                slot.upload(weights, name=unit.name)
            weights = slot.for_compute(unit.size)
        assert isinstance(weights, Tensor)
        parameters = unit.bind(weights, fp32_parameters(unit, state, runtime.device, runtime.ranks))
        unit.unbind()
        return parameters
