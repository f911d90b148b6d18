"""AdamW on the GPU, in Triton. It gives the CPU kernel's bits, except for denormals, so the two can share a unit."""

import triton
import triton.language as tl

from megatrain.kernels.optimizers import int8
from megatrain.kernels.optimizers.adamw_cpu import Coefficients
from megatrain.kernels.optimizers.arguments import FlatState
from megatrain.kernels.optimizers.gpu_parts import load_weight, mixed, signed, store_weight, weight_arrays

_BLOCK = tl.constexpr(2048)
_GROUP, _SHIFT, _SIGN, _LOWEST_BASE = map(tl.constexpr, (int8.GROUP, int8.SHIFT, int8.SIGN, int8.LOWEST_BASE))
_MEAN_CODES, _VARIANCE_CODES = map(tl.constexpr, (int8.MEAN_CODES, int8.VARIANCE_CODES))
_GROUPS = tl.constexpr(2048 // int8.GROUP)  # in a block


def update(state: FlatState, start: int, stop: int, coefficients: Coefficients, noise_seed: int = 0) -> None:
    """Update elements `start` to `stop` of a unit."""
    is_int8 = "mean" not in state.arrays
    arrays = [array[start:stop] for array in (*weight_arrays(state), state.gradient)]
    if is_int8:
        arrays += int8.moments_between(state.arrays, start, stop)
    else:
        arrays += [state.arrays[name][start:stop] for name in ("mean", "variance")] * 2  # the bases are never read
    *scales, beta1, beta2, eps = map(float, coefficients)
    _update[(triton.cdiv(stop - start, _BLOCK.value),)](
        *arrays,
        stop - start,
        signed(noise_seed + start),
        *scales,
        BETA1=beta1,
        BETA2=beta2,
        EPS=eps,
        ROUNDED=state.layout.stochastic_rounding,
        INT8=is_int8,
        enable_fp_fusion=False,
    )


@triton.jit(do_not_specialize=["first"])
def _update(
    weights: tl.tensor,
    remainders: tl.tensor,
    gradients: tl.tensor,
    means: tl.tensor,
    variances: tl.tensor,
    mean_bases: tl.tensor,
    variance_bases: tl.tensor,
    size: tl.tensor,
    first: tl.tensor,
    gradient_scale: tl.tensor,
    step_size: tl.tensor,
    variance_scale: tl.tensor,
    shrink: tl.tensor,
    BETA1: tl.constexpr,
    BETA2: tl.constexpr,
    EPS: tl.constexpr,
    ROUNDED: tl.constexpr,
    INT8: tl.constexpr,
) -> None:
    group = tl.program_id(0).to(tl.int64) * _GROUPS + tl.arange(0, _GROUPS)[:, None]
    i = group * _GROUP + tl.arange(0, _GROUP)[None, :]
    inside, has_group = i < size, group * _GROUP < size
    noise = mixed(i + first)

    weight = load_weight(weights, remainders, i, inside, ROUNDED)
    mean, variance = tl.load(means + i, inside), tl.load(variances + i, inside)
    if INT8:
        code = mean.to(tl.int32)
        magnitude = _decoded(code & _MEAN_CODES, tl.load(mean_bases + group, has_group))
        mean = (magnitude | (code >> 7 << 31)).to(tl.float32, bitcast=True)
        variance = _decoded(variance.to(tl.int32), tl.load(variance_bases + group, has_group)).to(
            tl.float32, bitcast=True
        )

    gradient = tl.load(gradients + i, inside).to(tl.float32) * gradient_scale
    mean += (1 - BETA1) * (gradient - mean)
    variance = BETA2 * variance + (1 - BETA2) * gradient * gradient
    weight = weight * shrink - tl.div_rn(step_size * mean, tl.sqrt_rn(variance) * variance_scale + EPS)

    if INT8:
        mean_bits = mean.to(tl.int32, bitcast=True)
        level = ((mean_bits & 0x7FFFFFFF) + (noise >> 12).to(tl.int32)) >> _SHIFT
        code = tl.maximum(level - _new_base(mean_bases + group, has_group, level, _MEAN_CODES), 0)
        tl.store(means + i, tl.where((code > 0) & (mean_bits < 0), code | _SIGN, code).to(tl.uint8), inside)
        level = (variance.to(tl.int32, bitcast=True) + ((noise & 0xFFFF) << 4).to(tl.int32)) >> _SHIFT
        code = level - _new_base(variance_bases + group, has_group, level, _VARIANCE_CODES)
        tl.store(variances + i, tl.maximum(code, (level > _LOWEST_BASE).to(tl.int32)).to(tl.uint8), inside)
    else:
        tl.store(means + i, mean, inside)
        tl.store(variances + i, variance, inside)
    store_weight(weights, remainders, i, inside, weight, noise, ROUNDED)


@triton.jit
def _decoded(code: tl.tensor, base: tl.tensor) -> tl.tensor:
    return tl.where(code > 0, (code + base.to(tl.int32)) << _SHIFT, 0)


@triton.jit
def _new_base(bases: tl.tensor, has_group: tl.tensor, level: tl.tensor, codes: tl.constexpr) -> tl.tensor:
    """The barrier keeps one thread from storing a group's base while another has yet to load the old one."""
    base = tl.maximum(tl.max(level, axis=1, keep_dims=True) - codes, _LOWEST_BASE)
    tl.debug_barrier()
    tl.store(bases, base.to(tl.int16), has_group)
    return base
