"""Casts a matrix to fp8 in Triton, and transposes it on the way if asked."""

import triton
import triton.language as tl
from torch import Tensor

_TILES = {False: (32, 256), True: (128, 128)}  # the key says whether the tile is transposed


def cast(matrix: Tensor, divisors: Tensor, out: Tensor, transposed: bool) -> None:
    height, width = _TILES[transposed]
    grid = (triton.cdiv(matrix.shape[0], height) * triton.cdiv(matrix.shape[1], width),)
    sizes = (divisors.stride(0), *matrix.shape, out.shape[1], transposed, height, width)
    _cast[grid](matrix, divisors, out, *sizes)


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
