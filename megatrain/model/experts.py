"""Computes all experts of a layer in two grouped matrix products.

Unlike transformers' own grouped path, its backward pass has no scattered additions, which are slow and, for a bias
that thousands of tokens share, lose digits in bf16.
"""

import inspect
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.functional import grouped_mm
from transformers import PreTrainedModel
from transformers.integrations.moe import ExpertsInterface, use_experts_implementation

from megatrain.model.hooks import overwrite, require_hook
from megatrain.model.units import Entry

_uncompiled_grouped_mm = torch.compiler.disable(grouped_mm)  # the compiler knows it only for bf16
# What `apply_experts` follows of the options that a model's experts can declare. `_apply_gate` handles the last.
_KNOWN_OPTIONS = ("has_gate", "has_bias", "has_post_expert_norm", "is_transposed", "is_concatenated")


def is_stack_of_experts(entry: Entry) -> bool:
    module = entry.owners[0][0]
    return entry.placeholder.ndim == 3 and (hasattr(module, "has_gate") or "Expert" in type(module).__name__)


def group_experts(model: PreTrainedModel) -> None:
    """Experts that do not go through transformers' interface, such as Llama 4's, keep their own code."""
    _choose(model, "sorted_groups", apply_experts)


@contextmanager
def computing_experts(model: PreTrainedModel, function: Callable[..., Tensor]) -> Iterator[None]:
    earlier = _choose(model, "temporary", function)
    try:
        yield
    finally:
        ExpertsInterface.register("temporary", apply_experts)  # lets go of `function`
        for config, name in reversed(earlier):
            config._experts_implementation = name


def _choose(model: PreTrainedModel, name: str, function: Callable[..., Tensor]) -> list[tuple[Any, str]]:
    ExpertsInterface.register(name, function)
    earlier = []
    for module in model.modules():
        if hasattr(module, "has_gate"):
            _check_options(module)
            earlier.append((module.config, overwrite(module.config, "_experts_implementation", name)))
    return earlier


def _check_options(experts: nn.Module) -> None:
    """An option that is new in transformers would otherwise be left out of the arithmetic in silence."""
    for name, option in inspect.signature(use_experts_implementation).parameters.items():
        is_usual = name in _KNOWN_OPTIONS or getattr(experts, name, option.default) == option.default
        require_hook(is_usual, f"its interface for experts ({name})")


def apply_experts(experts: Any, hidden: Tensor, chosen: Tensor, shares: Tensor) -> Tensor:
    """`chosen` and `shares` hold each token's experts, and the weight of each in its result."""
    numbers, order = chosen.flatten().sort(stable=True)
    undo = torch.empty_like(order).scatter(0, order, torch.arange(len(order), device=order.device))
    every = torch.arange(experts.num_experts, device=order.device)
    ends = torch.searchsorted(numbers, every, right=True, out_int32=True)

    def project(inputs: Tensor, name: str) -> Tensor:
        weights = getattr(experts, name)
        multiply = grouped_mm if inputs.dtype == torch.bfloat16 else _uncompiled_grouped_mm
        outputs = multiply(inputs, weights if experts.is_transposed else weights.mT, offs=ends)
        if not experts.has_bias:
            return outputs
        return outputs + (numbers[:, None] == every).to(inputs.dtype) @ getattr(experts, f"{name}_bias")

    by_expert = _Permute.apply(hidden.repeat_interleave(chosen.shape[1], dim=0), order, undo)
    if experts.has_gate:
        activated = experts._apply_gate(project(by_expert, "gate_up_proj"))
    else:
        activated = experts.act_fn(project(by_expert, "up_proj"))
    results = project(activated, "down_proj")
    if getattr(experts, "has_post_expert_norm", False):
        results = experts._apply_post_expert_norm(results, numbers)
    by_token = _Permute.apply(results, undo, order).unflatten(0, chosen.shape)
    return (by_token * shares[..., None]).sum(dim=1).to(hidden.dtype)


class _Permute(torch.autograd.Function):
    @staticmethod
    def forward(context: Any, rows: Tensor, order: Tensor, undo: Tensor) -> Tensor:
        context.save_for_backward(undo)
        return rows[order]

    @staticmethod
    def backward(context: Any, *gradient: Tensor) -> tuple[Tensor, None, None]:
        return gradient[0][context.saved_tensors[0]], None, None
