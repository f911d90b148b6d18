"""What happens at the head. Logits exist only for targets, and only for a slice of those at a time."""

from collections.abc import Callable, Iterator, Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from megatrain.batch import Batch, count_targets
from megatrain.errors import InputError
from megatrain.model.decoder import Decoder
from megatrain.model.seeds import reseed
from megatrain.programs.micro_batches import InFlight
from megatrain.programs.passes import differentiate
from megatrain.runtime.compiling import Kernels
from megatrain.runtime.gradients import Product
from megatrain.runtime.routes import Bound, Group

# Takes the numbers of some rows and each one's log-probabilities, (targets,), and returns their part of the loss.
Loss = Callable[[list[int], list[Tensor]], Tensor]

_HEAD = -2  # its place among the layer numbers, for seeding


class _Targets(NamedTuple):
    """Those whose logits exist at once. Each field is (targets,)."""

    positions: Tensor
    labels: Tensor
    weights: Tensor | None  # in the loss's sum
    scales: Tensor | None  # in its gradient


class Head:
    """For one batch. `loss_sum` gathers the targets' losses, each times its weight if it has one."""

    def __init__(
        self,
        decoder: Decoder,
        kernels: Kernels,
        batch: Batch,
        loss_slice: int,
        seed: tuple[int, int],
        device: torch.device,
    ) -> None:
        self._decoder, self._kernels, self._batch, self._loss_slice, self._seed = (
            decoder,
            kernels,
            batch,
            loss_slice,
            seed,
        )
        # Every target weighs the same, however the step is divided.
        self._scale = torch.tensor(1 / batch.targets, dtype=torch.float32, device=device)
        self._temperature = None if batch.temperature == 1 else self._scale.new_tensor(batch.temperature)
        self.loss_sum = torch.zeros((), dtype=torch.float64, device=device)
        self._losses: list[tuple[Sequence[int], Tensor]] = []  # of the scored micro-batches, each with its rows

    def loss(self, micro: InFlight, unit: Bound) -> None:
        """Add to the loss and to the head's gradient, and leave the gradient of the last layer's output."""
        hidden = self._start(micro)
        del micro.inputs[len(self._decoder.layers)]
        # A token that rows share may predict several targets, whose gradients are then summed in fp32.
        gradient = hidden.new_zeros(hidden.shape, dtype=torch.float32 if micro.line else hidden.dtype)
        for targets in self._slices(micro):
            selected = hidden.flatten(0, 1)[targets.positions].requires_grad_()
            part = self._slice_loss(selected, targets, unit)
            gradient.flatten(0, 1).index_add_(0, targets.positions, part.to(gradient.dtype))
        micro.gradient = gradient.to(hidden.dtype)

    @torch.no_grad()
    def score(self, micro: InFlight, unit: Bound) -> None:
        """Add to the loss, and keep each target's for `log_probabilities`."""
        hidden = self._start(micro).flatten(0, 1)
        losses = [self._score(self._decoder.logits(hidden[each.positions]), each)[0] for each in self._slices(micro)]
        self._losses.append((micro.rows, torch.cat(losses)[slice(None) if micro.merged is None else micro.merged]))

    def log_probabilities(self) -> dict[int, Tensor]:
        """By row and on the host, for the micro-batches that were scored since the last call."""
        by_row: dict[int, Tensor] = {}
        for rows, losses in self._losses:
            counts = [count_targets(self._batch.labels[row]) for row in rows]
            by_row |= zip(rows, map(torch.neg, losses.cpu().split(counts)), strict=True)
        self._losses.clear()
        return by_row

    def _start(self, micro: InFlight) -> Tensor:
        reseed(micro.input_ids.device, *self._seed, micro.number, _HEAD)
        return micro.inputs[len(self._decoder.layers)]

    def _slices(self, micro: InFlight) -> Iterator[_Targets]:
        count = -(-len(micro.targets) // self._loss_slice)
        weights = scales = micro.weights
        if micro.merged is not None:
            each = torch.ones_like(micro.merged, dtype=torch.float32) if weights is None else weights
            weights = each.new_zeros(len(micro.targets)).index_add_(0, micro.merged, each)
            scales = weights * self._scale if micro.weights is None else weights
        fields = (micro.positions, self._labels(micro), weights, scales)
        return map(_Targets, *([None] * count if field is None else field.chunk(count) for field in fields))

    def _slice_loss(self, hidden: Tensor, targets: _Targets, unit: Bound) -> Tensor:
        """Add to the loss and to the head's gradient, and return the gradient of `hidden`."""
        projection, leaves = self._decoder.projection, list[Tensor](unit.parameters)
        if projection is None or not projection.weight.requires_grad:
            logits = self._decoder.logits(hidden)
            of_hidden, *gradients = differentiate([(logits, self._score(logits, targets)[1])], [hidden, *leaves])
            unit.add(gradients)
            return of_hidden

        # The projection's output stands in for its weight, so that autograd leaves the weight's gradient to us.
        calls: list[tuple[Tensor, Tensor]] = []
        with projection.register_forward_hook(lambda _, inputs, output: calls.append((inputs[0].detach(), output))):
            logits = self._decoder.logits(hidden)
        place = next(place for place, leaf in enumerate(leaves) if leaf is projection.weight)
        [(normed, leaves[place])] = calls
        of_hidden, *gradients = differentiate([(logits, self._score(logits, targets)[1])], [hidden, *leaves])
        gradients[place] = Product(gradients[place].flatten(0, -2).T, normed.flatten(0, -2))
        unit.add(gradients)
        return of_hidden

    def _score(self, logits: Tensor, targets: _Targets) -> tuple[Tensor, Tensor]:
        """Add to the loss. Returns each target's loss, and the gradient of the logits."""
        weights = targets.weights
        scale = self._scale if targets.scales is None else targets.scales[:, None].clone()
        losses, gradient = self._criterion(logits.detach(), targets.labels, scale)
        self.loss_sum += (losses if weights is None else losses.double() * weights).sum(dtype=torch.float64)
        return losses, gradient

    def _labels(self, micro: InFlight) -> Tensor:
        """What `_criterion` compares each target's logits with."""
        return micro.targets

    def _criterion(self, logits: Tensor, labels: Tensor, scale: Tensor) -> tuple[Tensor, Tensor]:
        return self._kernels.cross_entropy(logits, labels.clone(), scale, self._temperature)


class OwnLoss:
    """Turns a caller's loss into a weight for each target: by the chain rule, its negated slope at that target.

    The head alone runs twice for that, once for the log-probabilities and once for the gradient.
    """

    def __init__(self, loss: Loss, head: Head) -> None:
        self._loss, self._head = loss, head
        self.value = 0.0
        self.log_probabilities: dict[int, Tensor] = {}  # by row

    def weigh(self, group: Group, unit: Bound) -> None:
        if not group.rows:
            return
        for micro in group.micro_batches:
            self._head.score(micro, unit)
        scored = self._head.log_probabilities()
        self.log_probabilities |= scored
        leaves = [scored.get(row, torch.zeros(0)).clone().requires_grad_() for row in group.rows]
        part = self._loss(list(group.rows), list(leaves))
        if not isinstance(part, Tensor | int | float) or (part := torch.as_tensor(part)).numel() != 1:
            raise InputError("loss must return one number: the part of the loss that comes from the rows it was given.")
        self.value += part.item()
        slopes = dict(zip(group.rows, differentiate([(part, torch.ones_like(part))], leaves), strict=True))
        for micro in group.micro_batches:
            weights = [torch.zeros_like(scored[row]) if slopes[row] is None else -slopes[row] for row in micro.rows]
            micro.weights = torch.cat(weights).to(micro.targets.device)
