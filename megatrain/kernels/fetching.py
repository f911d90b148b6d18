"""Lets an operator ask for a stack of experts that is not on the compute device, a few experts at a time."""

from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from contextvars import ContextVar

import torch
from torch import Tensor

from megatrain.kernels.grouped import Part

# Takes the `ends` of a grouped product. Yields each part that has rows, with weights that last until the next one.
Fetch = Callable[[Tensor], Iterator[tuple[Part, Tensor]]]

_fetchers: ContextVar[Mapping[int, Fetch] | None] = ContextVar("fetchers", default=None)


@contextmanager
def fetching(fetchers: Mapping[Tensor, Fetch]) -> Iterator[None]:
    """Around both passes of a layer, whose modules hold these stand-ins in place of their stacks."""
    token = _fetchers.set({stand_in.data_ptr(): fetch for stand_in, fetch in fetchers.items()})
    try:
        with torch.autograd.set_multithreading_enabled(False):  # autograd's own threads would not see `fetchers`
            yield
    finally:
        _fetchers.reset(token)


def fetcher_of(weights: Tensor) -> Fetch | None:
    """None unless these weights are a stand-in."""
    return (_fetchers.get() or {}).get(weights.data_ptr())
