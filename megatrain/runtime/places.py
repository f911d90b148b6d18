"""Which units get the places that a policy counts."""

from collections import defaultdict
from typing import NamedTuple

from megatrain.model.decoder import Decoder
from megatrain.model.units import Unit
from megatrain.planning.choices import spreads_disk, spreads_residents
from megatrain.planning.plan import Policy
from megatrain.planning.workload import Workload
from megatrain.state.layout import UPDATE_ONLY, Role


class Place(NamedTuple):
    resident: bool
    on_disk: tuple[Role, ...]
    is_too_large: bool = False  # to be on the compute device all at once


def places(decoder: Decoder, work: Workload, policy: Policy) -> dict[Unit, Place]:
    """The first units of `by_residence` are resident, and the last use the disk. Layers may then trade places."""
    units = decoder.by_residence
    placed = {
        unit: Place(
            len(units) - 1 - later < policy.resident_units,
            (UPDATE_ONLY if later < policy.optimizer_on_disk else ())
            + ((Role.WEIGHTS,) if later < policy.weights_on_disk else ())
            + ((Role.GRADIENT,) if later < max(policy.weights_on_disk, policy.gradients_on_disk) else ()),
            policy.expert_groups > 1 and bool(unit.stacks),
        )
        for later, unit in enumerate(reversed(units))
    }
    # Layers that are alike can swap places within the plan's memory.
    alike: dict[tuple[int, int, range], list[Unit]] = defaultdict(list)
    for layer in decoder.layers:
        alike[layer.size, layer.trained_size, layer.core].append(layer)
    for layers in alike.values():
        on_disk = [placed[layer] for layer in layers if placed[layer].on_disk]
        in_memory = [placed[layer] for layer in layers if not placed[layer].on_disk]
        if spreads_residents(work, policy):
            resident = [place for place in in_memory if place.resident]
            in_memory = _among(resident, in_memory[len(resident) :])
        in_order = _among(in_memory, on_disk) if spreads_disk(work, policy) else in_memory + on_disk
        placed |= zip(layers, in_order, strict=True)
    return placed


def _among(others: list[Place], spread: list[Place]) -> list[Place]:
    """Both lists in one, with those of `spread` at even distances and one of them last."""
    merged, count = list(others), len(others) + len(spread)
    for number, place in enumerate(spread, start=1):
        merged.insert(-(-number * count // len(spread)) - 1, place)
    return merged
