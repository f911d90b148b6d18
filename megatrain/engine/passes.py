"""What happens to one micro-batch while one unit is on the compute device."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor, nn

from megatrain.batch import IGNORED, MicroBatch
from megatrain.engine.attention import packed_arguments
from megatrain.engine.decoder import Decoder
from megatrain.engine.gradients import Add, Product
from megatrain.engine.kernels import Kernels
from megatrain.engine.routers import RouterLoss
from megatrain.engine.seeds import reseed
from megatrain.engine.shelf import Shelf
from megatrain.engine.stand_ins import Arguments

_EMBEDDING, _HEAD = -1, -2  # their places among the layer numbers, for seeding


class Bound(NamedTuple):
    """The unit that is on the compute device."""

    layer: int
    parameters: list[nn.Parameter]
    add: Add


@dataclass
class Flow:
    """A micro-batch on its way through the model."""

    number: int
    input_ids: Tensor
    positions: Tensor  # of the tokens that predict a target, counted across rows
    targets: Tensor
    arguments: list[Arguments] = field(default_factory=list)
    inputs: dict[int, Tensor] = field(default_factory=dict)  # by layer; the head's is one past the last
    graphs: dict[int, tuple[list[Tensor], list[Tensor]]] = field(default_factory=dict)  # kept: outputs and leaves
    packing: dict[str, Any] = field(default_factory=dict)  # tells the model where packed rows start
    attended: dict[tuple[int, int], list[Tensor]] = field(default_factory=dict)  # by kept layer and start of a slice
    real: Tensor = field(init=False)  # 1 for each token and 0 for padding
    gradient: Tensor = field(init=False)  # of the loss, at the output of the next layer to go backward

    @classmethod
    def start(cls, number: int, micro_batch: MicroBatch, device: torch.device, seq_len: int = 0) -> "Flow":
        following = np.roll(micro_batch.labels, -1, axis=1)
        following[:, -1] = IGNORED
        positions = np.flatnonzero(following != IGNORED)
        arrays = (micro_batch.input_ids, positions, following.ravel()[positions])
        input_ids, on_device, targets = (torch.from_numpy(array).to(device) for array in arrays)
        flow = cls(number, input_ids, on_device, targets)
        flow.real = torch.from_numpy(micro_batch.real().ravel()).to(device, torch.float32)
        if micro_batch.packed:
            flow.packing = packed_arguments(micro_batch.lengths, seq_len or max(micro_batch.lengths), device)
        return flow


class Passes:
    """The passes of one step. No autograd graph reaches past a single unit."""

    def __init__(
        self,
        decoder: Decoder,
        kernels: Kernels,
        loss_slice: int,
        seed: tuple[int, int],
        scale: Tensor,
        shelf: Shelf | None = None,
        router_loss: RouterLoss | None = None,
    ) -> None:
        self._decoder = decoder
        self._shelf = shelf
        self._router_loss = router_loss
        self._kernels = kernels
        self._loss_slice = loss_slice
        self._seed = seed
        self._scale = scale  # one over the step's targets, so every target weighs the same however the step is split
        self.loss_sum = torch.zeros_like(scale, dtype=torch.float64)

    @torch.no_grad()
    def embed(self, flow: Flow, unit: Bound) -> None:
        self._reseed(flow, _EMBEDDING)
        flow.inputs[0], flow.arguments = self._decoder.embed(flow.input_ids, **flow.packing)

    @torch.no_grad()
    def forward(self, flow: Flow, unit: Bound) -> None:
        flow.inputs[unit.layer + 1] = self._layer_outputs(flow, unit.layer, self._input(flow, unit.layer))[0]

    def forward_offloading_input(self, flow: Flow, unit: Bound) -> None:
        assert self._shelf is not None
        self._shelf.put(unit.layer, flow.inputs[unit.layer])
        self.forward_dropping_input(flow, unit)

    def forward_to_nothing(self, flow: Flow, unit: Bound) -> None:
        """The last layer of a pass that only counts the experts' tokens."""
        self.forward(flow, unit)
        flow.inputs.clear()
        del flow.arguments

    def forward_dropping_input(self, flow: Flow, unit: Bound) -> None:
        self.forward(flow, unit)
        del flow.inputs[unit.layer]

    def forward_kept(self, flow: Flow, unit: Bound) -> None:
        hidden = flow.inputs.pop(unit.layer).detach().requires_grad_()
        outputs = self._layer_outputs(flow, unit.layer, hidden)
        flow.graphs[unit.layer] = (outputs, [hidden, *unit.parameters])
        flow.inputs[unit.layer + 1] = outputs[0].detach()

    def loss(self, flow: Flow, unit: Bound) -> None:
        """The loss and its gradient, for a slice of the targets at a time. Other positions never get logits."""
        self._reseed(flow, _HEAD)
        if self._router_loss:
            self._router_loss.counting = False  # layers run again from here on
        hidden = flow.inputs.pop(len(self._decoder.layers))
        flow.gradient = hidden.new_zeros(hidden.shape)
        for positions, targets in self._slices(flow):
            selected = hidden.flatten(0, 1)[positions].requires_grad_()
            flow.gradient.flatten(0, 1)[positions] = self._slice_loss(selected, targets, unit)

    @torch.no_grad()
    def loss_alone(self, flow: Flow, unit: Bound) -> None:
        hidden = flow.inputs.pop(len(self._decoder.layers)).flatten(0, 1)
        for positions, targets in self._slices(flow):
            self._score(self._decoder.logits(hidden[positions]), targets)
        del flow.arguments

    def backward_kept(self, flow: Flow, unit: Bound) -> None:
        outputs, leaves = flow.graphs.pop(unit.layer)
        flow.gradient = self._backward(outputs, flow.gradient, leaves, unit.add)

    def backward(self, flow: Flow, unit: Bound) -> None:
        self._reseed(flow, unit.layer)
        hidden = self._input(flow, unit.layer).detach().requires_grad_()
        del flow.inputs[unit.layer]
        template = self._decoder.templates[unit.layer]
        anchor = self._kernels.anchor(template, hidden, flow.arguments[unit.layer], flow.gradient)
        flow.gradient = self._backward([anchor, *self._routed(flow)], None, [hidden, *unit.parameters], unit.add)

    def embed_backward(self, flow: Flow, unit: Bound) -> None:
        self._reseed(flow, _EMBEDDING)
        hidden, _ = self._decoder.embed(flow.input_ids, **flow.packing)
        unit.add(torch.autograd.grad(hidden, unit.parameters, flow.gradient, allow_unused=True))
        del flow.gradient, flow.arguments

    def _slices(self, flow: Flow) -> Iterator[tuple[Tensor, Tensor]]:
        count = -(-len(flow.targets) // self._loss_slice)
        return zip(flow.positions.chunk(count), flow.targets.chunk(count), strict=True)

    def _slice_loss(self, hidden: Tensor, targets: Tensor, unit: Bound) -> Tensor:
        """Add to the loss and to the head's gradient, and return the gradient of `hidden`."""
        projection, leaves = self._decoder.projection, list[Tensor](unit.parameters)
        if projection is None:
            logits = self._decoder.logits(hidden)
            return self._backward([logits], self._score(logits, targets), [hidden, *leaves], unit.add)

        # The projection's output stands in for its weight, so that autograd leaves the weight's gradient to us.
        calls: list[tuple[Tensor, Tensor]] = []
        with projection.register_forward_hook(lambda _, inputs, output: calls.append((inputs[0].detach(), output))):
            logits = self._decoder.logits(hidden)
        place = next(place for place, leaf in enumerate(leaves) if leaf is projection.weight)
        [(normed, leaves[place])] = calls

        def add(gradients: Sequence[Any]) -> None:
            product = Product(gradients[place].flatten(0, -2).T, normed.flatten(0, -2))
            unit.add([*gradients[:place], product, *gradients[place + 1 :]])

        return self._backward([logits], self._score(logits, targets), [hidden, *leaves], add)

    def _score(self, logits: Tensor, targets: Tensor) -> Tensor:
        """Add to the loss, and return its gradient."""
        losses, gradient = self._kernels.cross_entropy(logits.detach(), targets.clone(), self._scale)
        self.loss_sum += losses.sum(dtype=torch.float64)
        return gradient

    def _input(self, flow: Flow, layer: int) -> Tensor:
        if layer not in flow.inputs:
            assert self._shelf is not None
            flow.inputs[layer] = self._shelf.take()
        return flow.inputs[layer]

    def _layer_outputs(self, flow: Flow, layer: int, hidden: Tensor) -> list[Tensor]:
        """The next hidden state, and then what the router loss reads."""
        self._reseed(flow, layer)
        output = self._kernels.output(self._decoder.templates[layer], hidden, flow.arguments[layer])
        return [output, *self._routed(flow)]

    def _routed(self, flow: Flow, span: slice = slice(None)) -> list[Tensor]:
        return self._router_loss.take(flow.real[span]) if self._router_loss else []

    def _pulls(self, routed: list[Tensor]) -> list[Tensor]:
        """The router loss's gradient at each of `routed`."""
        return [self._router_loss.gradient()] * len(routed) if self._router_loss else []

    def _reseed(self, flow: Flow, layer: int) -> None:
        reseed(flow.input_ids.device, *self._seed, flow.number, layer)

    def _backward(self, outputs: list[Tensor], gradient: Tensor | None, leaves: list[Tensor], add: Add) -> Tensor:
        """`leaves` are a unit's input, then its parameters. Add the parameters' gradients, and return the input's."""
        gradients: list[Any] = [gradient, *self._pulls(outputs[1:])]
        of_input, *of_parameters = torch.autograd.grad(outputs, leaves, gradients, allow_unused=True)
        add(of_parameters)
        return of_input
