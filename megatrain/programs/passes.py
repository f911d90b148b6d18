"""What happens to one micro-batch while the embedding or a layer is on the compute device."""

from collections.abc import Iterator, Sequence
from functools import partial
from typing import Any

import torch
from torch import Tensor

from megatrain.model.decoder import Decoder
from megatrain.model.links import Call, Links
from megatrain.model.routers import RouterLoss
from megatrain.model.seeds import reseed
from megatrain.programs.micro_batches import InFlight, SavedGraph
from megatrain.runtime.activations import OffloadedInputs
from megatrain.runtime.compiling import Kernels
from megatrain.runtime.direct_sums import add_gradients
from megatrain.runtime.gradients import Add
from megatrain.runtime.routes import Bound, Visit
from megatrain.runtime.slots import SlotMisuse

_EMBEDDING = -1  # its place among the layer numbers, for seeding


class Passes:
    """The passes of one step. No autograd graph reaches past a single unit."""

    def __init__(
        self,
        decoder: Decoder,
        kernels: Kernels,
        seed: tuple[int, int],
        offloaded: OffloadedInputs | None = None,
        router_loss: RouterLoss | None = None,
    ) -> None:
        self._decoder = decoder
        self._offloaded = offloaded
        self._router_loss = router_loss
        self._kernels = kernels
        self._seed = seed

    def before_embedding(self, saves: bool) -> Iterator[Visit]:
        """The visits that prepare the rows' images, if the model takes any. It `saves` what their backward needs."""
        return iter(())

    def after_embedding_backward(self) -> Iterator[Visit]:
        return iter(())

    @torch.no_grad()
    def embed(self, micro: InFlight, unit: Bound) -> None:
        self._reseed(micro, _EMBEDDING)
        micro.inputs[0], micro.arguments = self._decoder.embed(micro.input_ids, **micro.packing)
        micro.links = Links(self._decoder.structure.wiring)

    @torch.no_grad()
    def forward(self, micro: InFlight, unit: Bound) -> None:
        micro.inputs[unit.layer + 1] = self._run_layer(micro, unit.layer, self._input(micro, unit.layer))[1][0]

    def forward_offloading_input(self, micro: InFlight, unit: Bound) -> None:
        assert self._offloaded is not None
        self._offloaded.put(unit.layer, micro.inputs[unit.layer])
        self.forward_dropping_input(micro, unit)

    def forward_dropping_input(self, micro: InFlight, unit: Bound) -> None:
        self.forward(micro, unit)
        del micro.inputs[unit.layer]

    def forward_saving(self, micro: InFlight, unit: Bound) -> None:
        hidden = micro.inputs.pop(unit.layer).detach().requires_grad_()
        call, outputs = self._run_layer(micro, unit.layer, hidden)
        micro.graphs[unit.layer] = SavedGraph(call, outputs, [hidden, *unit.parameters], unit.address)
        micro.inputs[unit.layer + 1] = outputs[0].detach()

    def backward_from_saved(self, micro: InFlight, unit: Bound) -> None:
        call, outputs, leaves, address = micro.graphs.pop(unit.layer)
        if address != unit.address:  # autograd cannot tell, since binding drops the slot's version counter
            raise SlotMisuse(f"The saved graph of layer {unit.layer} points into a slot that holds other weights.")
        self._layer_backward(micro, call, outputs, micro.gradient, leaves, unit.add)

    def backward(self, micro: InFlight, unit: Bound) -> None:
        self._reseed(micro, unit.layer)
        hidden = self._input(micro, unit.layer).detach().requires_grad_()
        del micro.inputs[unit.layer]
        call = micro.links.call(unit.layer, micro.arguments[unit.layer])
        anchor = self._kernels.anchor(self._decoder.templates[unit.layer], hidden, call.arguments, micro.gradient)
        self._layer_backward(micro, call, [anchor, *self._routed(micro)], None, [hidden, *unit.parameters], unit.add)

    def embed_backward(self, micro: InFlight, unit: Bound) -> None:
        self._reseed(micro, _EMBEDDING)
        hidden, arguments = self._decoder.embed(micro.input_ids, **micro.packing)
        unit.add(
            differentiate([(hidden, micro.gradient), *micro.links.embedding_gradients(arguments)], unit.parameters)
        )

    def _input(self, micro: InFlight, layer: int) -> Tensor:
        if layer not in micro.inputs:
            assert self._offloaded is not None
            micro.inputs[layer] = self._offloaded.take()
        return micro.inputs[layer]

    def _run_layer(self, micro: InFlight, layer: int, hidden: Tensor) -> tuple[Call, list[Tensor]]:
        """Its outputs are the next hidden state, and then what the router loss reads."""
        self._reseed(micro, layer)
        call = micro.links.call(layer, micro.arguments[layer])
        output = self._kernels.output(self._decoder.templates[layer], hidden, call.arguments)
        micro.links.keep(call)
        return call, [output, *self._routed(micro)]

    def _routed(self, micro: InFlight, span: slice = slice(None)) -> list[Tensor]:
        return self._router_loss.take(micro.real[span]) if self._router_loss else []

    def _routing_gradients(self, routed: list[Tensor]) -> list[Tensor]:
        """The router loss's gradient at each of `routed`."""
        return [self._router_loss.gradient()] * len(routed) if self._router_loss else []

    def _reseed(self, micro: InFlight, layer: int) -> None:
        reseed(micro.input_ids.device, *self._seed, micro.number, layer)

    def _layer_backward(
        self,
        micro: InFlight,
        call: Call,
        outputs: list[Tensor],
        gradient: Tensor | None,
        leaves: list[Tensor],
        add: Add,
    ) -> None:
        """`leaves` are the layer's input, then its parameters."""
        pairs = [
            *zip(outputs, [gradient, *self._routing_gradients(outputs[1:])], strict=True),
            *micro.links.layer_gradients(call),
        ]
        others = [leaves[0], *call.read.values()]
        micro.gradient, *link_gradients = add_gradients(partial(differentiate, pairs), others, leaves[1:], add)
        micro.links.accumulate(call, link_gradients)


def differentiate(pairs: Sequence[tuple[Tensor, Any]], leaves: Sequence[Tensor]) -> Sequence[Any]:
    """`pairs` holds outputs, each with its gradient. A leaf that they do not depend on gets None."""
    if not (
        pairs := [(output, gradient) for output, gradient in pairs if output.requires_grad]
    ):  # all that they depend on is frozen
        return [None] * len(leaves)
    outputs, gradients = zip(*pairs, strict=True)
    return torch.autograd.grad(outputs, leaves, gradients, allow_unused=True)
