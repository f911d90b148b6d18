"""Gives PEFT's modules a forward pass that moves less memory than their own, and that the compiler takes whole."""

from functools import cache
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional

from megatrain.kernels.experts import Factors
from megatrain.model.adapting import ADAPTER, Adapted, by_expert
from megatrain.runtime.direct_sums import SummingLinear, sum_product


def compute_adapters(adapted: Adapted) -> None:
    """The model's experts must be grouped."""
    for low_rank in adapted.low_ranks:
        wrapper = low_rank.wrapper
        wrapper.__class__ = _faster(wrapper.__class__, low_rank.base.is_grouped)


@cache
def _faster(kind: type, of_experts: bool) -> type:
    return type(kind.__name__, (kind,), {"forward": _experts if of_experts else _linear})


def _linear(self: Any, hidden: Tensor) -> Tensor:
    """PEFT scales the wide result. Scaling the narrow one spares backward a copy of the output's gradient."""
    base, down, up = self.base_layer, self.lora_A[ADAPTER], self.lora_B[ADAPTER]
    dropout, scale = self.lora_dropout[ADAPTER], self.scaling[ADAPTER]
    if type(base) is SummingLinear and type(dropout) is nn.Identity and hidden.dtype == base.weight.dtype:
        rows = _AdaptedLinear.apply(hidden.flatten(0, -2), base.weight, base.bias, down.weight, up.weight, scale)
        return torch.unflatten(rows, 0, hidden.shape[:-1])
    return base(hidden) + up(down(dropout(hidden)) * scale)


class _AdaptedLinear(torch.autograd.Function):
    """For a compiled layer. In either direction, the base's product is added onto the adapter's as it is written."""

    @staticmethod
    def forward(
        context: Any, rows: Tensor, weight: Tensor, bias: Tensor | None, down: Tensor, up: Tensor, scale: float
    ) -> Tensor:
        narrow, context.scale = functional.linear(rows, down) * scale, scale
        context.save_for_backward(rows, weight, down, up, narrow)
        return _two_products(rows, weight.T, narrow, up.T, bias)

    @staticmethod
    def backward(context: Any, *gradients: Tensor) -> tuple[Tensor | None, ...]:
        [gradient], (rows, weight, down, up, narrow) = gradients, context.saved_tensors
        of_narrow = gradient @ up * context.scale
        of_down = sum_product(down, of_narrow, rows) if context.needs_input_grad[3] else None
        of_up = sum_product(up, gradient, narrow) if context.needs_input_grad[4] else None
        return _two_products(gradient, weight, of_narrow, down, None), None, None, of_down, of_up, None


@torch.library.custom_op("megatrain::two_products", mutates_args=())
def _two_products(wide: Tensor, weight: Tensor, narrow: Tensor, factor: Tensor, bias: Tensor | None) -> Tensor:
    """The compiler would write both products, and read both again to add them."""
    return functional.linear(narrow, factor.T, bias).addmm_(wide, weight)


@_two_products.register_fake
def _(wide: Tensor, weight: Tensor, *_: Tensor | None) -> Tensor:
    return wide.new_empty((wide.shape[0], weight.shape[1]))


def _experts(self: Any, *args: Any, factors: dict[str, Factors] | None = None, **kwargs: Any) -> Tensor:
    """PEFT adds the adapter to the whole stack, whose gradient it then needs. Our experts take the two factors."""
    down, up = by_expert(self.lora_A[ADAPTER].weight, self.lora_B[ADAPTER].weight, self.num_experts)
    own = {self.parameter_name: (down, up.contiguous(), self.scaling[ADAPTER])}
    return self.base_layer(*args, factors={**(factors or {}), **own}, **kwargs)
