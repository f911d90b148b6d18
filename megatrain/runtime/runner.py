"""The training step: units are the outer loop and micro-batches the inner one."""

from collections.abc import Callable, Iterator
from contextlib import nullcontext
from itertools import groupby
from typing import NamedTuple

from torch.profiler import record_function

from megatrain.hardware.lanes import COMPUTE
from megatrain.hardware.ranks import Ranks
from megatrain.hardware.timeline import Timeline
from megatrain.model.decoder import Decoder
from megatrain.model.units import Unit
from megatrain.planning.plan import Policy
from megatrain.programs.passes import Bound, InFlight, Passes
from megatrain.runtime.gradients import Gradients, ignore
from megatrain.runtime.prefetch import Prefetcher


class Visit(NamedTuple):
    """One stay of a unit on the compute device, and the pass that each micro-batch makes meanwhile."""

    unit: Unit
    run: Callable[[InFlight, Bound], None]
    layer: int = -1
    is_backward: bool = False
    depth_first: bool = False  # a stretch of such visits is repeated for one group of micro-batches after another
    begin: Callable[[], None] = lambda: None  # runs first, even on a rank that has no micro-batch

    @property
    def yields_gradient(self) -> bool:
        return self.is_backward and bool(self.unit.trained)


def visits(decoder: Decoder, policy: Policy, passes: Passes) -> Iterator[Visit]:
    """One gradient accumulation step: through the model, and back as far as anything trains."""
    layers = decoder.layers
    checkpointed = range(decoder.lowest_trained, len(layers) - policy.uncheckpointed_layers)
    uncheckpointed = range(checkpointed.stop, len(layers))
    interval, offloaded = policy.checkpoint_interval, checkpointed[: policy.offloaded_layers]
    blocks = [checkpointed[first : first + interval] for first in range(0, len(checkpointed), interval)]

    # Forward. Only a block's first layer saves its input, on the GPU or on the host.
    yield Visit(decoder.embedding, passes.embed)
    for layer in range(decoder.lowest_trained):
        yield Visit(layers[layer], passes.forward_dropping_input, layer)
    for block in blocks:
        saving = passes.forward_offloading_input if block[0] in offloaded else passes.forward
        for layer in block:
            yield Visit(layers[layer], saving if layer == block[0] else passes.forward_dropping_input, layer)

    # Through the layers that save all their activations, to the loss, and back.
    for layer in uncheckpointed:
        yield Visit(layers[layer], passes.forward_saving, layer, depth_first=True)
    yield Visit(decoder.head, passes.loss, is_backward=True, depth_first=True, begin=passes.end_counting)
    for layer in reversed(uncheckpointed):
        yield Visit(layers[layer], passes.backward_from_saved, layer, is_backward=True, depth_first=True)

    # Backward. A block first gets its other inputs back; then each layer is recomputed and differentiated.
    for block in reversed(blocks):
        for layer in block[:-1]:
            yield Visit(layers[layer], passes.forward, layer)
        for layer in reversed(block):
            yield Visit(layers[layer], passes.backward, layer, is_backward=True)
    if decoder.embedding_trains:
        yield Visit(decoder.embedding, passes.embed_backward, is_backward=True)


def evaluation_visits(decoder: Decoder, passes: Passes) -> Iterator[Visit]:
    yield from counting_visits(decoder, passes)
    yield Visit(decoder.head, passes.loss_alone)


def counting_visits(decoder: Decoder, passes: Passes) -> Iterator[Visit]:
    """A router loss needs the whole batch's counts before any part of the batch goes backward."""
    yield Visit(decoder.embedding, passes.embed)
    for layer, unit in enumerate(decoder.layers):
        yield Visit(unit, passes.forward_dropping_input, layer)


def in_groups(micro_batches: list[InFlight], most_tokens: int) -> list[list[InFlight]]:
    """Consecutive micro-batches, as many to a group as fit and at least one."""
    groups: list[list[InFlight]] = []
    room = 0
    for micro in micro_batches:
        if micro.input_ids.numel() > room:
            groups.append([])
            room = most_tokens
        groups[-1].append(micro)
        room -= micro.input_ids.numel()
    return groups


class Runner(NamedTuple):
    prefetcher: Prefetcher
    gradients: Gradients
    timeline: Timeline
    ranks: Ranks
    watch: Callable[[Visit], None]

    def run(self, accumulation_steps: list[list[InFlight]], route: list[Visit], depth_first_tokens: int = 0) -> None:
        """Leave the whole batch's gradient with every unit. The route is known, so transfers overlap the arithmetic."""
        order = [each for step in accumulation_steps for each in self._unrolled(step, route, depth_first_tokens)]
        self.prefetcher.expect([visit.unit for visit, _, _ in order])
        self.gradients.expect([visit.unit for visit in route if visit.yields_gradient] * len(accumulation_steps))
        for visit, micro_batches, repeats in order:
            self.watch(visit)
            visit.begin()
            name = f"{visit.run.__name__}: {visit.unit.name}"
            with (
                record_function(name),
                # A gradient takes the place of the last one, which the update of every row must have read by then.
                self.prefetcher.bound(visit.unit, whole=visit.yields_gradient) as parameters,
                self.timeline.working(COMPUTE, name),
                self.gradients.collecting(visit.unit, repeats) if visit.yields_gradient else nullcontext(ignore) as add,
            ):
                for micro in micro_batches:
                    visit.run(micro, Bound(visit.layer, parameters, add))
                    if visit is route[-1]:
                        micro.release()
        self.gradients.finish()

    def _unrolled(
        self, micro_batches: list[InFlight], route: list[Visit], depth_first_tokens: int
    ) -> Iterator[tuple[Visit, list[InFlight], bool]]:
        """Each visit with its micro-batches, and whether it is still to be repeated for others."""
        for depth_first, same in groupby(route, lambda visit: visit.depth_first):
            stretch, groups = list(same), [micro_batches]
            if depth_first and depth_first_tokens:
                groups = self.ranks.evened(in_groups(micro_batches, depth_first_tokens))
            yield from ((visit, group, group is not groups[-1]) for group in groups for visit in stretch)
