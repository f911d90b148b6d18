"""Puts the state of a whole model in its places."""

from collections import defaultdict
from collections.abc import Callable

import torch

from megatrain.hardware.ranks import Ranks
from megatrain.model.decoder import Decoder
from megatrain.model.units import Unit
from megatrain.model.weights import Weights
from megatrain.runtime.places import Place
from megatrain.state.disk import Disk
from megatrain.state.layout import Layout
from megatrain.state.shard import Shard
from megatrain.state.unit_state import States, UnitState

Statistics = Callable[[torch.Size], dict[str, tuple[int, ...]]]  # what a rule keeps for a tensor of some shape


def build_states(
    decoder: Decoder,
    source: Weights,
    layout: Layout,
    placed: dict[Unit, Place],
    device: torch.device,
    ranks: Ranks,
    disk: Disk | None = None,
    statistics: Statistics = lambda _: {},
    fold: int | None = None,
) -> States:
    filled_on = {unit: torch.device("cpu") if placed[unit].is_too_large else device for unit in decoder.units}
    sizes = {filled_on[unit]: unit.size for unit in sorted(decoder.units, key=lambda unit: unit.size)}  # the largest
    scratch = {own: torch.empty(size, dtype=torch.float32, device=own) for own, size in sizes.items()}
    states: States = {}
    alike: dict[int, list[Unit]] = defaultdict(list)  # layers by their size
    # Reading a unit's weights takes host memory too, so the units that will fill that memory come last.
    for unit in sorted(decoder.units, key=lambda unit: not (placed[unit].resident or placed[unit].on_disk)):
        if fold and unit in decoder.layers:
            alike[unit.size].append(unit)
            if len(alike[unit.size]) > fold:
                states[unit] = states[alike[unit.size][-1 - fold]]
                continue
        master = scratch[filled_on[unit]][: unit.size].zero_()
        source.fill(unit, master)
        resident, on_disk, _ = placed[unit]
        shard, size = Shard.of(unit, ranks), unit.size // ranks.count
        state = UnitState.allocate(size, layout, device, resident, disk, on_disk, len(shard.frozen))
        states[unit], state.shard = state, shard
        for entry, offset in unit.wider_than(decoder.dtype):
            here, start = shard.find(offset, entry.placeholder.numel())
            if entry.frozen and here:
                kept = torch.empty(len(here), dtype=torch.float32, pin_memory=device.type == "cuda")
                state.frozen_in_fp32[start + here.start] = kept
        for whole, own in shard.stretches():
            state.set_master(master[whole], own.start)
        for entry, offset in zip(unit.trained, unit.offsets, strict=False):
            shapes = statistics(entry.placeholder.shape)
            state.statistics[offset] = {
                name: torch.zeros(shape, dtype=torch.float32, device=device) for name, shape in shapes.items()
            }
    return {unit: states[unit] for unit in decoder.units}
