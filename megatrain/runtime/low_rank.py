"""Gives PEFT's modules a forward pass that moves less memory than their own, and that the compiler takes whole."""

from functools import cache
from typing import Any

from torch import Tensor

from megatrain.kernels.experts import Factors
from megatrain.model.adapting import ADAPTER, Adapted, by_expert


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
    narrow = self.lora_A[ADAPTER](self.lora_dropout[ADAPTER](hidden)) * self.scaling[ADAPTER]
    return self.base_layer(hidden) + self.lora_B[ADAPTER](narrow)


def _experts(self: Any, *args: Any, factors: dict[str, Factors] | None = None, **kwargs: Any) -> Tensor:
    """PEFT adds the adapter to the whole stack, whose gradient it then needs. Our experts take the two factors."""
    down, up = by_expert(self.lora_A[ADAPTER].weight, self.lora_B[ADAPTER].weight, self.num_experts)
    own = {self.parameter_name: (down, up.contiguous(), self.scaling[ADAPTER])}
    return self.base_layer(*args, factors={**(factors or {}), **own}, **kwargs)
