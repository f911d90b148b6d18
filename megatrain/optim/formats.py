"""The update rule and the state's layout that a choice of settings stands for. A new one of either is named here."""

import torch

from megatrain.optim.adafactor import Adafactor
from megatrain.optim.adamw import AdamW
from megatrain.optim.rule import UpdateRule
from megatrain.settings import Settings
from megatrain.state.layout import Array, Layout, Role
from megatrain.state.masters import master_arrays


def rule_for(settings: Settings) -> UpdateRule:
    if settings.optimizer == "adafactor":
        return Adafactor()
    return AdamW(settings.moments, (settings.beta1, settings.beta2), settings.eps)


def layout_for(settings: Settings, dtype: str) -> Layout:
    """`dtype` is that of the arithmetic."""
    rule, has_masters = rule_for(settings), settings.weights == "fp32"
    return Layout(
        (*rule.arrays, *master_arrays(dtype, has_masters), Array("gradient", dtype, Role.GRADIENT)),
        stochastic_rounding=not has_masters,
        stores_gradient=not settings.update_in_backward,
        whole_tensors=rule.whole_tensors,
    )


def weights_only_layout(dtype: torch.dtype) -> Layout:
    name = "bf16" if dtype == torch.bfloat16 else "fp32"
    return Layout(tuple(master_arrays(name, has_masters=False)), stores_gradient=False)
