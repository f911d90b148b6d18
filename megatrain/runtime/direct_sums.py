"""Multiplies a linear module's weight gradient straight into its fp32 sum, from inside a compiled graph.

Autograd would write that gradient in bf16, and a second kernel would read it and add it. With 8,192 tokens at once,
the second kernel costs 3% of a layer's products, and with fewer tokens more.
"""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional

from megatrain.kernels.receiving import hand_over, nothing_left, receiving
from megatrain.runtime.gradients import Add, Pending, Product


def sum_directly(layer: nn.Module) -> None:
    """For its plain linear modules. The layer's backward pass must then go through `add_gradients`."""
    for module in layer.modules():
        if type(module) is nn.Linear:
            module.__class__ = SummingLinear


def add_gradients(
    differentiate: Callable[[list[Tensor]], Sequence[Any]], others: list[Tensor], parameters: Sequence[Tensor], add: Add
) -> Sequence[Any]:
    """Differentiate, add the gradients of `parameters` to their sums, and return those of the `others`."""
    places = {parameter.data_ptr(): place for place, parameter in enumerate(parameters)}
    summed: set[int] = set()

    def receive(weight: Tensor, product: Pending) -> None:
        summed.add(own := places[weight.data_ptr()])
        add([product if place == own else None for place in range(len(parameters))])

    with receiving(receive):
        found = differentiate([*others, *parameters])
    rest = enumerate(found[len(others) :])  # a weight that has another use as well gets more than the zeros below
    add([None if place in summed and not any(gradient.stride()) else gradient for place, gradient in rest])
    return found[: len(others)]


class SummingLinear(nn.Linear):
    def forward(self, input: Tensor) -> Tensor:
        weight = self.weight
        if not (torch.is_grad_enabled() and weight.requires_grad and input.ndim >= 2 and input.dtype == weight.dtype):
            return functional.linear(input, weight, self.bias)
        # The method `Tensor.unflatten` breaks a compiled graph under a function mode, such as `FusibleConvolutions`.
        return torch.unflatten(_Linear.apply(input.flatten(0, -2), weight, self.bias), 0, input.shape[:-1])


class _Linear(torch.autograd.Function):
    @staticmethod
    def forward(context: Any, rows: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
        context.save_for_backward(rows, weight)
        context.has_bias = bias is not None
        return functional.linear(rows, weight, bias)

    @staticmethod
    def backward(context: Any, *gradients: Tensor) -> tuple[Tensor, Tensor, Tensor | None]:
        [gradient], (rows, weight) = gradients, context.saved_tensors
        return gradient @ weight, sum_product(weight, gradient, rows), gradient.sum(0) if context.has_bias else None


@torch.library.custom_op("megatrain::sum_product", mutates_args=())
def sum_product(weight: Tensor, gradient: Tensor, rows: Tensor) -> Tensor:
    return hand_over(weight, Product(gradient.T, rows))


sum_product.register_fake(nothing_left)
