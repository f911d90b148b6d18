"""Adafactor's three passes over a tensor, in PyTorch. They go in blocks, which keeps the temporaries small."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import NamedTuple

import torch
from torch import Tensor

from megatrain.kernels.norms import square_sum
from megatrain.kernels.optimizers.arguments import FlatState, Step

LEAST_VARIANCE = torch.finfo(torch.float32).eps


@dataclass
class Passes(ABC):
    """The direction is the gradient divided by the square root of its variance, which is `shares * columns`.

    `shares` is (matrices, rows, 1), and holds each row's variance relative to the mean over rows. `columns` is
    (matrices, 1, columns), and holds each column's variance.

    A gradient is rounded as a stored one is, so that the result is the same whether or not it was stored.
    """

    state: FlatState
    start: int
    shape: tuple[int, int, int]  # matrices, rows and columns
    step: Step

    @abstractmethod
    def square_sums(self) -> tuple[Tensor, Tensor, Tensor]:
        """Three sums of squares: the gradient's by row, the gradient's by column, and all the weights' in fp64."""

    @abstractmethod
    def direction_square_sum(self, shares: Tensor, columns: Tensor) -> Tensor:
        """The sum of the direction's squares, in fp64."""

    @abstractmethod
    def descend(self, shares: Tensor, columns: Tensor, rate: Tensor) -> None:
        """Decay the weights, and move them against the direction."""


class _Block(NamedTuple):
    """Some rows of one matrix, or several whole matrices."""

    matrices: slice
    rows: slice
    stretch: slice  # the same elements, in the unit's flat arrays


@dataclass
class BlockPasses(Passes):
    block_size: int  # in elements
    seed_at: Callable[[int], int]  # from a block's first index, the seed of its stochastic rounding

    def square_sums(self) -> tuple[Tensor, Tensor, Tensor]:
        count, height, width = self.shape
        rows = torch.empty(count, height, 1, device=self.state.weights.device)
        columns = rows.new_zeros(count, 1, width)
        for block in self._blocks():
            squares = self._gradient(block).float().square()
            rows[block.matrices, block.rows] = squares.sum(dim=2, keepdim=True)
            columns[block.matrices] += squares.sum(dim=1, keepdim=True)
        return rows, columns, _square_sum(self.state.exact_weights(block.stretch) for block in self._blocks())

    def direction_square_sum(self, shares: Tensor, columns: Tensor) -> Tensor:
        return _square_sum(self._direction(block, shares, columns) for block in self._blocks())

    def descend(self, shares: Tensor, columns: Tensor, rate: Tensor) -> None:
        state, step = self.state, self.step
        for block in self._blocks():
            weights = self._direction(block, shares, columns).mul_(-rate)
            weights.add_(state.exact_weights(block.stretch), alpha=1 - step.lr * step.weight_decay)
            if state.layout.stochastic_rounding:
                _round_stochastically(weights, self.seed_at(block.stretch.start))
            state.set_master(weights, block.stretch.start)

    def _blocks(self) -> Iterator[_Block]:
        (count, height, width), start = self.shape, self.start
        matrices, rows = max(1, self.block_size // (height * width)), min(height, max(1, self.block_size // width))
        for matrix in range(0, count, matrices):
            for row in range(0, height, rows):
                last_matrix, last_row = min(matrix + matrices, count), min(row + rows, height)
                first, last = (matrix * height + row) * width, ((last_matrix - 1) * height + last_row) * width
                yield _Block(slice(matrix, last_matrix), slice(row, last_row), slice(start + first, start + last))

    def _gradient(self, block: _Block) -> Tensor:
        gradient, scale = self.state.gradient[block.stretch].to(self.state.weights.dtype), self.step.gradient_scale
        gradient = gradient.view(-1, block.rows.stop - block.rows.start, self.shape[2])
        return gradient if scale == 1 else gradient.float() * scale

    def _direction(self, block: _Block, shares: Tensor, columns: Tensor) -> Tensor:
        variance = shares[block.matrices, block.rows] * columns[block.matrices]
        return variance.clamp_(min=LEAST_VARIANCE**2).rsqrt_().mul_(self._gradient(block)).view(-1)


def _square_sum(blocks: Iterator[Tensor]) -> Tensor:
    squares = [square_sum(block) for block in blocks]
    return torch.stack(squares).sum()


def _round_stochastically(weights: Tensor, seed: int) -> None:
    """Round fp32 weights to bf16 values in place, by adding 16 random bits and then cutting off the low half."""
    generator = torch.Generator(weights.device).manual_seed(seed)
    noise = torch.randint(2**16, weights.shape, generator=generator, dtype=torch.int32, device=weights.device)
    weights.view(torch.int32).add_(noise).bitwise_and_(-(2**16))
