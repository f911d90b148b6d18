"""The training step: units are the outer loop and micro-batches the inner one."""

from collections.abc import Callable, Iterator
from contextlib import nullcontext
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
    for layer in kept:
        yield Visit(layers[layer], passes.forward_kept, layer)

    yield Visit(decoder.head, passes.loss, yields_gradient=True)

    # Backward. A block first gets its other inputs back; then each layer is recomputed and differentiated.
    for layer in reversed(kept):
        yield Visit(layers[layer], passes.backward_kept, layer, yields_gradient=True)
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


def run_step(
    waves: list[list[Flow]],
    route: list[Visit],
    slots: WeightSlots,
    gradients: Gradients,
    watch: Callable[[Visit], None] | None = None,
) -> None:
    """Leave the whole batch's gradient with every unit. Transfers overlap the arithmetic, since the route is known."""
    loans = slots.loans
    slots.expect([visit.unit for visit in route] * len(waves))
    gradients.expect([visit.unit for visit in route if visit.yields_gradient] * len(waves))
    for wave in waves:
        for visit in route:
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
                gradients.collecting(visit.unit, lent) if visit.yields_gradient else nullcontext(ignore) as add,
            ):
                if visit.yields_gradient and visit.layer >= 0:
                    loans.fetch(visit.layer)
                for flow in wave:
                    visit.run(flow, Bound(visit.layer, parameters, add))
