"""Gives the layers' linear modules their products in fp8."""

from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional

from megatrain.errors import Unsupported
from megatrain.kernels.fp8_linear import ALIGNMENT, Fp8Product, Rows, cast_rows, multiply
from megatrain.kernels.receiving import hand_over, nothing_left
from megatrain.model.decoder import Decoder
from megatrain.model.experts import experts_without_fp8
from megatrain.model.hooks import replaced

_LEFT_ALONE = {"gate", "router", "lora_A", "lora_B"}


def check_available(device: torch.device) -> None:
    if device.type != "cuda" or torch.cuda.get_device_capability(device) < (8, 9):
        name = torch.cuda.get_device_name(device) if device.type == "cuda" else "CPU"
        raise Unsupported(f"fp8 needs an Ada, Hopper or newer GPU, such as an RTX 4090 or an H100, and not the {name}.")


def convert(decoder: Decoder) -> None:
    """Every plain linear module of a layer, but for routers and adapters. Stacks of experts have their own form.

    The layers' backward pass must then go through `direct_sums.add_gradients`.
    """
    modules = [module for layer in decoder.templates for name, module in layer.named_modules() if _suits(module, name)]
    if not modules and not any(entry.is_grouped for unit in decoder.layers for entry in unit.entries):
        raise Unsupported(
            f"fp8 needs linear modules whose sides are multiples of {ALIGNMENT}, and this model has none."
        )
    for module in modules:
        module.__class__ = Fp8Linear


@contextmanager
def suspended(decoder: Decoder) -> Iterator[None]:
    """Meanwhile, the model computes in bf16. For a few tokens, casting a weight takes longer than its product."""
    with ExitStack() as stack:
        stack.enter_context(experts_without_fp8(decoder.model))
        for module in decoder.model.modules():
            if type(module) is Fp8Linear:
                stack.enter_context(replaced(module, "__class__", nn.Linear))
        yield


def _suits(module: nn.Module, name: str) -> bool:
    is_aligned = type(module) is nn.Linear and not any(side % ALIGNMENT for side in module.weight.shape)
    return is_aligned and not _LEFT_ALONE.intersection(name.split("."))


class Fp8Linear(nn.Linear):
    def forward(self, input: Tensor) -> Tensor:
        weight = self.weight
        if not (input.dtype == weight.dtype == torch.bfloat16 and input.numel()):
            return functional.linear(input, weight, self.bias)
        output = _Linear.apply(input.reshape(-1, input.shape[-1]), weight, weight.requires_grad)
        return (output if self.bias is None else output + self.bias).view(*input.shape[:-1], -1)


class _Linear(torch.autograd.Function):
    @staticmethod
    def forward(context: Any, input: Tensor, weight: Tensor, trains: bool) -> Tensor:
        rows = cast_rows(input)
        context.save_for_backward(weight, *(rows if trains else ()))
        return multiply(rows, weight, backward=False)

    @staticmethod
    def backward(context: Any, *gradients: Tensor) -> tuple[Tensor, Tensor | None, None]:
        gradient, (weight, *rows) = cast_rows(gradients[0]), context.saved_tensors
        of_weight = _sum_product(weight, list(Fp8Product.of(gradient, Rows(*rows)))) if rows else None
        return multiply(gradient, weight, backward=True), of_weight, None


@torch.library.custom_op("megatrain::sum_fp8_product", mutates_args=())
def _sum_product(weight: Tensor, product: list[Tensor]) -> Tensor:
    return hand_over(weight, Fp8Product(*product))


_sum_product.register_fake(nothing_left)
