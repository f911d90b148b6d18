"""What the GPU's kernels are built from: random bits, and the ways of storing weights."""

import torch
import triton
import triton.language as tl
from torch import Tensor

from megatrain.kernels.optimizers.arguments import FlatState
from megatrain.kernels.optimizers.cpu_parts import MIXERS

_MIX1, _MIX2, _MIX3 = map(tl.constexpr, MIXERS)


def weight_arrays(state: FlatState) -> tuple[Tensor, Tensor]:
    """The weights, with bf16 seen as int16, and their remainders. A missing remainder is never read."""
    weights = state.weights.view(torch.int16) if state.weights.dtype == torch.bfloat16 else state.weights
    return weights, state.arrays.get("remainder", weights)


def signed(seed: int) -> int:
    """Always a signed 32-bit number, so that one kernel serves all seeds."""
    return (seed + 2**31) % 2**32 - 2**31


@triton.jit
def mixed(counter: tl.tensor) -> tl.tensor:
    """The same 32 random bits as on the CPU."""
    bits = counter.to(tl.uint32) * _MIX1
    bits = (bits ^ (bits >> 15)) * _MIX2
    return (bits ^ (bits >> 13)) * _MIX3


@triton.jit
def load_weight(
    weights: tl.tensor, remainders: tl.tensor, i: tl.tensor, inside: tl.tensor, ROUNDED: tl.constexpr
) -> tl.tensor:
    weight = tl.load(weights + i, inside)
    if weights.dtype.element_ty == tl.int16:
        widened = weight.to(tl.int32) << 16
        if not ROUNDED:
            widened += tl.load(remainders + i, inside)
        weight = widened.to(tl.float32, bitcast=True)
    return weight


@triton.jit
def store_weight(
    weights: tl.tensor,
    remainders: tl.tensor,
    i: tl.tensor,
    inside: tl.tensor,
    weight: tl.tensor,
    noise: tl.tensor,
    ROUNDED: tl.constexpr,
) -> None:
    # A GPU's NaN has every mantissa bit set, and rounding it would carry into the sign and make a zero.
    bits = tl.where(weight == weight, weight.to(tl.int32, bitcast=True), 0x7FC00000)
    if ROUNDED:
        bits = (bits + (noise >> 16).to(tl.int32)) >> 16 << 16
    if weights.dtype.element_ty == tl.int16:
        tl.store(weights + i, ((bits + 0x8000) >> 16).to(tl.int16), inside)
        if not ROUNDED:
            tl.store(remainders + i, bits.to(tl.int16), inside)
    else:
        tl.store(weights + i, bits.to(tl.float32, bitcast=True), inside)
