"""The training step: units are the outer loop and micro-batches the inner one."""

from collections.abc import Callable, Iterator
from contextlib import nullcontext
from itertools import groupby
from typing import NamedTuple

from torch.profiler import record_function

from megatrain.engine.decoder import Decoder
from megatrain.engine.footprint import Policy
from megatrain.engine.gradients import Gradients, ignore
from megatrain.engine.passes import Bound, Flow, Passes
from megatrain.engine.slots import WeightSlots
from megatrain.engine.units import Unit
from megatrain.lanes import COMPUTE


class Visit(NamedTuple):
    """One stay of a unit on the compute device, and the pass that every micro-batch of the wave makes meanwhile."""

    unit: Unit
    run: Callable[[Flow, Bound], None]
    layer: int = -1
    yields_gradient: bool = False
    in_trip: bool = False  # a stretch of such visits is repeated for each part of the wave


def visits(decoder: Decoder, policy: Policy, passes: Passes) -> Iterator[Visit]:
    """One wave's way through the model and back."""
    layers = decoder.layers
    recomputed = range(len(layers) - policy.kept_layers)
    kept = range(len(recomputed), len(layers))
    blocks = [
        recomputed[first : first + policy.checkpoint_interval] for first in recomputed[:: policy.checkpoint_interval]
    ]

    # Forward. Only a block's first layer keeps its input, on the GPU or on the host.
    yield Visit(decoder.embedding, passes.embed)
    for block in blocks:
        keeping = passes.forward_offloading_input if block[0] < policy.offloaded_layers else passes.forward
        for layer in block:
            yield Visit(layers[layer], keeping if layer == block[0] else passes.forward_dropping_input, layer)

    # The round trip: through the layers that keep all their activations, to the loss, and back.
    for layer in kept:
        yield Visit(layers[layer], passes.forward_kept, layer, in_trip=True)
    yield Visit(decoder.head, passes.loss, yields_gradient=True, in_trip=True)
    for layer in reversed(kept):
        yield Visit(layers[layer], passes.backward_kept, layer, yields_gradient=True, in_trip=True)

    # Backward. A block first gets its other inputs back; then each layer is recomputed and differentiated.
    for block in reversed(blocks):
        for layer in block[:-1]:
            yield Visit(layers[layer], passes.forward, layer)
        for layer in reversed(block):
            yield Visit(layers[layer], passes.backward, layer, yields_gradient=True)
    yield Visit(decoder.embedding, passes.embed_backward, yields_gradient=True)


def evaluation_visits(decoder: Decoder, passes: Passes) -> Iterator[Visit]:
    yield Visit(decoder.embedding, passes.embed)
    for layer, unit in enumerate(decoder.layers):
        yield Visit(unit, passes.forward_dropping_input, layer)
    yield Visit(decoder.head, passes.loss_alone)


def counting_visits(decoder: Decoder, passes: Passes) -> Iterator[Visit]:
    """A router loss needs the whole batch's counts before any wave goes backward."""
    *leading, last, _ = evaluation_visits(decoder, passes)
    yield from (*leading, last._replace(run=passes.forward_to_nothing))


def in_groups(flows: list[Flow], most_tokens: int) -> list[list[Flow]]:
    """Consecutive micro-batches, as many to a group as fit and at least one."""
    groups: list[list[Flow]] = []
    room = 0
    for flow in flows:
        if flow.input_ids.numel() > room:
            groups.append([])
            room = most_tokens
        groups[-1].append(flow)
        room -= flow.input_ids.numel()
    return groups


def _stops(wave: list[Flow], route: list[Visit], trip_tokens: int) -> Iterator[tuple[Visit, list[Flow], bool]]:
    """Each visit with its micro-batches, and whether it is still to be repeated for others of the wave."""
    for in_trip, group in groupby(route, lambda visit: visit.in_trip):
        stretch = list(group)
        for flows in in_groups(wave, trip_tokens) if in_trip and trip_tokens else [wave]:
            yield from ((visit, flows, flows[-1] is not wave[-1]) for visit in stretch)


def run_step(
    waves: list[list[Flow]],
    route: list[Visit],
    slots: WeightSlots,
    gradients: Gradients,
    watch: Callable[[Visit], None] | None = None,
    trip_tokens: int = 0,
) -> None:
    """Leave the whole batch's gradient with every unit. Transfers overlap the arithmetic, since the route is known."""
    loans = slots.loans
    stops = [stop for wave in waves for stop in _stops(wave, route, trip_tokens)]
    slots.expect([visit.unit for visit, _, _ in stops])
    gradients.expect([visit.unit for visit in route if visit.yields_gradient] * len(waves))
    for visit, flows, repeats in stops:
        if watch:
            watch(visit)
        name = f"{visit.run.__name__}: {visit.unit.name}"
        if visit.yields_gradient:
            loans.turn()
        else:
            loans.end(visit.layer)
        lent = loans.arriving.get(visit.unit)
        with (
            record_function(name),
            # A gradient takes the place of the last one, which the update of every row must have read by then.
            slots.bound(visit.unit, whole=visit.yields_gradient) as parameters,
            slots.timeline.working(COMPUTE, name),
            gradients.collecting(visit.unit, lent, repeats) if visit.yields_gradient else nullcontext(ignore) as add,
        ):
            if visit.yields_gradient and visit.layer >= 0:
                loans.fetch(visit.layer)
            for flow in flows:
                visit.run(flow, Bound(visit.layer, parameters, add))
