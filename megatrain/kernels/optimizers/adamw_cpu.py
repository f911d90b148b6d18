"""AdamW on the CPU: one vectorised pass over the state, with the GIL released."""

from typing import Any, NamedTuple

import numpy as np

from megatrain.kernels.optimizers import int8
from megatrain.kernels.optimizers.arguments import FlatState, Rows
from megatrain.kernels.optimizers.cpu_parts import (
    as_bits,
    as_float,
    kernel,
    mixed,
    prefetch,
    use_widest_vectors,
    weight_format,
)
from megatrain.kernels.optimizers.int8 import GROUP, LOWEST_BASE, MEAN_CODES, SHIFT, SIGN, VARIANCE_CODES

_BLOCK, _AHEAD = 128, 512  # elements updated between two prefetches, and how far ahead those reach
_ONE_ROW = np.ones(1, dtype=bool)


class Coefficients(NamedTuple):
    """The numbers of one update that are the same for every parameter."""

    gradient_scale: float  # from clipping
    step_size: float  # lr / (1 - beta1 ** step)
    variance_scale: float  # 1 / sqrt(1 - beta2 ** step)
    shrink: float  # 1 - lr * weight_decay
    beta1: float
    beta2: float
    eps: float


def update(
    state: FlatState, start: int, stop: int, coefficients: Coefficients, noise_seed: int = 0, rows: Rows | None = None
) -> None:
    """Update elements `start` to `stop` of a unit or, taking them as rows of equal length, only some `rows`.

    Stochastic rounding depends only on the seed and on each element's index.
    """
    stored = state.as_numpy()
    # A missing remainder is never read.
    arrays = [stored.get(name, stored["weights"])[start:stop] for name in ("weights", "remainder", "gradient")]
    is_int8 = "mean" not in stored
    if is_int8:
        arrays += int8.moments_between(stored, start, stop)
    else:
        arrays += [stored[name][start:stop] for name in ("mean", "variance")]
    *scales, beta1, beta2, eps = coefficients
    factors = tuple(np.float32(value) for value in (*scales, 1 - beta1, beta2, 1 - beta2, eps))
    first = np.uint32((noise_seed + start) % 2**32)
    rows = _ONE_ROW if rows is None else rows
    (_in_groups if is_int8 else _in_rows)(weight_format(state.layout), rows, tuple(arrays), factors, first)


@kernel
def _adamw(weight: Any, gradient: Any, mean: Any, variance: Any, factors: Any) -> Any:
    gradient_scale, step_size, variance_scale, shrink, mean_rate, variance_keep, variance_rate, eps = factors
    gradient *= gradient_scale
    mean += mean_rate * (gradient - mean)
    variance = variance_keep * variance + variance_rate * gradient * gradient
    return weight * shrink - step_size * mean / (np.sqrt(variance) * variance_scale + eps), mean, variance


@kernel
def _in_rows(weight_format: Any, rows: Any, arrays: Any, factors: Any, first: Any) -> None:
    """The kernel for fp32 moments. It prefetches, since the hardware keeps too few loads in flight for five arrays."""
    weights, remainder, gradient, mean, variance = arrays
    width = weights.size // rows.size
    for row in np.flatnonzero(rows):
        end = (row + 1) * width
        for start in range(row * width, end, _BLOCK):
            prefetch(weights, start + _AHEAD, _BLOCK)
            prefetch(remainder, start + _AHEAD, _BLOCK)
            prefetch(gradient, start + _AHEAD, _BLOCK)
            prefetch(mean, start + _AHEAD, _BLOCK)
            prefetch(variance, start + _AHEAD, _BLOCK)
            for offset in range(min(_BLOCK, end - start)):
                # An unsigned index needs no test for counting from the end, which would stop the vectoriser.
                i, noise = np.uint64(start + offset), mixed(first + start, offset)
                mean[i], variance[i] = weight_format(
                    _adamw, weights, remainder, gradient, i, mean[i], variance[i], factors, noise
                )


@kernel
def _in_groups(weight_format: Any, rows: Any, arrays: Any, factors: Any, first: Any) -> None:
    """The kernel for int8 moments. Each row must consist of whole groups."""
    use_widest_vectors()
    weights, remainder, gradient, mean_codes, variance_codes, mean_bases, variance_bases = arrays
    means, variances = np.empty(GROUP, np.int32), np.empty(GROUP, np.int32)  # levels, and in the lowest bit a sign
    groups = weights.size // rows.size // GROUP
    for row in np.flatnonzero(rows):
        for group in range(row * groups, (row + 1) * groups):
            start = group * GROUP
            prefetch(weights, start + _AHEAD, GROUP)
            prefetch(remainder, start + _AHEAD, GROUP)
            prefetch(gradient, start + _AHEAD, GROUP)
            prefetch(mean_codes, start + _AHEAD, GROUP)
            prefetch(variance_codes, start + _AHEAD, GROUP)
            mean_base, variance_base = np.int32(mean_bases[group]), np.int32(variance_bases[group])
            mean_top: Any = np.int32(0)
            variance_top: Any = np.int32(0)
            for offset in range(GROUP):
                i, noise = np.uint64(start + offset), mixed(first + start, offset)
                code = np.int32(mean_codes[i])
                mean = as_float(_decoded(np.int32(code & MEAN_CODES), mean_base) | np.int32(code >> 7 << 31))
                variance = as_float(_decoded(np.int32(variance_codes[i]), variance_base))
                mean, variance = weight_format(_adamw, weights, remainder, gradient, i, mean, variance, factors, noise)
                mean_level = np.int32(np.int32((as_bits(mean) & 0x7FFFFFFF) + (noise >> 12)) >> SHIFT)
                variance_level = np.int32(np.int32(as_bits(variance) + ((noise & 0xFFFF) << 4)) >> SHIFT)
                means[offset], variances[offset] = np.int32(mean_level << 1) | (as_bits(mean) < 0), variance_level
                mean_top, variance_top = max(mean_top, mean_level), max(variance_top, variance_level)
            mean_bases[group] = mean_base = np.int32(max(mean_top - MEAN_CODES, LOWEST_BASE))
            variance_bases[group] = variance_base = np.int32(max(variance_top - VARIANCE_CODES, LOWEST_BASE))
            for offset in range(GROUP):
                code = max(np.int32((means[offset] >> 1) - mean_base), np.int32(0))
                sign = np.int32(means[offset] & min(code, np.int32(1)))
                mean_codes[np.uint64(start + offset)] = np.int32(code | np.int32(sign * SIGN))
            for offset in range(GROUP):
                least = np.int32(variances[offset] > LOWEST_BASE)
                variance_codes[np.uint64(start + offset)] = max(np.int32(variances[offset] - variance_base), least)


@kernel
def _decoded(code: Any, base: Any) -> Any:
    return np.int32(np.int32(code + base) << SHIFT) if code else np.int32(0)
