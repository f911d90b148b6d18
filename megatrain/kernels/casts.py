"""Keeps the fp8 forms of a unit's weights, so that its micro-batches share them."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from typing import Any, TypeVar

import torch
from torch import Tensor

Kept = dict[tuple[object, ...], Any]
_Result = TypeVar("_Result")

_scales: ContextVar[Kept | None] = ContextVar("scales", default=None)
_casts: ContextVar[Kept | None] = ContextVar("casts", default=None)


@contextmanager
def keeping_casts(scales: Kept, with_values: bool) -> Iterator[None]:
    """Within this, weights are cast once for the forward product and once for the backward one.

    They are known by their address, so no weights may change or move meanwhile. Each cast holds one byte a weight,
    so casts are only kept `with_values`. `scales` may serve the same unit again, until its weights are updated.
    """
    tokens = _scales.set(scales), _casts.set({} if with_values else None)
    try:
        with torch.autograd.set_multithreading_enabled(False):  # autograd's own threads would not see the casts
            yield
    finally:
        for token in tokens:
            token.var.reset(token)


def kept_cast(cast: Callable[[Tensor], _Result], weights: Tensor) -> _Result:
    return _once(_casts.get(), cast, weights)


def kept_scale(find: Callable[[Tensor], Tensor], weights: Tensor) -> Tensor:
    return _once(_scales.get(), find, weights)


def _once(kept: Kept | None, function: Callable[[Tensor], _Result], weights: Tensor) -> _Result:
    if kept is None:
        return function(weights)
    if (key := (weights.data_ptr(), weights.shape, weights.stride())) not in kept:
        kept[key] = function(weights)
    return kept[key]
