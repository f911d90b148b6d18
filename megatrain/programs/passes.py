"""What happens to one micro-batch while one unit is on the compute device."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from functools import partial
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor, nn

from megatrain.batch import IGNORED, MicroBatch
from megatrain.model.attention import packed_arguments
from megatrain.model.decoder import Decoder
from megatrain.model.links import Call, Links
from megatrain.model.routers import RouterLoss
from megatrain.model.seeds import reseed
from megatrain.model.stand_ins import Arguments
from megatrain.runtime.activations import OffloadedInputs
from megatrain.runtime.compiling import Kernels
from megatrain.runtime.direct_sums import add_gradients
from megatrain.runtime.gradients import Add, Product

_EMBEDDING, _HEAD = -1, -2  # their places among the layer numbers, for seeding


class Bound(NamedTuple):
    """The unit that is on the compute device."""

    layer: int
    parameters: list[nn.Parameter]
    add: Add


@dataclass
class InFlight:
    """A micro-batch on its way through the model."""

    number: int
    input_ids: Tensor
    positions: Tensor  # of the tokens that predict a target, counted across rows
    targets: Tensor
    rows: tuple[int, ...] = ()  # their places in the batch
    weights: Tensor | None = None  # of the targets
    losses: list[Tensor] = field(default_factory=list)  # of the targets, after a pass without a gradient
    arguments: list[Arguments] = field(default_factory=list)
    inputs: dict[int, Tensor] = field(default_factory=dict)  # by layer; the head's is one past the last
    graphs: dict[int, tuple[Call, list[Tensor], list[Tensor]]] = field(default_factory=dict)  # with outputs and leaves
    packing: dict[str, Any] = field(default_factory=dict)  # tells the model where packed rows start
    attended: dict[tuple[int, int], list[Tensor]] = field(default_factory=dict)  # by layer and start of a slice
    links: Links = field(init=False)
    real: Tensor = field(init=False)  # 1 for each token and 0 for padding
    gradient: Tensor = field(init=False)  # of the loss, at the output of the next layer to go backward

    @classmethod
    def start(cls, number: int, micro_batch: MicroBatch, device: torch.device, seq_len: int = 0) -> "InFlight":
        following = np.roll(micro_batch.labels, -1, axis=1)
        following[:, -1] = IGNORED
        positions = np.flatnonzero(following != IGNORED)
        arrays = (micro_batch.input_ids, positions, following.ravel()[positions])
        input_ids, on_device, targets = (torch.from_numpy(array).to(device) for array in arrays)
        micro = cls(number, input_ids, on_device, targets, micro_batch.rows)
        micro.real = torch.from_numpy(micro_batch.real().ravel()).to(device, torch.float32)
        if micro_batch.packed:
            micro.packing = packed_arguments(micro_batch.lengths, seq_len or max(micro_batch.lengths), device)
        return micro

    def release(self) -> None:
        """After its last pass."""
        self.inputs.clear()
        for name in ("arguments", "links", "gradient"):
            vars(self).pop(name, None)


class _Targets(NamedTuple):
    """Those whose logits exist at once."""

    positions: Tensor
    tokens: Tensor
    weights: Tensor | None


class Passes:
    """The passes of one step. No autograd graph reaches past a single unit."""

    def __init__(
        self,
        decoder: Decoder,
        kernels: Kernels,
        loss_slice: int,
        seed: tuple[int, int],
        scale: Tensor,
        offloaded: OffloadedInputs | None = None,
        router_loss: RouterLoss | None = None,
    ) -> None:
        self._decoder = decoder
        self._offloaded = offloaded
        self._router_loss = router_loss
        self._kernels = kernels
        self._loss_slice = loss_slice
        self._seed = seed
        self._scale = scale  # one over the step's targets, so every target weighs the same however the step is split
        self.loss_sum = torch.zeros_like(scale, dtype=torch.float64)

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
        micro.graphs[unit.layer] = (call, outputs, [hidden, *unit.parameters])
        micro.inputs[unit.layer + 1] = outputs[0].detach()

    def end_counting(self) -> None:
        """Layers run again from here on."""
        if self._router_loss:
            self._router_loss.end_counting()

    def loss(self, micro: InFlight, unit: Bound) -> None:
        """The loss and its gradient, for a slice of the targets at a time. Other positions never get logits."""
        self._reseed(micro, _HEAD)
        hidden = micro.inputs.pop(len(self._decoder.layers))
        micro.gradient = hidden.new_zeros(hidden.shape)
        for targets in self._slices(micro):
            selected = hidden.flatten(0, 1)[targets.positions].requires_grad_()
            micro.gradient.flatten(0, 1)[targets.positions] = self._slice_loss(selected, targets, unit)

    @torch.no_grad()
    def loss_alone(self, micro: InFlight, unit: Bound) -> None:
        hidden = micro.inputs.pop(len(self._decoder.layers)).flatten(0, 1)
        for targets in self._slices(micro):
            micro.losses.append(self._score(self._decoder.logits(hidden[targets.positions]), targets)[0])

    def backward_from_saved(self, micro: InFlight, unit: Bound) -> None:
        call, outputs, leaves = micro.graphs.pop(unit.layer)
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
        unit.add(_differentiate([(hidden, micro.gradient), *micro.links.owed_to_embedding(arguments)], unit.parameters))

    def _slices(self, micro: InFlight) -> Iterator[_Targets]:
        count = -(-len(micro.targets) // self._loss_slice)
        weights = [None] * count if micro.weights is None else micro.weights.chunk(count)
        return map(_Targets, micro.positions.chunk(count), micro.targets.chunk(count), weights)

    def _slice_loss(self, hidden: Tensor, targets: _Targets, unit: Bound) -> Tensor:
        """Add to the loss and to the head's gradient, and return the gradient of `hidden`."""
        projection, leaves = self._decoder.projection, list[Tensor](unit.parameters)
        if projection is None or not projection.weight.requires_grad:
            logits = self._decoder.logits(hidden)
            of_hidden, *gradients = _differentiate([(logits, self._score(logits, targets)[1])], [hidden, *leaves])
            unit.add(gradients)
            return of_hidden

        # The projection's output stands in for its weight, so that autograd leaves the weight's gradient to us.
        calls: list[tuple[Tensor, Tensor]] = []
        with projection.register_forward_hook(lambda _, inputs, output: calls.append((inputs[0].detach(), output))):
            logits = self._decoder.logits(hidden)
        place = next(place for place, leaf in enumerate(leaves) if leaf is projection.weight)
        [(normed, leaves[place])] = calls
        of_hidden, *gradients = _differentiate([(logits, self._score(logits, targets)[1])], [hidden, *leaves])
        gradients[place] = Product(gradients[place].flatten(0, -2).T, normed.flatten(0, -2))
        unit.add(gradients)
        return of_hidden

    def _score(self, logits: Tensor, targets: _Targets) -> tuple[Tensor, Tensor]:
        """Add to the loss. Returns each target's negative log-probability, and the gradient of the logits."""
        weights = targets.weights
        scale = self._scale if weights is None else weights[:, None].clone()
        losses, gradient = self._kernels.cross_entropy(logits.detach(), targets.tokens.clone(), scale)
        self.loss_sum += (losses if weights is None else losses.double() * weights).sum(dtype=torch.float64)
        return losses, gradient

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

    def _pulls(self, routed: list[Tensor]) -> list[Tensor]:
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
        pulled = [*zip(outputs, [gradient, *self._pulls(outputs[1:])], strict=True), *micro.links.owed_to_layer(call)]
        others = [leaves[0], *call.read.values()]
        micro.gradient, *of_links = add_gradients(partial(_differentiate, pulled), others, leaves[1:], add)
        micro.links.owe(call, of_links)


def _differentiate(pulled: Sequence[tuple[Tensor, Any]], leaves: Sequence[Tensor]) -> Sequence[Any]:
    """`pulled` holds outputs, each with its gradient. A leaf that they do not depend on gets None."""
    if not (pulled := [pair for pair in pulled if pair[0].requires_grad]):  # all that they depend on is frozen
        return [None] * len(leaves)
    outputs, gradients = zip(*pulled, strict=True)
    return torch.autograd.grad(outputs, leaves, gradients, allow_unused=True)
