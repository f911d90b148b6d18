"""Copies a model's state out and in, under its parameters' names and a little at a time.

A key is a kind and a name, such as "master/lm_head.weight". A piece of a flattened tensor adds "@" and where it starts.
"""

from collections.abc import Callable, Iterable, Iterator
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import Tensor

from megatrain.hardware.ranks import Ranks
from megatrain.model.units import Entry, Unit
from megatrain.state.layout import Role
from megatrain.state.unit_state import States, UnitState, chunks

Pieces = Iterable[tuple[int, Tensor]]  # of a flattened tensor, each with where it starts


class _Stored(NamedTuple):
    """One kind of state for one parameter. `here`, `get` and `put` count from the parameter's first element."""

    key: str
    shape: torch.Size
    here: range  # the elements that this rank holds
    get: Callable[[slice], Tensor]
    put: Callable[[int, Tensor], None]


def named_masters(
    states: States, dtype: torch.dtype | None, device: torch.device | str, ranks: Ranks, frozen: bool = True
) -> Iterator[tuple[str, Tensor]]:
    """Each parameter's master weights. Without a `dtype`, each has the type that an export takes it in."""
    for unit, state in states.items():
        for entry, (name, shape, here, offset) in zip(unit.entries, _parameters(unit, state), strict=True):
            if entry.frozen and not frozen:
                continue
            own_dtype = dtype or entry.saved_dtype(state.weights.dtype)
            stretch = (offset + here.start, offset + here.stop)
            yield name, _whole(state.master(*stretch, own_dtype, device), here, shape, ranks)


def fp32_parameters(unit: Unit, state: UnitState, device: torch.device, ranks: Ranks) -> dict[Entry, Tensor]:
    """The exact values of the parameters that stay in fp32 while the unit's other weights are bf16."""
    exact = {}
    for entry, unit_offset in unit.wider_than(state.weights.dtype):
        here, offset = state.shard.find(unit_offset, entry.placeholder.numel())
        own = state.queued_master(offset + here.start, offset + here.stop, device)
        exact[entry] = _whole(own, here, entry.placeholder.shape, ranks)
    return exact


def named_gradients(states: States, ranks: Ranks) -> Iterator[tuple[str, Tensor]]:
    for unit, state in states.items():
        for name, shape, here, offset in _parameters(unit, state)[: len(unit.trained)]:
            own = state.gradient[offset + here.start : offset + here.stop].to("cpu", torch.float32, copy=True)
            yield name, _whole(own, here, shape, ranks)


def _whole(own: Tensor, here: range, shape: torch.Size, ranks: Ranks) -> Tensor:
    """Join the ranks' parts by padding each with -0.0 and summing them. Adding -0.0 changes no bit."""
    if len(here) < shape.numel():
        own = torch.nn.functional.pad(own, (here.start, shape.numel() - here.stop), value=-0.0)
    return ranks.add_up(own).view(shape)


def state_parts(
    states: States, most_elements: int | None, on_host: bool = True, frozen: bool = True
) -> Iterator[dict[str, Tensor]]:
    """A part is one kind of a unit's state. With `most_elements`, it ends at that size, and bf16 weights stay bf16.

    Here and in the functions around it, `frozen` says whether frozen weights are included.
    """
    for unit, state in states.items():
        is_narrow = most_elements and state.layout.stochastic_rounding
        for kind in _kinds(unit, state, torch.bfloat16 if is_narrow else torch.float32, frozen, on_host):
            part: dict[str, Tensor] = {}
            for stored in kind:
                size = stored.shape.numel()
                for stretch in chunks(stored.here.start, stored.here.stop, most_elements or size):
                    values = stored.get(stretch).cpu() if on_host else stored.get(stretch)
                    is_whole = len(values) == size
                    part |= (
                        {stored.key: values.view(stored.shape)}
                        if is_whole
                        else {f"{stored.key}@{stretch.start}": values}
                    )
                    del values
                    if most_elements and sum(map(torch.numel, part.values())) >= most_elements:
                        yield part
                        part = {}
            if part:
                yield part


def load_parts(states: States, read: Callable[[str], Tensor | Pieces], frozen: bool = True) -> None:
    for unit, state in states.items():
        for stored in (stored for kind in _kinds(unit, state, torch.float32, frozen) for stored in kind):
            found, filled = read(stored.key), 0
            for start, values in [(0, found.flatten())] if isinstance(found, Tensor) else found:
                filled += len(values)
                first, end = max(start, stored.here.start), min(start + len(values), stored.here.stop)
                if first < end:
                    stored.put(first, values[first - start : end - start])
            if filled != stored.shape.numel():
                raise ValueError(f"{stored.key} has {filled:,} elements, and not {stored.shape.numel():,}.")


def _parameters(unit: Unit, state: UnitState) -> list[tuple[str, torch.Size, range, int]]:
    """For each parameter: its name, its shape, and the two results of `Shard.find`."""
    return [
        (entry.names[0], entry.placeholder.shape, *state.shard.find(offset, entry.placeholder.numel()))
        for entry, offset in zip(unit.entries, unit.offsets, strict=True)
    ]


def _kinds(
    unit: Unit, state: UnitState, master_dtype: torch.dtype, frozen: bool, on_host: bool = True
) -> Iterator[list[_Stored]]:
    def get_master(entry: Entry, offset: int, stretch: slice) -> Tensor:
        dtype = entry.dtype_under(state.weights.dtype) if entry.frozen else master_dtype  # a frozen one has no master
        device = state.weights.device if state.on_gpu and not on_host else "cpu"
        return state.master(offset + stretch.start, offset + stretch.stop, dtype, device)

    def put_master(offset: int, start: int, values: Tensor) -> None:
        state.set_master(values, offset + start)

    parameters = _parameters(unit, state)
    yield [
        _Stored(f"master/{name}", shape, here, partial(get_master, entry, offset), partial(put_master, offset))
        for entry, (name, shape, here, offset) in zip(unit.entries, parameters, strict=True)
        if frozen or not entry.frozen
    ]
    parameters = parameters[: len(unit.trained)]
    for array in state.layout.with_role(Role.OPTIMIZER):
        kind = []
        for name, shape, here, offset in parameters:
            own_shape = shape if array.group == 1 else torch.Size([array.stretch(0, shape.numel()).stop])
            groups = range(own_shape.numel())[array.stretch(here.start, here.stop)]
            kind.append(
                _within(f"{array.name}/{name}", own_shape, groups, state.arrays[array.name], offset // array.group)
            )
        yield kind
    yield [
        _within(f"{statistic}/{entry.names[0]}", values.shape, range(values.numel()), values.view(-1), 0)
        for entry, offset in zip(unit.trained, unit.offsets, strict=False)
        for statistic, values in state.statistics[offset].items()
    ]


def _within(key: str, shape: torch.Size, here: range, flat: Any, offset: int) -> _Stored:
    def get(stretch: slice) -> Tensor:
        return flat[offset + stretch.start : offset + stretch.stop]

    def put(start: int, values: Tensor) -> None:
        for stretch in chunks(0, len(values)):
            flat[offset + start + stretch.start : offset + start + stretch.stop] = values[stretch]

    return _Stored(key, shape, here, get, put)
