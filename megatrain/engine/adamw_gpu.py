"""AdamW for units that live on the GPU: the CPU kernel's arithmetic, in Triton."""

import torch
import triton
import triton.language as tl

from megatrain.engine.adamw_cpu import Coefficients
from megatrain.engine.state import UnitState
from megatrain.settings import BETAS, EPSILON

_BLOCK = 2048


def update(state: UnitState, start: int, stop: int, coefficients: Coefficients) -> None:
    """Update elements `start` to `stop` of a unit."""
    assert state.gradient is not None
    weights = state.weights if state.remainder is None else state.weights.view(torch.int16)
    remainder = weights if state.remainder is None else state.remainder
    arrays = [array[start:stop] for array in (weights, remainder, state.gradient, state.mean, state.variance)]
    _update[(triton.cdiv(stop - start, _BLOCK),)](
        *arrays,
        stop - start,
        *map(float, coefficients),
        BETA1=BETAS[0],
        BETA2=BETAS[1],
        EPS=EPSILON,
        SPLIT=state.remainder is not None,
        BLOCK=_BLOCK,
    )


@triton.jit
def _update(
    weights: tl.tensor,
    remainders: tl.tensor,
    gradients: tl.tensor,
    means: tl.tensor,
    variances: tl.tensor,
    size: tl.tensor,
    gradient_scale: tl.tensor,
    step_size: tl.tensor,
    variance_scale: tl.tensor,
    shrink: tl.tensor,
    BETA1: tl.constexpr,
    BETA2: tl.constexpr,
    EPS: tl.constexpr,
    SPLIT: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:
    i = tl.program_id(0).to(tl.int64) * BLOCK + tl.arange(0, BLOCK)
    inside = i < size
    weight = tl.load(weights + i, inside)
    if SPLIT:
        weight = ((weight.to(tl.int32) << 16) + tl.load(remainders + i, inside)).to(tl.float32, bitcast=True)
    gradient = tl.load(gradients + i, inside).to(tl.float32) * gradient_scale
    mean = tl.load(means + i, inside)
    mean += (1 - BETA1) * (gradient - mean)
    variance = BETA2 * tl.load(variances + i, inside) + (1 - BETA2) * gradient * gradient
    weight = weight * shrink - tl.div_rn(step_size * mean, tl.sqrt_rn(variance) * variance_scale + EPS)
    tl.store(means + i, mean, inside)
    tl.store(variances + i, variance, inside)
    if SPLIT:
        # A GPU's NaN has every mantissa bit set, and rounding it would carry into the sign and make a zero.
        bits = tl.where(weight == weight, weight.to(tl.int32, bitcast=True), 0x7FC00000)
        tl.store(weights + i, ((bits + 0x8000) >> 16).to(tl.int16), inside)
        tl.store(remainders + i, bits.to(tl.int16), inside)
    else:
        tl.store(weights + i, weight, inside)
