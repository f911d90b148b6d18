"""The kernels around a grouped product, whose time is that of reading and writing memory. Tensors are contiguous."""

import torch
import triton
import triton.language as tl
from torch import Tensor

from megatrain.kernels import plain

_LARGEST, _LEAST_SCALE = tl.constexpr(plain.LARGEST_FP8), tl.constexpr(plain.LEAST_SCALE)


def sum_groups(rows: Tensor, ends: Tensor) -> Tensor:
    sums = rows.new_empty((len(ends), rows.shape[1]))
    _sum_groups[(triton.cdiv(rows.shape[1], 64), len(ends))](rows, ends, sums, rows.shape[1], 128, 64, num_warps=8)
    return sums


@triton.jit
def _sum_groups(
    rows: tl.tensor, ends: tl.tensor, sums: tl.tensor, N: tl.constexpr, HEIGHT: tl.constexpr, WIDTH: tl.constexpr
) -> None:
    group, n = tl.program_id(1), tl.program_id(0) * WIDTH + tl.arange(0, WIDTH)
    start, end = tl.load(ends + group - 1, group > 0, 0), tl.load(ends + group)
    total = tl.zeros((HEIGHT, WIDTH), tl.float32)
    for row in range(start, end, HEIGHT):
        m = row + tl.arange(0, HEIGHT)[:, None]
        total += tl.load(rows + m.to(tl.int64) * N + n[None, :], (m < end) & (n[None, :] < N), 0.0)
    tl.store(sums + group * N + n, tl.sum(total, 0), n < N)


def spread(rows: Tensor, places: Tensor | None, copies: Tensor, scales: Tensor | None = None) -> None:
    """Reads each row once, where a gather would read it for each copy. With `scales`, the copies are in fp8."""
    width = triton.next_power_of_2(rows.shape[1])
    height, warps = max(1, 4096 // width), min(16, max(4, width // 1024))
    count = 1 if places is None else places.shape[1]
    grid = (triton.cdiv(len(rows), height),)
    _spread[grid](rows, places, copies, scales, len(rows), rows.shape[1], count, height, width, num_warps=warps)


@triton.jit(do_not_specialize=["M"])
def _spread(
    rows: tl.tensor,
    places: tl.tensor,
    copies: tl.tensor,
    scales: tl.tensor,
    M: tl.tensor,
    N: tl.constexpr,
    COPIES: tl.constexpr,
    HEIGHT: tl.constexpr,
    WIDTH: tl.constexpr,
) -> None:
    m, n = tl.program_id(0).to(tl.int64) * HEIGHT + tl.arange(0, HEIGHT)[:, None], tl.arange(0, WIDTH)[None, :]
    inside = (m < M) & (n < N)
    values = tl.load(rows + m * N + n, inside, 0.0)
    if scales is not None:
        scale = _scale(tl.abs(values.to(tl.float32)))
        values = (values.to(tl.float32) * (1 / scale)).to(copies.dtype.element_ty)
    for copy in tl.static_range(COPIES):
        place = m if places is None else tl.load(places + m * COPIES + copy, m < M, 0).to(tl.int64)
        tl.store(copies + place * N + n, values, inside)
        if scales is not None:
            tl.store(scales + place, scale, m < M)


@triton.jit
def _scale(magnitudes: tl.tensor) -> tl.tensor:
    return tl.maximum(tl.max(magnitudes, 1, keep_dims=True) / _LARGEST, _LEAST_SCALE)


def collect(copies: Tensor, places: Tensor) -> Tensor:
    rows = copies.new_empty((len(places), copies.shape[1]))
    _collect[(len(rows), triton.cdiv(rows.shape[1], 1024))](copies, places, rows, rows.shape[1], places.shape[1], 1024)
    return rows


@triton.jit
def _collect(
    copies: tl.tensor, places: tl.tensor, rows: tl.tensor, N: tl.constexpr, COPIES: tl.constexpr, WIDTH: tl.constexpr
) -> None:
    m, n = tl.program_id(0).to(tl.int64), tl.program_id(1) * WIDTH + tl.arange(0, WIDTH)
    total = tl.zeros((WIDTH,), tl.float32)
    for copy in tl.static_range(COPIES):
        total += tl.load(copies + tl.load(places + m * COPIES + copy).to(tl.int64) * N + n, n < N, 0.0)
    tl.store(rows + m * N + n, total, n < N)


def cast_columns(weights: Tensor) -> tuple[Tensor, Tensor]:
    """The values of a column lie side by side in the result, as the fp8 instructions need them."""
    groups, depth, width = weights.shape
    values = weights.new_empty((groups, width, depth), dtype=plain.FP8)
    scales = weights.new_empty((groups, width), dtype=torch.float32)
    block = (512, 8) if weights.stride(1) == 1 else (128, 64)
    grid = (triton.cdiv(width, block[1]), groups)
    _cast_columns[grid](weights, values, scales, *weights.stride(), depth, width, *block)
    return values.mT, scales


@triton.jit
def _cast_columns(
    weights: tl.tensor,
    values: tl.tensor,
    scales: tl.tensor,
    group_stride: tl.tensor,
    depth_stride: tl.tensor,
    width_stride: tl.tensor,
    K: tl.constexpr,
    N: tl.constexpr,
    DEPTH: tl.constexpr,
    WIDTH: tl.constexpr,
) -> None:
    group, n = tl.program_id(1).to(tl.int64), tl.program_id(0) * WIDTH + tl.arange(0, WIDTH)[:, None]
    columns = weights + group * group_stride + n * width_stride
    peaks = tl.zeros((WIDTH, DEPTH), tl.float32)
    for first in range(0, K, DEPTH):
        k = first + tl.arange(0, DEPTH)[None, :]
        block = tl.load(columns + k * depth_stride, (n < N) & (k < K), 0.0)
        peaks = tl.maximum(peaks, tl.abs(block.to(tl.float32)))
    scale = _scale(peaks)
    tl.store(scales + group * N + n, scale, n < N)
    for first in range(0, K, DEPTH):
        k = first + tl.arange(0, DEPTH)[None, :]
        inside = (n < N) & (k < K)
        block = tl.load(columns + k * depth_stride, inside).to(tl.float32)
        tl.store(values + (group * N + n) * K + k, block * (1 / scale), inside)
