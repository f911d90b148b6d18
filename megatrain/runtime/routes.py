"""A route is a list of visits. Units are the outer loop and micro-batches the inner one."""

from collections.abc import Callable, Iterator, Sequence
from enum import Enum, auto
from itertools import chain, groupby
from typing import Any, NamedTuple

from torch import nn

from megatrain.model.decoder import Decoder
from megatrain.model.units import Unit
from megatrain.runtime.gradients import Add


class Graph(Enum):
    """What a visit does with an autograd graph that outlives it. Such a graph points into the unit's slot."""

    NONE = auto()
    SAVES = auto()
    USES = auto()


class Bound(NamedTuple):
    """The unit that is on the compute device."""

    layer: int
    parameters: list[nn.Parameter]  # those that train
    add: Add  # takes their gradients
    address: int = 0  # of its weights


class Group(NamedTuple):
    """Micro-batches that reach the head together. Each has a method `release`, which is called after its last pass."""

    micro_batches: list[Any]
    rows: Sequence[int] = ()  # of the batch, if the head needs them. A row without a target is in no micro-batch


class Visit(NamedTuple):
    """One stay of a unit on the compute device, and the pass that each micro-batch makes meanwhile."""

    unit: Unit
    run: Callable[[Any, Bound], None]
    layer: int = -1
    is_backward: bool = False
    depth_first: bool = False  # a stretch of such visits is repeated for one group after another
    graph: Graph = Graph.NONE
    in_slices: bool = False  # a micro-batch may go through the unit in several parts
    begin: Callable[[Group, Bound], None] = lambda *_: None  # runs first, even on a rank that has no micro-batch

    @property
    def yields_gradient(self) -> bool:
        return self.is_backward and bool(self.unit.trained)


def visit_words(visit: Visit, decoder: Decoder, teacher: Decoder | None) -> str | None:
    """Where a step is, for whoever watches it."""
    if teacher and visit.unit in teacher.layers:
        return f"the teacher, layer {visit.layer + 1} of {len(teacher.layers)}"
    if decoder.tower and visit.unit in decoder.tower.units:
        return "the vision tower"
    if visit.layer < 0:
        return None
    return f"{'backward' if visit.is_backward else 'forward'}, layer {visit.layer + 1} of {len(decoder.layers)}"


def unrolled(route: Sequence[Visit], groups: list[Group]) -> Iterator[tuple[Visit, Group, bool]]:
    """Each visit with its micro-batches, and whether it is still to be repeated for others."""
    whole = Group(*(list(chain(*parts)) for parts in zip(*groups, strict=True)))
    for depth_first, same in groupby(route, lambda visit: visit.depth_first):
        stretch, turns = list(same), groups if depth_first else [whole]
        for number, group in enumerate(turns, start=1):
            yield from ((visit, group, number < len(turns)) for visit in stretch)
