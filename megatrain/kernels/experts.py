"""Computes all experts of a layer in two grouped matrix products.

The backward pass has no scattered additions. Those are slow, vary from run to run and, for a bias that thousands of
tokens share, lose digits in bf16.
"""

from typing import Any

import torch
from torch import Tensor

from megatrain.kernels import grouped
from megatrain.kernels.projections import project

# An adapter of a stack: (experts, rank, inputs), (experts, outputs, rank), and the scale of their product.
Factors = tuple[Tensor, Tensor, float]


def apply_experts(
    experts: Any,
    hidden: Tensor,
    chosen: Tensor,
    shares: Tensor,
    *,
    fp8: bool = False,
    direct: bool = False,
    factors: dict[str, Factors] | None = None,
) -> Tensor:
    """`hidden` is (tokens, width). `chosen` and `shares` hold each token's experts, and their weights in its result.

    With `direct`, the backward pass must run within `receiving`. `factors` holds adapters, by the
    name of their stack. Their gradients go to autograd, and they are never computed in fp8.
    """
    numbers, order = chosen.flatten().int().sort(stable=True)
    places = torch.empty_like(order).scatter(0, order, torch.arange(order.shape[0], device=order.device))
    every = torch.arange(experts.num_experts, dtype=torch.int32, device=order.device)
    ends = torch.searchsorted(numbers, every, right=True, out_int32=True)

    each_alone = torch.arange(order.shape[0], device=order.device)[:, None]

    def projected(rows: Tensor, name: str, copies: Tensor, up: bool) -> Tensor:
        weights = getattr(experts, name)
        rows = rows.to(weights.dtype)
        result = project(rows, weights, ends, copies, up, experts.is_transposed, fp8, direct)
        if not factors or name not in factors:
            return result
        first, second, scale = factors[name]
        narrow = project(rows, first, ends, copies if up else each_alone, up, False, False, False) * scale
        return result + project(narrow, second, ends, each_alone if up else copies, up, False, False, False)

    name = "gate_up_proj" if experts.has_gate else "up_proj"
    inner: Any = projected(hidden, name, places.view(chosen.shape), up=True)
    if experts.has_bias:
        inner = _with_bias(experts, inner, getattr(experts, f"{name}_bias"), numbers, ends)
    activated = experts._apply_gate(inner) if experts.has_gate else experts.act_fn(inner)

    if getattr(experts, "has_post_expert_norm", False):  # the shares must then come last
        results = projected(activated, "down_proj", each_alone, up=False)
        if experts.has_bias:
            results = _AddBias.apply(results, experts.down_proj_bias, numbers, ends)
        by_token = _Permute.apply(experts._apply_post_expert_norm(results, numbers), places, order)
        return (torch.unflatten(by_token, 0, chosen.shape) * shares[..., None]).sum(dim=1).to(hidden.dtype)

    # With the shares applied here, no gradient needs the down projection's result, so it is never recomputed.
    weighted = activated * _Permute.apply(shares.flatten(), order, places)[:, None]
    output = projected(weighted, "down_proj", places.view(chosen.shape), up=False)
    if experts.has_bias:
        every_share = ((chosen[..., None] == every) * shares[..., None]).sum(dim=1)  # (tokens, experts)
        output = output + every_share.to(output.dtype) @ experts.down_proj_bias
    return output.to(hidden.dtype)


def _with_bias(experts: Any, rows: Tensor, bias: Tensor, numbers: Tensor, ends: Tensor) -> "Tensor | _Interleaved":
    if type(experts).__name__ == "GptOssExperts" and rows.dtype == torch.bfloat16 and torch.compiler.is_compiling():
        return _Interleaved(*_AddBiasToPairs.apply(rows, bias, numbers, ends))
    return _AddBias.apply(rows, bias, numbers, ends)


class _AddBias(torch.autograd.Function):
    @staticmethod
    def forward(context: Any, rows: Tensor, bias: Tensor, numbers: Tensor, ends: Tensor) -> Tensor:
        context.save_for_backward(ends)
        return rows + bias[numbers]

    @staticmethod
    def backward(context: Any, *gradient: Tensor) -> tuple[Tensor, Tensor, None, None]:
        return gradient[0], _sum_groups(gradient[0], context.saved_tensors[0]), None, None


class _Interleaved:
    """Stands in for rows in which gates and values alternate. gpt-oss's gate takes only these two slices of them."""

    def __init__(self, even: Tensor, odd: Tensor) -> None:
        self._even, self._odd = even, odd

    def __getitem__(self, index: tuple[Any, slice]) -> Tensor:
        assert index[1].step == 2 and index[1].stop is None
        return self._odd if index[1].start else self._even


class _AddBiasToPairs(torch.autograd.Function):
    """Gives the even and the odd columns of bf16 rows apart.

    Compiled kernels are several times slower when they read or write every other number. So each pair goes through
    memory as one 32-bit word.
    """

    @staticmethod
    def forward(context: Any, rows: Tensor, bias: Tensor, numbers: Tensor, ends: Tensor) -> tuple[Tensor, Tensor]:
        context.save_for_backward(ends)
        (even, odd), (even_bias, odd_bias) = _halves(rows.view(torch.int32)), _halves(bias.view(torch.int32)[numbers])
        return (even + even_bias).bfloat16(), (odd + odd_bias).bfloat16()

    @staticmethod
    def backward(context: Any, *gradients: Tensor) -> tuple[Tensor, Tensor, None, None]:
        even, odd = (gradient.view(torch.int16).int() for gradient in gradients)
        of_rows = (even & 0xFFFF | odd << 16).view(torch.bfloat16)
        return of_rows, _sum_groups(of_rows, context.saved_tensors[0]), None, None


def _halves(words: Tensor) -> tuple[Tensor, Tensor]:
    """The two bf16 numbers of each word, in fp32."""
    return (words << 16).view(torch.float32), (words & -0x10000).view(torch.float32)


_sum_groups = torch.library.custom_op("megatrain::sum_groups", grouped.sum_groups, mutates_args=())


@_sum_groups.register_fake
def _(rows: Tensor, ends: Tensor) -> Tensor:
    return rows.new_empty((ends.shape[0], rows.shape[1]))


class _Permute(torch.autograd.Function):
    @staticmethod
    def forward(context: Any, values: Tensor, order: Tensor, undo: Tensor) -> Tensor:
        context.save_for_backward(undo)
        return values[order]

    @staticmethod
    def backward(context: Any, *gradient: Tensor) -> tuple[Tensor, None, None]:
        return gradient[0][context.saved_tensors[0]], None, None
