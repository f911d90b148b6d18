"""A linear module's three products in fp8.

Each token has a scale of its own, and a weight matrix has one. So a token's result depends on no other token, and a
recomputed layer gives the same bits. The compiler sees the tokens' casts, and fuses each with the arithmetic before it.
It does not see the weights' casts, which it would save for every micro-batch.
"""

from functools import cache
from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn import functional

from megatrain.hardware.devices import has_triton
from megatrain.kernels import cublas
from megatrain.kernels.casts import kept_cast, kept_scale
from megatrain.kernels.plain import FP8, LARGEST_FP8, LEAST_SCALE

ALIGNMENT = 16  # of a weight's sides, and of the summed dimension


class Rows(NamedTuple):
    """(tokens, width) in fp8. Each token is to be multiplied by two to the power of its exponent, (tokens, 1)."""

    values: Tensor
    exponents: Tensor


class Fp8Product(NamedTuple):
    """A weight's gradient that is still to be multiplied out: `left`, transposed, times `right`, times `scale`.

    The fp8 instructions need the summed dimension side by side, so both are transposed first. On the way, each row is
    divided by its divisor.
    """

    left: Tensor
    left_divisors: Tensor
    right: Tensor
    right_divisors: Tensor
    scale: Tensor

    @staticmethod
    def of(gradient: Rows, rows: Rows) -> "Fp8Product":
        """A sum over tokens can have only one scale, which is the largest token's.

        The other tokens shrink to match, by powers of two, which rounds nothing until a value leaves fp8's range.
        The two sides share the shrinking, so that happens twice as late.
        """
        exponents = gradient.exponents + rows.exponents
        largest = exponents.amax()
        half = (largest - exponents) / 2
        return Fp8Product(gradient.values, half.ceil().exp2(), rows.values, half.floor().exp2(), largest.exp2())

    def add_to(self, total: Tensor) -> None:
        left, right = _cast(self.left, self.left_divisors, True), _cast(self.right, self.right_divisors, True)
        if total.is_cuda:
            cublas.add_product(total, left, right, self.scale)
        else:
            total.add_(left.float() @ right.float().T * self.scale)


def cast_rows(rows: Tensor) -> Rows:
    exponents = (rows.abs().amax(dim=1, keepdim=True).float() / LARGEST_FP8).clamp(min=LEAST_SCALE).log2().ceil()
    return Rows((rows * (-exponents).exp2()).to(FP8), exponents)


def multiply(rows: Rows, weight: Tensor, backward: bool) -> Tensor:
    """`rows` times the transposed weight, or for the `backward` pass times the weight itself."""
    return (_multiply(rows.values, weight, backward) * rows.exponents.exp2()).to(weight.dtype)


@torch.library.custom_op("megatrain::multiply_in_fp8", mutates_args=())
def _multiply(values: Tensor, weight: Tensor, backward: bool) -> Tensor:
    weight = weight.contiguous()
    scale = kept_scale(_scale_of, weight)
    columns = kept_cast(
        lambda _: _cast(weight, scale.expand(len(weight), 1), backward), weight.T if backward else weight
    )
    return _product(values.contiguous(), columns, scale)


@_multiply.register_fake
def _(values: Tensor, weight: Tensor, backward: bool) -> Tensor:
    return weight.new_empty((values.shape[0], weight.shape[1 if backward else 0]))


def _scale_of(weight: Tensor) -> Tensor:
    return (torch.linalg.vector_norm(weight, torch.inf).float() / LARGEST_FP8).clamp(min=LEAST_SCALE)


def _cast(matrix: Tensor, divisors: Tensor, transposed: bool) -> Tensor:
    """Divides each row, and rounds to fp8. A transposed result is padded with zeros to an aligned width."""
    if not (matrix.is_cuda and has_triton()):
        values = matrix.float() * divisors.reciprocal()
        return (functional.pad(values.T, (0, -len(matrix) % ALIGNMENT)) if transposed else values).to(FP8).contiguous()
    from megatrain.kernels import fp8_linear_gpu

    height, width = matrix.shape
    out = matrix.new_empty((width, height + -height % ALIGNMENT) if transposed else (height, width), dtype=FP8)
    fp8_linear_gpu.cast(matrix.contiguous(), divisors, out, transposed)
    return out


def _product(left: Tensor, right: Tensor, scale: Tensor) -> Tensor:
    """(M, K) and (N, K) give (M, N) in bf16. Sums over a layer's width are short enough for the fast accumulator."""
    if not left.is_cuda:
        return (left.float() @ right.float().T * scale).bfloat16()
    whole = functional.ScalingType.TensorWise
    return functional.scaled_mm(left, right.T, _one(left.device), whole, scale, whole, use_fast_accum=True)


@cache
def _one(device: torch.device) -> Tensor:
    return torch.ones((), device=device)
