"""AdamW on the CPU: one vectorised pass over the state, with the GIL released."""

from typing import Any, NamedTuple

import numba
import numpy as np
import torch

from megatrain.engine.state import UnitState
from megatrain.settings import BETAS, EPSILON

_MEAN_RATE = np.float32(1 - BETAS[0])
_VARIANCE_KEEP = np.float32(BETAS[1])
_VARIANCE_RATE = np.float32(1 - BETAS[1])
_EPSILON = np.float32(EPSILON)
MIXERS = (0x7FEB352D, 0x2C1B3C6D, 0x297A2D39)  # odd multipliers of a 32-bit hash

# Python's error model would test every division for zero, which stops LLVM from vectorising the loop.
_kernel = numba.njit(nogil=True, error_model="numpy")


class Coefficients(NamedTuple):
    """The numbers of one update that are the same for every parameter."""

    gradient_scale: float  # from clipping
    step_size: float  # lr / (1 - beta1 ** step)
    variance_scale: float  # 1 / sqrt(1 - beta2 ** step)
    shrink: float  # 1 - lr * weight_decay


def update(state: UnitState, start: int, stop: int, coefficients: Coefficients, noise_seed: int = 0) -> None:
    """Update elements `start` to `stop` of a unit. How a rounded one rounds depends on the seed and the place alone."""
    assert state.gradient is not None
    factors = tuple(np.float32(value) for value in coefficients)
    mean, variance = state.mean[start:stop].numpy(), state.variance[start:stop].numpy()
    weights, gradient = state.weights[start:stop], state.gradient[start:stop]
    first = np.uint32((noise_seed + start) % 2**32)
    if weights.dtype == torch.float32:
        _update_whole(weights.numpy(), gradient.numpy(), mean, variance, factors)
        if state.rounded:
            _round_whole(weights.view(torch.int32).numpy(), first)
        return
    high, narrow_gradient = weights.view(torch.int16).numpy(), gradient.view(torch.int16).numpy()
    if state.remainder is None:
        _update_rounded(high, narrow_gradient, mean, variance, factors, first)
    else:
        _update_split(high, state.remainder[start:stop].numpy(), narrow_gradient, mean, variance, factors)


@_kernel
def _adamw(weight: Any, gradient: Any, mean: Any, variance: Any, factors: Any) -> Any:
    gradient_scale, step_size, variance_scale, shrink = factors
    gradient *= gradient_scale
    mean += _MEAN_RATE * (gradient - mean)
    variance = _VARIANCE_KEEP * variance + _VARIANCE_RATE * gradient * gradient
    return weight * shrink - step_size * mean / (np.sqrt(variance) * variance_scale + _EPSILON), mean, variance


@_kernel
def _update_whole(weights: Any, gradient: Any, mean: Any, variance: Any, factors: Any) -> None:
    for i in range(weights.size):
        weights[i], mean[i], variance[i] = _adamw(weights[i], gradient[i], mean[i], variance[i], factors)


@_kernel
def _update_split(high: Any, low: Any, gradient: Any, mean: Any, variance: Any, factors: Any) -> None:
    for i in range(high.size):
        weight = np.int32((np.int32(high[i]) << 16) + low[i]).view(np.float32)
        widened = np.int32(np.int32(gradient[i]) << 16).view(np.float32)
        weight, mean[i], variance[i] = _adamw(weight, widened, mean[i], variance[i], factors)
        bits = np.float32(weight).view(np.int32)
        high[i] = np.int32(bits + 0x8000) >> 16
        low[i] = bits


@_kernel
def _noise(counter: Any) -> Any:
    """16 random bits. Adding them before the low half is cut off rounds up as often as that half is large."""
    mixed = np.uint32(np.uint32(counter) * np.uint32(MIXERS[0]))
    mixed = np.uint32(np.uint32(mixed ^ (mixed >> 15)) * np.uint32(MIXERS[1]))
    mixed = np.uint32(np.uint32(mixed ^ (mixed >> 13)) * np.uint32(MIXERS[2]))
    return np.int32(mixed >> 16)


@_kernel
def _update_rounded(high: Any, gradient: Any, mean: Any, variance: Any, factors: Any, first: Any) -> None:
    for i in range(high.size):
        weight = np.int32(np.int32(high[i]) << 16).view(np.float32)
        widened = np.int32(np.int32(gradient[i]) << 16).view(np.float32)
        weight, mean[i], variance[i] = _adamw(weight, widened, mean[i], variance[i], factors)
        high[i] = np.int32(np.float32(weight).view(np.int32) + _noise(first + i)) >> 16


@_kernel
def _round_whole(bits: Any, first: Any) -> None:
    for i in range(bits.size):
        bits[i] = np.int32(bits[i] + _noise(first + i)) >> 16 << 16
