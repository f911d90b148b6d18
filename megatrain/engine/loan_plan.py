"""Chooses the units whose state the host lends to the GPU between two steps. Plain arithmetic, without PyTorch.

Backward frees GPU memory and leaves the link half idle, and the update that follows is short of host bandwidth. So
the first units' state comes over during backward, is updated at once, and goes home before activations need its place.
"""

import math
from collections.abc import Iterator
from itertools import accumulate
from typing import NamedTuple

from megatrain.engine.footprint import Policy, Rates, Workload, forward_flops, input_bytes, kept_layer_bytes, may_lend

EMBEDDING = -1  # its place among the layer numbers
LENDING_RATES = Rates(updates=3.8e9)  # what the engine plans loans for: between a slow host and a fast one
_LAYER_SPEED = 0.85  # of a whole compiled layer, against a matrix product


class Loan(NamedTuple):
    unit: int  # a layer, or EMBEDDING
    layer: int  # it lasts from this layer's backward pass to the end of its next forward pass


def plan_loans(work: Workload, policy: Policy, tokens: int, rates: Rates) -> list[Loan]:
    """For a step of `tokens`, in forward order: the fewest loans that hide the update, or else the most that fit."""
    if not may_lend(work, policy):
        return []
    lending = _Lending(work, policy, tokens, rates)
    layers = list(range(max(0, policy.resident_units - work.size.outer_units), len(work.size.layers)))
    if policy.resident_units:
        return [] if lending.hides_update([]) else lending.enough(layers)
    loans = lending.enough([EMBEDDING, *layers])
    if work.size.head is None or (loans and lending.hides_update(loans)):
        return loans
    return lending.enough(layers)  # most of an untied embedding's update is off the forward pass's path already


def spared_parameters(work: Workload, policy: Policy, rates: Rates, lends: bool) -> float:
    """Those whose update on the host a full step does not wait for: lent ones, and rows that it does not look up."""
    size, tokens = work.size, work.batch_size * work.seq_len
    lent = [loan.unit for loan in plan_loans(work, policy, tokens, rates)] if lends else []
    layers = sum(size.layers[unit] for unit in lent if unit != EMBEDDING)
    if EMBEDDING in lent:
        return layers + size.embedding
    if size.head is None or policy.resident_units or not work.overlaps_update:
        return layers
    return layers + size.embedding * math.exp(-tokens / size.vocabulary)  # for random tokens; text repeats more


class _Lending:
    def __init__(self, work: Workload, policy: Policy, tokens: int, rates: Rates) -> None:
        size, depth = work.size, len(work.size.layers)
        self._work, self._rates, self._depth = work, rates, depth
        self._sizes = {EMBEDDING: size.embedding, **dict(enumerate(size.layers))}
        self._streamed = size.streamed(policy.resident_units)[0]
        self._layer_seconds = tokens * forward_flops(size, work.seq_len) / depth / (_LAYER_SPEED * rates.flops)
        held = [input_bytes(work, policy)] * (depth - policy.kept_layers)
        held += [kept_layer_bytes(work, policy)] * policy.kept_layers
        resident_gradients = work.element_bytes * (size.streamed(0)[0] - self._streamed)
        # While a layer is worked on, the layers after it hold nothing.
        peak = sum(held)
        self._room = [peak - so_far - resident_gradients for so_far in accumulate(held)]

    def enough(self, units: list[int]) -> list[Loan]:
        loans: list[Loan] = []
        for count in range(1, len(units) + 1):
            more = list(self._earliest(units[:count]))[::-1]
            if len(more) < count or not self._moves_in_time(more):
                break
            loans = more
            if loans[-1].unit != EMBEDDING and self.hides_update(loans):  # or the first layer would be waited for
                break
        return loans

    def hides_update(self, loans: list[Loan]) -> bool:
        return self._update_seconds(loans) <= self._depth * self._layer_seconds

    def _update_seconds(self, loans: list[Loan]) -> float:
        return (self._streamed - sum(self._sizes[loan.unit] for loan in loans)) / self._rates.updates

    def _earliest(self, units: list[int]) -> Iterator[Loan]:
        """Last unit first, each as soon as backward has freed its memory."""
        lent, layer = 0, self._depth - 1
        for unit in reversed(units):
            lent += (self._work.state_bytes + self._work.element_bytes) * self._sizes[unit]
            while layer > unit and self._room[layer] < lent:
                layer -= 1
            if layer <= unit:
                return
            yield Loan(unit, layer)

    def _moves_in_time(self, loans: list[Loan]) -> bool:
        """Whether neither pass would wait for the link."""
        work, link = self._work, self._rates.link_bytes
        # Beside each layer's backward pass, one layer's weights arrive, and an even share of every loan.
        shares = sum(self._sizes[unit] / (layer + 1) for unit, layer in loans)
        arriving = work.element_bytes * work.size.largest_layer + (work.state_bytes - work.element_bytes) * shares
        returned = accumulate(work.state_bytes * self._sizes[loan.unit] / link for loan in loans)
        delay = max(0, self._update_seconds(loans) - self._depth * self._layer_seconds)
        return arriving / link <= 2 * self._layer_seconds and all(
            seconds <= delay + (loan.layer + 1) * self._layer_seconds
            for loan, seconds in zip(loans, returned, strict=True)
        )
