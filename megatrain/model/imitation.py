"""Runs a model's code on the CPU without weights: one number stands in for each parameter."""

from typing import Any

import torch
from torch import Tensor, nn
from torch.utils._python_dispatch import TorchDispatchMode

from megatrain.errors import DoesNotFit
from megatrain.model.units import Entry

_WIDEST = 2**24  # outputs of a matrix, such as a vocabulary. Six tokens of many more would fill the machine


class Imitation(TorchDispatchMode):
    """A product with a stand-in would first write out the whole matrix. Here it repeats each token's own values."""

    _PRODUCTS = (torch.ops.aten.mm, torch.ops.aten.addmm, torch.ops.aten.bmm)

    def __init__(self, dtype: torch.dtype) -> None:
        super().__init__()
        self._dtype = dtype
        self._numbers = {each: torch.full((), 0.5, dtype=each) for each in (dtype, torch.float32)}
        self._addresses = {number.data_ptr() for number in self._numbers.values()}

    def fill(self, entries: list[Entry]) -> dict[Tensor, Entry]:
        """Give these parameters stand-ins, and return each stand-in with its entry."""
        return {entry.fill(self._numbers[entry.dtype_under(self._dtype)]): entry for entry in entries}

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if func.overloadpacket in self._PRODUCTS:
            left, right = args[-2:]
            if right.shape[-1] > _WIDEST:
                raise DoesNotFit(
                    f"The model has a matrix with {right.shape[-1]:,} outputs, and the limit is {_WIDEST:,}."
                )
            if right.data_ptr() in self._addresses:
                return left[..., torch.arange(right.shape[-1]) % left.shape[-1]]
        return func(*args, **kwargs)


def imitate_experts(experts: nn.Module, hidden: Tensor, chosen: Tensor, shares: Tensor) -> Tensor:
    """A cheap result that depends on every input and parameter that real experts would use."""
    corners = [parameter[(0,) * parameter.ndim] for parameter in experts.parameters()]
    return (hidden + shares.sum(dim=-1, keepdim=True) + sum(corners)).to(hidden.dtype)
