from functools import partial

import pytest
import torch
from torch import nn

from megatrain.runtime.direct_sums import add_gradients, sum_directly
from megatrain.runtime.gradients import Product
from tests.runtime.test_compiled import fresh_compiler  # noqa: F401


class Uses(nn.Module):
    """The ways in which a layer may use a linear module."""

    def __init__(self):
        super().__init__()
        self.once, self.twice, self.also_added, self.unused, self.frozen = (nn.Linear(8, 8) for _ in range(5))
        self.frozen.requires_grad_(False)

    def forward(self, hidden):
        hidden = self.once(hidden).mul_(2)
        self.unused(hidden)
        hidden = self.twice(self.frozen(self.twice(hidden).tanh()))
        return (self.also_added(hidden).sin().sum() + self.also_added.weight.sum()) / 7


@pytest.mark.parametrize("compiled", [False, True])
def test_weight_gradients_arrive_as_products_and_add_up_to_autograds(compiled):
    torch.manual_seed(0)
    module, hidden = Uses(), torch.randn(2, 5, 8, requires_grad=True)
    names, parameters = zip(*(pair for pair in module.named_parameters() if pair[1].requires_grad), strict=True)
    expected = torch.autograd.grad(module(hidden), [hidden, *parameters], materialize_grads=True)
    sums, products, tensors = [torch.zeros_like(parameter) for parameter in parameters], [], []

    def add(gradients):
        for name, total, gradient in zip(names, sums, gradients, strict=True):
            if isinstance(gradient, Product):
                gradient.add_to(total)
                products.append(name)
            elif gradient is not None:
                total += gradient
                tensors.append(name)

    sum_directly(module)
    loss = (torch.compile(module, fullgraph=True) if compiled else module)(hidden)
    [of_hidden] = add_gradients(partial(torch.autograd.grad, loss, allow_unused=True), [hidden], parameters, add)
    torch.testing.assert_close([of_hidden, *sums], list(expected))
    assert sorted(products) == ["also_added.weight", "once.weight", "twice.weight", "twice.weight"]
    assert "once.weight" not in tensors
