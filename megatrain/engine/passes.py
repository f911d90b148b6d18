"""What happens to one micro-batch while one unit is on the compute device."""

from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor, nn

from megatrain.batch import IGNORED, MicroBatch
from megatrain.engine.decoder import Decoder
from megatrain.engine.gradients import Add
from megatrain.engine.kernels import Kernels
from megatrain.engine.seeds import reseed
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
    graphs: dict[int, tuple[Tensor, list[Tensor]]] = field(default_factory=dict)  # of kept layers: output and leaves
    gradient: Tensor = field(init=False)  # of the loss, at the output of the next layer to go backward

    @classmethod
    def start(cls, number: int, micro_batch: MicroBatch, device: torch.device) -> "Flow":
        following = np.roll(micro_batch.labels, -1, axis=1)
        following[:, -1] = IGNORED
        positions = np.flatnonzero(following != IGNORED)
        arrays = (micro_batch.input_ids, positions, following.ravel()[positions])
        input_ids, on_device, targets = (torch.from_numpy(array).to(device) for array in arrays)
        return cls(number, input_ids, on_device, targets)


class Passes:
    """The passes of one step. No autograd graph reaches past a single unit."""

    def __init__(
        self, decoder: Decoder, kernels: Kernels, loss_slice: int, seed: tuple[int, int], scale: Tensor
    ) -> None:
        self._decoder = decoder
        self._kernels = kernels
        self._loss_slice = loss_slice
        self._seed = seed
        self._scale = scale  # one over the step's targets, so every target weighs the same however the step is split
        self.loss_sum = torch.zeros_like(scale, dtype=torch.float64)

    @torch.no_grad()
    def embed(self, flow: Flow, unit: Bound) -> None:
        self._reseed(flow, _EMBEDDING)
        flow.inputs[0], flow.arguments = self._decoder.embed(flow.input_ids)

    @torch.no_grad()
    def forward(self, flow: Flow, unit: Bound) -> None:
        flow.inputs[unit.layer + 1] = self._layer_output(flow, unit.layer, flow.inputs[unit.layer])

    def forward_dropping_input(self, flow: Flow, unit: Bound) -> None:
        self.forward(flow, unit)
        del flow.inputs[unit.layer]

    def forward_kept(self, flow: Flow, unit: Bound) -> None:
        hidden = flow.inputs.pop(unit.layer).detach().requires_grad_()
        output = self._layer_output(flow, unit.layer, hidden)
        flow.graphs[unit.layer] = (output, [hidden, *unit.parameters])
        flow.inputs[unit.layer + 1] = output.detach()

    def loss(self, flow: Flow, unit: Bound) -> None:
        """The loss and its gradient, for a slice of the targets at a time. Other positions never get logits."""
        self._reseed(flow, _HEAD)
        hidden = flow.inputs.pop(len(self._decoder.layers))
        flow.gradient = hidden.new_zeros(hidden.shape)
        for positions, targets in self._slices(flow):
            selected = hidden.flatten(0, 1)[positions].requires_grad_()
            logits = self._decoder.logits(selected)
            gradient = self._score(logits, targets)
            flow.gradient.flatten(0, 1)[positions] = _backward(logits, gradient, [selected, *unit.parameters], unit.add)
            del logits, gradient  # before the next slice makes its own

    @torch.no_grad()
    def loss_alone(self, flow: Flow, unit: Bound) -> None:
        hidden = flow.inputs.pop(len(self._decoder.layers)).flatten(0, 1)
        for positions, targets in self._slices(flow):
            self._score(self._decoder.logits(hidden[positions]), targets)
        del flow.arguments

    def backward_kept(self, flow: Flow, unit: Bound) -> None:
        output, leaves = flow.graphs.pop(unit.layer)
        flow.gradient = _backward(output, flow.gradient, leaves, unit.add)

    def backward(self, flow: Flow, unit: Bound) -> None:
        self._reseed(flow, unit.layer)
        hidden = flow.inputs.pop(unit.layer).detach().requires_grad_()
        template = self._decoder.templates[unit.layer]
        anchor = self._kernels.anchor(template, hidden, flow.arguments[unit.layer], flow.gradient)
        flow.gradient = _backward(anchor, None, [hidden, *unit.parameters], unit.add)

    def embed_backward(self, flow: Flow, unit: Bound) -> None:
        self._reseed(flow, _EMBEDDING)
        hidden, _ = self._decoder.embed(flow.input_ids)
        unit.add(torch.autograd.grad(hidden, unit.parameters, flow.gradient, allow_unused=True))
        del flow.gradient, flow.arguments

    def _slices(self, flow: Flow) -> Iterator[tuple[Tensor, Tensor]]:
        count = -(-len(flow.targets) // self._loss_slice)
        return zip(flow.positions.chunk(count), flow.targets.chunk(count), strict=True)

    def _score(self, logits: Tensor, targets: Tensor) -> Tensor:
        """Add to the loss, and return its gradient."""
        losses, gradient = self._kernels.cross_entropy(logits.detach(), targets.clone(), self._scale)
        self.loss_sum += losses.sum(dtype=torch.float64)
        return gradient

    def _layer_output(self, flow: Flow, layer: int, hidden: Tensor) -> Tensor:
        self._reseed(flow, layer)
        return self._kernels.output(self._decoder.templates[layer], hidden, flow.arguments[layer])

    def _reseed(self, flow: Flow, layer: int) -> None:
        reseed(flow.input_ids.device, *self._seed, flow.number, layer)


def _backward(output: Tensor, gradient: Tensor | None, leaves: list[Tensor], add: Add) -> Tensor:
    """`leaves` are a unit's input, then its parameters. Add the parameters' gradients, and return the input's."""
    of_input, *of_parameters = torch.autograd.grad(output, leaves, gradient, allow_unused=True)
    add(of_parameters)
    return of_input
