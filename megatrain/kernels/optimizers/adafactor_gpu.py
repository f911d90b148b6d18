"""Adafactor's three passes over a tensor, in Triton.

Each tile leaves its own sums for PyTorch to join, since atomic additions would make the bits vary from run to run.
"""

from typing import Any

import torch
import triton
import triton.language as tl
from torch import Tensor

from megatrain.kernels.optimizers.adafactor_blocks import LEAST_VARIANCE, Passes
from megatrain.kernels.optimizers.gpu_parts import load_weight, mixed, signed, store_weight, weight_arrays

# One warp goes down a tile, a band of rows at a time, so no sum passes through shared memory.
_TILE = tl.constexpr(128)  # a tile has this many rows and this many columns
_BAND = tl.constexpr(4)
_FLOOR = tl.constexpr(LEAST_VARIANCE**2)


class FusedPasses(Passes):
    def square_sums(self) -> tuple[Tensor, Tensor, Tensor]:
        (count, down, across), (_, height, width) = self._tiles, self.shape
        rows, columns = self._empty(count, across, height), self._empty(count, down, width)
        weights = self._empty(*self._tiles)
        self._launch(_square_sums, rows, columns, weights)
        return rows.sum(dim=1)[..., None], columns.sum(dim=1, keepdim=True), weights.sum(dtype=torch.float64)

    def direction_square_sum(self, shares: Tensor, columns: Tensor) -> Tensor:
        sums = self._empty(*self._tiles)
        self._launch(_direction_square_sums, shares, columns, sums)
        return sums.sum(dtype=torch.float64)

    def descend(self, shares: Tensor, columns: Tensor, rate: Tensor) -> None:
        step = self.step
        self._launch(_descend, shares, columns, rate, 1.0 - step.lr * step.weight_decay, signed(step.noise_seed))

    @property
    def _tiles(self) -> tuple[int, int, int]:
        count, height, width = self.shape
        return count, -(-height // _TILE.value), -(-width // _TILE.value)

    def _empty(self, *shape: int) -> Tensor:
        return torch.empty(shape, dtype=torch.float32, device=self.state.weights.device)

    def _launch(self, kernel: Any, *arguments: Tensor | float) -> None:
        """One compiled kernel reads either type of gradient, because two might add in different orders."""
        state, (count, down, across) = self.state, self._tiles
        gradient = (state.gradient.view(torch.int16), state.gradient.element_size(), float(self.step.gradient_scale))
        kernel[(count * down * across,)](
            *weight_arrays(state),
            *gradient,
            self.start,
            *self.shape[1:],
            *arguments,
            ROUNDED=state.layout.stochastic_rounding,
            num_warps=1,
        )


@triton.jit
def _square_sums(
    weights: tl.tensor,
    remainders: tl.tensor,
    gradients: tl.tensor,
    gradient_bytes: tl.tensor,
    gradient_scale: tl.tensor,
    start: tl.tensor,
    height: tl.tensor,
    width: tl.tensor,
    row_sums: tl.tensor,
    column_sums: tl.tensor,
    weight_sums: tl.tensor,
    ROUNDED: tl.constexpr,
) -> None:
    matrix, top, bottom, column = _tile(height, width)
    tile, across = tl.program_id(0).to(tl.int64), tl.cdiv(width, _TILE)
    by_column, of_weights = tl.zeros((_TILE,), tl.float32), tl.zeros((_TILE,), tl.float32)
    for first in range(top, bottom, _BAND):
        row, i, inside = _band(start, height, width, matrix, first, column)
        weight = tl.where(inside, load_weight(weights, remainders, i, inside, ROUNDED), 0.0)
        gradient = _gradient(weights, gradients, gradient_bytes, i, inside) * gradient_scale
        squares = gradient * gradient
        tl.store(row_sums + (matrix * across + tile % across) * height + row, tl.sum(squares, axis=1), row < height)
        by_column += tl.sum(squares, axis=0)
        of_weights += tl.sum(weight * weight, axis=0)
    tl.store(column_sums + tile // across * width + column, by_column, column < width)
    tl.store(weight_sums + tile, tl.sum(of_weights))


@triton.jit
def _direction_square_sums(
    weights: tl.tensor,
    remainders: tl.tensor,
    gradients: tl.tensor,
    gradient_bytes: tl.tensor,
    gradient_scale: tl.tensor,
    start: tl.tensor,
    height: tl.tensor,
    width: tl.tensor,
    shares: tl.tensor,
    columns: tl.tensor,
    sums: tl.tensor,
    ROUNDED: tl.constexpr,
) -> None:
    matrix, top, bottom, column = _tile(height, width)
    by_column = tl.zeros((_TILE,), tl.float32)
    for first in range(top, bottom, _BAND):
        row, i, inside = _band(start, height, width, matrix, first, column)
        gradient = _gradient(weights, gradients, gradient_bytes, i, inside) * gradient_scale
        direction = gradient * _inverse_root(shares, columns, matrix, row, column, height, width)
        by_column += tl.sum(direction * direction, axis=0)
    tl.store(sums + tl.program_id(0), tl.sum(by_column))


@triton.jit(do_not_specialize=["seed"])
def _descend(
    weights: tl.tensor,
    remainders: tl.tensor,
    gradients: tl.tensor,
    gradient_bytes: tl.tensor,
    gradient_scale: tl.tensor,
    start: tl.tensor,
    height: tl.tensor,
    width: tl.tensor,
    shares: tl.tensor,
    columns: tl.tensor,
    rate: tl.tensor,
    shrink: tl.tensor,
    seed: tl.tensor,
    ROUNDED: tl.constexpr,
) -> None:
    matrix, top, bottom, column = _tile(height, width)
    for first in range(top, bottom, _BAND):
        row, i, inside = _band(start, height, width, matrix, first, column)
        weight = load_weight(weights, remainders, i, inside, ROUNDED)
        gradient = _gradient(weights, gradients, gradient_bytes, i, inside) * gradient_scale
        direction = gradient * _inverse_root(shares, columns, matrix, row, column, height, width)
        weight = weight * shrink - direction * tl.load(rate)
        store_weight(weights, remainders, i, inside, weight, mixed(i + seed), ROUNDED)


@triton.jit
def _tile(height: tl.tensor, width: tl.tensor) -> tl.tuple:
    """This program's matrix, where its rows start and end, and its columns."""
    tile, down, across = tl.program_id(0), tl.cdiv(height, _TILE), tl.cdiv(width, _TILE)
    top, column = tile // across % down * _TILE, tile % across * _TILE + tl.arange(0, _TILE)
    # With four columns for each thread, whatever their type, no value has to move between threads.
    return (tile // across // down).to(tl.int64), top, tl.minimum(top + _TILE, height), tl.max_contiguous(column, 4)


@triton.jit
def _band(
    start: tl.tensor, height: tl.tensor, width: tl.tensor, matrix: tl.tensor, first: tl.tensor, column: tl.tensor
) -> tl.tuple:
    """Its rows, its indices in the unit, and a mask of those inside the tensor."""
    row = first + tl.arange(0, _BAND)
    places = start + (matrix * height + row[:, None]) * width + column[None, :]
    return row, places, (row[:, None] < height) & (column[None, :] < width)


@triton.jit
def _gradient(
    weights: tl.tensor, gradients: tl.tensor, gradient_bytes: tl.tensor, i: tl.tensor, inside: tl.tensor
) -> tl.tensor:
    if gradient_bytes == 2:
        bits = tl.load(gradients + i, inside, 0).to(tl.int32) << 16
    else:
        bits = tl.load(gradients.to(tl.pointer_type(tl.int32)) + i, inside, 0)
        if weights.dtype.element_ty == tl.int16:  # to the nearest bf16, and ties to even
            bits = (bits + 0x7FFF + (bits >> 16 & 1)) >> 16 << 16
    return bits.to(tl.float32, bitcast=True)


@triton.jit
def _inverse_root(
    shares: tl.tensor,
    columns: tl.tensor,
    matrix: tl.tensor,
    row: tl.tensor,
    column: tl.tensor,
    height: tl.tensor,
    width: tl.tensor,
) -> tl.tensor:
    share = tl.load(shares + matrix * height + row, row < height, 0.0)
    variance = tl.load(columns + matrix * width + column, column < width, 0.0)
    return tl.rsqrt(tl.maximum(share[:, None] * variance[None, :], _FLOOR))
