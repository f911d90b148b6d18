"""Lets an operator hand a weight's gradient, still to be multiplied out, to whoever holds its sum."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from typing import Any

import torch
from torch import Tensor

Receive = Callable[[Tensor, Any], None]

_receive: ContextVar[Receive] = ContextVar("receive")


@contextmanager
def receiving(receive: Receive) -> Iterator[None]:
    """Around the backward pass of such operators. `receive` gets each weight with its gradient's product.

    Autograd then gets zeros for those weights, with strides of zero.
    """
    token = _receive.set(receive)
    try:
        with torch.autograd.set_multithreading_enabled(False):  # autograd's own threads would not see `receive`
            yield
    finally:
        _receive.reset(token)


def hand_over(weight: Tensor, product: Any) -> Tensor:
    """From inside an operator: add the product to the weight's sum, and return what is left for autograd."""
    _receive.get()(weight, product)
    return nothing_left(weight)


def nothing_left(weight: Tensor, *_: Any) -> Tensor:
    """Zeros that take no memory. Returning them keeps the operator in a compiled graph."""
    return weight.new_zeros(()).expand_as(weight)
