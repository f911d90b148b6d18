"""The grouped products in Triton. The groups' sizes stay on the GPU, so the host never waits for them.

On Hopper, blocks move through the tensor memory accelerator (TMA). Other cards, and matrices whose rows are not
aligned for it, use plain loads and smaller tiles.
"""

from typing import Any, NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor
from triton.tools.ragged_tma import create_ragged_descriptor, load_ragged, store_ragged
from triton.tools.tensor_descriptor import TensorDescriptor


class Tiling(NamedTuple):
    """A program computes `height` x `width` results, and takes 128 bytes of the summed dimension at a time."""

    height: int
    width: int
    warps: int
    stages: int
    tma: bool


HOPPER = Tiling(128, 256, warps=8, stages=4, tma=True)  # 224 KiB of shared memory
PORTABLE = Tiling(128, 128, warps=4, stages=3, tma=False)  # within the 99 KiB of consumer cards

_DEPTH_BYTES = 128
_NEIGHBOURS = tl.constexpr(8)  # rows of tiles that run together, and so share their operands in the L2 cache


def choose_tiling(*matrices: Tensor) -> Tiling:
    """The last dimension of each matrix is contiguous."""
    is_aligned = all(m.numel() and m.data_ptr() % 16 == m.shape[-1] * m.element_size() % 16 == 0 for m in matrices)
    is_hopper = matrices[0].is_cuda and torch.cuda.get_device_capability(matrices[0].device)[0] == 9
    return HOPPER if is_aligned and is_hopper else PORTABLE


def multiply(
    rows: Tensor, weights: Tensor, ends: Tensor, out: Tensor, scales: tuple[Tensor, Tensor] | None = None
) -> None:
    """`rows` is (M, K), `weights` (groups, K, N) and `out` (M, N). `scales` are (M) and (groups, N), for fp8.

    All are contiguous, except that `weights` may be the transpose of a contiguous tensor.
    """
    groups, depth, width = weights.shape
    by_column = not weights.is_contiguous()
    stored = weights.mT if by_column else weights
    tiling, step = choose_tiling(rows, stored, out), _DEPTH_BYTES // rows.element_size()

    # A band is up to `tiling.height` rows of one group. The list holds their number, then each one's group, start, end.
    most_bands = len(rows) // tiling.height + groups
    bands = ends.new_empty(1 + 3 * most_bands)
    _list_bands[(groups,)](ends, bands, triton.next_power_of_2(groups), tiling.height)

    operands: tuple[Any, ...] = (rows, stored, out)
    programs = most_bands * triton.cdiv(width, tiling.width)
    if tiling.tma:
        operands = (
            TensorDescriptor.from_tensor(rows, [tiling.height, step]),
            TensorDescriptor.from_tensor(stored, [1, tiling.width, step] if by_column else [1, step, tiling.width]),
            create_ragged_descriptor(out, [tiling.height, tiling.width // 2]),
        )
        # Each program takes many tiles, and loads the next one while it stores the last.
        programs = torch.cuda.get_device_properties(rows.device).multi_processor_count
    sizes = (width, depth, by_column, tiling.height, tiling.width, step, tiling.tma)
    _multiply[(programs,)](
        *operands, bands, *(scales or (None, None)), *sizes, num_warps=tiling.warps, num_stages=tiling.stages
    )


def multiply_transposed(left: Tensor, right: Tensor, ends: Tensor, out: Tensor, adds: bool) -> None:
    """`left` is (M, P), `right` (M, Q) and `out` (groups, P, Q). All are contiguous."""
    groups, height, width = out.shape
    tiling, step = choose_tiling(left, right, out), _DEPTH_BYTES // left.element_size()
    largest_first = ends.diff(prepend=ends.new_zeros(1)).argsort(descending=True)  # so that none runs alone at the end
    operands: tuple[Any, ...] = (left, right, out)
    if tiling.tma:
        operands = (
            create_ragged_descriptor(left, [step, tiling.height]),
            create_ragged_descriptor(right, [step, tiling.width]),
            TensorDescriptor.from_tensor(out, [1, tiling.height, tiling.width]),
        )
    tiles = triton.cdiv(height, tiling.height) * triton.cdiv(width, tiling.width)
    sizes = (height, width, tiling.height, tiling.width, step, tiling.tma)
    _multiply_transposed[(tiles, groups)](
        *operands, ends, largest_first, *sizes, adds, num_warps=tiling.warps, num_stages=tiling.stages
    )


@triton.jit
def _list_bands(ends: tl.tensor, bands: tl.tensor, MOST_GROUPS: tl.constexpr, HEIGHT: tl.constexpr) -> None:
    group, every = tl.program_id(0), tl.arange(0, MOST_GROUPS)
    earlier = every < group
    sizes = tl.load(ends + every, earlier, 0) - tl.load(ends + every - 1, earlier & (every > 0), 0)
    first, start, end = tl.sum(tl.cdiv(sizes, HEIGHT)), tl.sum(sizes), tl.load(ends + group)
    count = tl.cdiv(end - start, HEIGHT)
    for offset in range(0, count, 128):
        i = offset + tl.arange(0, 128)
        entries = bands + 1 + 3 * (first + i)
        tl.store(entries, group, i < count)
        tl.store(entries + 1, start + i * HEIGHT, i < count)
        tl.store(entries + 2, end, i < count)
    if group == tl.num_programs(0) - 1:
        tl.store(bands, first + count)


@triton.jit
def _locate(tile: tl.tensor, bands: tl.tensor, count: tl.tensor, ACROSS: tl.constexpr) -> tuple[tl.tensor, ...]:
    """A tile's group, its first row, the end of its group's rows, and its place from the left."""
    first, within = tile // (_NEIGHBOURS * ACROSS) * _NEIGHBOURS, tile % (_NEIGHBOURS * ACROSS)
    together = tl.minimum(count - first, _NEIGHBOURS)
    entry = bands + 1 + 3 * (first + within % together)
    return tl.load(entry), tl.load(entry + 1), tl.load(entry + 2), within // together


@triton.jit
def _places(
    matrix: tl.tensor,
    row: tl.tensor,
    end: tl.tensor,
    column: tl.tensor,
    N: tl.constexpr,
    HEIGHT: tl.constexpr,
    WIDTH: tl.constexpr,
) -> tuple[tl.tensor, tl.tensor]:
    """The addresses of a block of a matrix with N columns, and which of them are inside it and above row `end`."""
    m, n = row + tl.arange(0, HEIGHT)[:, None], column + tl.arange(0, WIDTH)[None, :]
    return matrix + m.to(tl.int64) * N + n, (m < end) & (n < N)


@triton.jit
def _load(
    matrix: tl.tensor,
    row: tl.tensor,
    end: tl.tensor,
    column: tl.tensor,
    N: tl.constexpr,
    HEIGHT: tl.constexpr,
    WIDTH: tl.constexpr,
) -> tl.tensor:
    places, inside = _places(matrix, row, end, column, N, HEIGHT, WIDTH)
    return tl.load(places, inside, 0.0)


@triton.jit
def _multiply(
    rows: tl.tensor,
    weights: tl.tensor,
    out: tl.tensor,
    bands: tl.tensor,
    row_scales: tl.tensor,
    column_scales: tl.tensor,
    N: tl.constexpr,
    K: tl.constexpr,
    BY_COLUMN: tl.constexpr,
    HEIGHT: tl.constexpr,
    WIDTH: tl.constexpr,
    STEP: tl.constexpr,
    TMA: tl.constexpr,
) -> None:
    ACROSS: tl.constexpr = (N + WIDTH - 1) // WIDTH
    count = tl.load(bands)
    finished = tl.program_id(0) - tl.num_programs(0)
    for tile in tl.range(tl.program_id(0), count * ACROSS, tl.num_programs(0), flatten=TMA):
        group, start, end, across = _locate(tile, bands, count, ACROSS)
        total = tl.zeros((HEIGHT, WIDTH), tl.float32)
        for step in range((K + STEP - 1) // STEP):
            k, column = step * STEP, across * WIDTH
            if TMA:
                a = rows.load([start, k])  # rows of the next group may come along, but their results are not stored
                if BY_COLUMN:
                    b = weights.load([group, column, k]).reshape(WIDTH, STEP).T
                else:
                    b = weights.load([group, k, column]).reshape(STEP, WIDTH)
            else:
                a, own = _load(rows, start, end, k, K, HEIGHT, STEP), weights + group.to(tl.int64) * (K * N)
                if BY_COLUMN:
                    b = _load(own, column, N, k, K, WIDTH, STEP).T
                else:
                    b = _load(own, k, K, column, N, STEP, WIDTH)
            total = tl.dot(a, b, total)

        # With a counter of its own, storing this tile does not hold up the loads of the next.
        finished += tl.num_programs(0)
        group, start, end, across = _locate(finished, bands, count, ACROSS)
        if row_scales is not None:
            m, n = start + tl.arange(0, HEIGHT), across * WIDTH + tl.arange(0, WIDTH)
            total *= tl.load(row_scales + m, m < end, 0.0)[:, None]
            total *= tl.load(column_scales + group * N + n, n < N, 0.0)[None, :]
        if TMA:  # in halves, which leaves shared memory for a fourth stage
            low, high = total.to(out.dtype).reshape(HEIGHT, 2, WIDTH // 2).permute(0, 2, 1).split()
            store_ragged(out, start, end - start, [0, across * WIDTH], low)
            store_ragged(out, start, end - start, [0, across * WIDTH + WIDTH // 2], high)
        else:
            places, inside = _places(out, start, end, across * WIDTH, N, HEIGHT, WIDTH)
            tl.store(places, total, inside)


@triton.jit
def _multiply_transposed(
    left: tl.tensor,
    right: tl.tensor,
    out: tl.tensor,
    ends: tl.tensor,
    order: tl.tensor,
    P: tl.constexpr,
    Q: tl.constexpr,
    HEIGHT: tl.constexpr,
    WIDTH: tl.constexpr,
    STEP: tl.constexpr,
    TMA: tl.constexpr,
    ADDS: tl.constexpr,
) -> None:
    DOWN: tl.constexpr = (P + HEIGHT - 1) // HEIGHT
    ACROSS: tl.constexpr = (Q + WIDTH - 1) // WIDTH
    tile, group = tl.program_id(0), tl.load(order + tl.program_id(1)).to(tl.int32)
    start, end = tl.load(ends + group - 1, group > 0, 0), tl.load(ends + group)
    down, across = tl.swizzle2d(tile // ACROSS, tile % ACROSS, DOWN, ACROSS, 2 * _NEIGHBOURS)
    p, q = down * HEIGHT, across * WIDTH
    total = tl.zeros((HEIGHT, WIDTH), tl.float32)
    for row in range(start, end, STEP):
        if TMA:
            a = load_ragged(left, start, end - start, [row - start, p])
            b = load_ragged(right, start, end - start, [row - start, q])
            total = tl.dot(a.T, b, total)
        else:
            # Before Hopper, a block that is transposed after its load is not loaded ahead of time.
            m, k = p + tl.arange(0, HEIGHT)[:, None], row + tl.arange(0, STEP)[None, :]
            a = tl.load(left + k.to(tl.int64) * P + m, (m < P) & (k < end), 0.0)
            total = tl.dot(a, _load(right, row, end, q, Q, STEP, WIDTH), total)

    # Each element gets one addition, so its result does not vary. An atomic one need not wait for the old value.
    if TMA:
        block = total.to(out.dtype).reshape(1, HEIGHT, WIDTH)
        if ADDS:
            out.atomic_add([group, p, q], block)
        else:
            out.store([group, p, q], block)
    else:
        places, inside = _places(out + group.to(tl.int64) * (P * Q), p, P, q, Q, HEIGHT, WIDTH)
        if ADDS:
            tl.atomic_add(places, total, inside, sem="relaxed")
        else:
            tl.store(places, total, inside)
