"""What the CPU's kernels are built from: prefetching, random bits, and one function for each way of storing weights."""

from typing import Any

import numba
import numpy as np
from llvmlite import ir
from numba.core import cgutils
from numba.extending import intrinsic

from megatrain.kernels.optimizers.arguments import WeightFormat

MIXERS = (0x7FEB352D, 0x2C1B3C6D, 0x297A2D39)  # odd multipliers of a 32-bit hash
_CACHE_LINE_BYTES = 64

# Python's error model would test every division for zero, which stops LLVM from vectorising the loop.
kernel = numba.njit(nogil=True, error_model="numpy")


@intrinsic(prefer_literal=True)
def prefetch(_: Any, array: Any, start: Any, count: Any) -> Any:
    """Ask for the cache lines of a constant `count` of elements. An address past the array's end does no harm."""

    def generate(context: Any, builder: Any, signature: Any, arguments: Any) -> None:
        data = context.make_array(array)(context, builder, arguments[0]).data
        kind = ir.FunctionType(ir.VoidType(), [cgutils.voidptr_t, *[cgutils.int32_t] * 3])
        function = cgutils.get_or_insert_function(builder.module, kind, "llvm.prefetch.p0")
        to_read_into_nearest_data_cache = [cgutils.int32_t(value) for value in (0, 3, 1)]
        for offset in range(0, count.literal_value, 8 * _CACHE_LINE_BYTES // array.dtype.bitwidth):
            address = builder.gep(data, [builder.add(arguments[1], arguments[1].type(offset))])
            builder.call(function, [builder.bitcast(address, cgutils.voidptr_t), *to_read_into_nearest_data_cache])

    return numba.void(array, numba.int64, count), generate


@intrinsic
def use_widest_vectors(_: Any) -> Any:
    """Call this in a compute-bound kernel. On Intel's cores, LLVM otherwise fills only half an AVX-512 register."""

    def generate(context: Any, builder: Any, signature: Any, arguments: Any) -> None:
        set.add(builder.function.attributes, '"prefer-vector-width"="512"')  # llvmlite's `add` knows too few names

    return numba.void(), generate


@kernel
def as_float(bits: Any) -> Any:
    return np.int32(bits).view(np.float32)


@kernel
def as_bits(value: Any) -> Any:
    return np.float32(value).view(np.int32)


@intrinsic
def mixed(_: Any, first: Any, offset: Any) -> Any:
    """32 random bits, which depend on the sum of the arguments alone.

    Stochastic rounding adds them to a number's low bits before it cuts those off.
    This is LLVM IR because Numba would widen Python's integers to 64 bits, which halves the vectors' length.
    """

    def generate(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        bits = builder.mul(builder.add(*arguments), cgutils.int32_t(MIXERS[0]))
        for shift, mixer in zip((15, 13), MIXERS[1:], strict=True):
            bits = builder.mul(builder.xor(bits, builder.lshr(bits, cgutils.int32_t(shift))), cgutils.int32_t(mixer))
        return bits

    return numba.uint32(numba.uint32, numba.uint32), generate


def weight_format(layout: WeightFormat) -> Any:
    """A function that reads weight `i` and its gradient, stores the weight that `rule` gives, and returns moments."""
    if layout.dtype == "fp32":
        return _whole_rounded if layout.stochastic_rounding else _whole
    return _rounded if layout.stochastic_rounding else _split


@kernel
def _whole(
    rule: Any, weights: Any, _: Any, gradient: Any, i: Any, mean: Any, variance: Any, factors: Any, __: Any
) -> Any:
    weights[i], mean, variance = rule(weights[i], gradient[i], mean, variance, factors)
    return mean, variance


@kernel
def _whole_rounded(
    rule: Any, weights: Any, _: Any, gradient: Any, i: Any, mean: Any, variance: Any, factors: Any, noise: Any
) -> Any:
    weight, mean, variance = rule(weights[i], gradient[i], mean, variance, factors)
    weights[i] = as_float(np.int32(as_bits(weight) + np.int32(noise >> 16)) >> 16 << 16)
    return mean, variance


@kernel
def _split(
    rule: Any, high: Any, low: Any, gradient: Any, i: Any, mean: Any, variance: Any, factors: Any, _: Any
) -> Any:
    weight, widened = as_float((np.int32(high[i]) << 16) + low[i]), as_float(np.int32(gradient[i]) << 16)
    weight, mean, variance = rule(weight, widened, mean, variance, factors)
    high[i], low[i] = np.int32(as_bits(weight) + 0x8000) >> 16, as_bits(weight)
    return mean, variance


@kernel
def _rounded(
    rule: Any, high: Any, _: Any, gradient: Any, i: Any, mean: Any, variance: Any, factors: Any, noise: Any
) -> Any:
    weight, widened = as_float(np.int32(high[i]) << 16), as_float(np.int32(gradient[i]) << 16)
    weight, mean, variance = rule(weight, widened, mean, variance, factors)
    high[i] = np.int32(as_bits(weight) + np.int32(noise >> 16)) >> 16
    return mean, variance
