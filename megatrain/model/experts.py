"""Puts our arithmetic behind transformers' interface for the experts of a layer."""

import inspect
from collections.abc import Callable, Iterator
from contextlib import contextmanager, nullcontext
from typing import Any

from torch import Tensor, nn
from transformers import PreTrainedModel
from transformers.integrations.moe import ExpertsInterface, grouped_mm_experts_forward, use_experts_implementation

from megatrain.kernels.experts import apply_experts
from megatrain.model.hooks import overwrite, require_hook
from megatrain.model.units import Entry

# What `apply_experts` follows of the options that a model's experts can declare. `_apply_gate` handles the last.
_KNOWN_OPTIONS = ("has_gate", "has_bias", "has_post_expert_norm", "is_transposed", "is_concatenated")
_IN_FP8 = "sorted_groups_in_fp8"


def is_stack_of_experts(entry: Entry) -> bool:
    module = entry.owners[0][0]
    return entry.placeholder.ndim == 3 and (hasattr(module, "has_gate") or "Expert" in type(module).__name__)


def group_experts(model: PreTrainedModel, fp8: bool = False) -> None:
    """Experts that do not go through transformers' interface, such as Llama 4's, keep their own code.

    The weights' gradients then go to the caller of `kernels.receiving`, and not to autograd.
    """
    _choose(model, *((_IN_FP8, _in_fp8) if fp8 else ("sorted_groups", _exactly)))


@contextmanager
def experts_without_fp8(model: PreTrainedModel) -> Iterator[None]:
    is_fp8 = any(module.config._experts_implementation == _IN_FP8 for module in _experts_of(model))
    with computing_experts(model, _exactly) if is_fp8 else nullcontext():
        yield


def autocast_experts(model: PreTrainedModel) -> None:
    """transformers' own grouped products, in bf16. Autocast does not reach them, so they would run in fp32."""
    _choose(model, "grouped_mm_in_bf16", _stock_in_bf16)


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
    for module in _experts_of(model):
        _check_options(module)
        earlier.append((module.config, overwrite(module.config, "_experts_implementation", name)))
    return earlier


def _experts_of(model: PreTrainedModel) -> list[Any]:
    return [module for module in model.modules() if hasattr(module, "has_gate")]


def _check_options(experts: nn.Module) -> None:
    """An option that is new in transformers would otherwise be left out of the arithmetic in silence."""
    for name, option in inspect.signature(use_experts_implementation).parameters.items():
        is_usual = name in _KNOWN_OPTIONS or getattr(experts, name, option.default) == option.default
        require_hook(is_usual, f"its interface for experts ({name})")


def _exactly(experts: Any, hidden: Tensor, chosen: Tensor, shares: Tensor, **adapters: Any) -> Tensor:
    return apply_experts(experts, hidden, chosen, shares, direct=True, **adapters)


def _in_fp8(experts: Any, hidden: Tensor, chosen: Tensor, shares: Tensor, **adapters: Any) -> Tensor:
    return apply_experts(experts, hidden, chosen, shares, fp8=True, direct=True, **adapters)


def _stock_in_bf16(experts: Any, hidden: Tensor, chosen: Tensor, shares: Tensor) -> Tensor:
    narrow: Any = _InBf16(experts)
    return grouped_mm_experts_forward(narrow, hidden.bfloat16(), chosen, shares).to(hidden.dtype)


class _InBf16:
    """A module as it is, but for its own tensors."""

    def __init__(self, module: nn.Module) -> None:
        self._module = module

    def __getattr__(self, name: str) -> Any:
        found = getattr(self._module, name)
        return found.bfloat16() if isinstance(found, Tensor) and found.is_floating_point() else found
