"""Adds a bf16 gradient to its fp32 sum. For two types, PyTorch's own kernel loads one element at a time."""

import triton
import triton.language as tl
from torch import Tensor

_BLOCK = 2048


def add_into(total: Tensor, gradient: Tensor) -> None:
    if gradient.is_contiguous() and total.numel() >= _BLOCK:
        _add[(triton.cdiv(total.numel(), _BLOCK),)](total, gradient, total.numel(), _BLOCK, num_warps=8)
    else:
        total.add_(gradient)


@triton.jit
def _add(total: tl.tensor, gradient: tl.tensor, size: tl.tensor, BLOCK: tl.constexpr) -> None:
    i = tl.program_id(0).to(tl.int64) * BLOCK + tl.arange(0, BLOCK)
    inside = i < size
    tl.store(total + i, tl.load(total + i, inside) + tl.load(gradient + i, inside).to(tl.float32), inside)
