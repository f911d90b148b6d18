"""Which units get the places that a policy counts."""

from collections import defaultdict
from typing import NamedTuple

from megatrain.model.decoder import Decoder
from megatrain.model.units import Unit
from megatrain.planning.choices import spreads_disk
from megatrain.planning.plan import Policy
from megatrain.planning.workload import Workload
from megatrain.state.layout import STREAMED, UPDATE_ONLY, Role


class Place(NamedTuple):
    resident: bool
    on_disk: tuple[Role, ...]


def places(decoder: Decoder, work: Workload, policy: Policy) -> dict[Unit, Place]:
    """The first units of `by_residence` are resident, and the last use the disk."""
    units = decoder.by_residence
    placed = {
        unit: Place(
            len(units) - 1 - later < policy.resident_units,
            UPDATE_ONLY * (later < policy.optimizer_on_disk) + STREAMED * (later < policy.weights_on_disk),
        )
        for later, unit in enumerate(reversed(units))
    }
    if spreads_disk(work, policy):
        alike: dict[tuple[int, int], list[Unit]] = defaultdict(list)  # these can swap places within the plan's memory
        for layer in decoder.layers:
            alike[layer.size, layer.trained_size].append(layer)
        for layers in alike.values():
            placed |= zip(layers, _spread([placed[layer] for layer in layers]), strict=True)
    return placed


def _spread(in_order: list[Place]) -> list[Place]:
    """With those on disk at even distances, so that the disk can work throughout the backward pass."""
    on_disk = [place for place in in_order if place.on_disk]
    spread = [place for place in in_order if not place.on_disk]
    for number, place in enumerate(on_disk, start=1):
        spread.insert(-(-number * len(in_order) // len(on_disk)) - 1, place)
    return spread
