"""The Triton kernels of a linear module in fp8: a cast that can transpose, and a product that adds to an fp32 sum."""

import torch
import triton
import triton.language as tl
from torch import Tensor
from triton.tools.tensor_descriptor import TensorDescriptor

_CAST_TILES = {False: (32, 256, 4), True: (128, 128, 8)}  # height, width and warps; the key says whether it transposes
_HEIGHT, _WIDTH, _STEP = 128, 256, 128

# Hopper's fp8 instructions keep about 14 bits of a running sum, which is too few for a longer one. With more tokens,
# adding the product in a second kernel also costs little.
_MOST_TOKENS = 16384


def cast(matrix: Tensor, divisors: Tensor, out: Tensor, transposed: bool) -> None:
    height, width, warps = _CAST_TILES[transposed]
    grid = (triton.cdiv(matrix.shape[0], height) * triton.cdiv(matrix.shape[1], width),)
    sizes = (divisors.stride(0), *matrix.shape, out.shape[1], transposed, height, width)
    _cast[grid](matrix, divisors, out, *sizes, num_warps=warps)


@triton.jit(do_not_specialize=["M"])
def _cast(
    matrix: tl.tensor,
    divisors: tl.tensor,
    out: tl.tensor,
    divisors_stride: tl.tensor,
    M: tl.tensor,
    N: tl.tensor,
    out_width: tl.tensor,
    TRANSPOSED: tl.constexpr,
    HEIGHT: tl.constexpr,
    WIDTH: tl.constexpr,
) -> None:
    across = tl.cdiv(N, WIDTH)
    rows = tl.program_id(0) // across * HEIGHT + tl.arange(0, HEIGHT)
    factors = 1 / tl.load(divisors + rows * divisors_stride, rows < M, 1.0)
    m, n = rows[:, None], tl.program_id(0) % across * WIDTH + tl.arange(0, WIDTH)[None, :]
    inside = (m < M) & (n < N)
    values = tl.load(matrix + m.to(tl.int64) * N + n, inside, 0.0).to(tl.float32)
    values = (values * factors[:, None]).to(out.dtype.element_ty)
    if TRANSPOSED:
        tl.store(out + n.to(tl.int64) * out_width + m, values, (m < out_width) & (n < N))
    else:
        tl.store(out + m.to(tl.int64) * N + n, values, inside)


def can_accumulate(left: Tensor, total: Tensor) -> bool:
    is_suitable = left.shape[1] <= _MOST_TOKENS and total.dtype == torch.float32 and total.data_ptr() % 16 == 0
    return is_suitable and torch.cuda.get_device_capability(total.device)[0] == 9


def accumulate(left: Tensor, right: Tensor, scale: Tensor, total: Tensor) -> None:
    """Adds the scaled product of (P, K) and (Q, K) to (P, Q). All are contiguous."""
    down, across = triton.cdiv(len(left), _HEIGHT), triton.cdiv(len(right), _WIDTH)
    _accumulate[(down * across,)](
        TensorDescriptor.from_tensor(left, [_HEIGHT, _STEP]),
        TensorDescriptor.from_tensor(right, [_WIDTH, _STEP]),
        TensorDescriptor.from_tensor(total, [_HEIGHT, _WIDTH]),
        *(scale, left.shape[1], down, across, _HEIGHT, _WIDTH, _STEP),
        num_warps=8,
        num_stages=4,
    )


@triton.jit(do_not_specialize=["K", "down", "across"])
def _accumulate(
    left: tl.tensor,
    right: tl.tensor,
    total: tl.tensor,
    scale: tl.tensor,
    K: tl.tensor,
    down: tl.tensor,
    across: tl.tensor,
    HEIGHT: tl.constexpr,
    WIDTH: tl.constexpr,
    STEP: tl.constexpr,
) -> None:
    p, q = tl.swizzle2d(tl.program_id(0) // across, tl.program_id(0) % across, down, across, 16)
    product = tl.zeros((HEIGHT, WIDTH), tl.float32)
    for k in range(0, K, STEP):
        product = tl.dot(left.load([p * HEIGHT, k]), right.load([q * WIDTH, k]).T, product)
    # Each element gets one addition, so its result does not vary. An atomic one need not wait for the old value.
    total.atomic_add([p * HEIGHT, q * WIDTH], product * tl.load(scale))
