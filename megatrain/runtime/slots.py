"""A buffer on the compute device that one unit after another passes through."""

from collections import deque
from functools import partial

import torch
from torch import Tensor

from megatrain.hardware.ranks import Ranks
from megatrain.model.units import Unit
from megatrain.runtime.streams import Event, Streams
from megatrain.state.disk import DiskArray
from megatrain.state.unit_state import UnitState

_PIECES = 16  # of a download that the slot's next upload follows


class SlotMisuse(RuntimeError):
    """A fault in the engine: going on would compute with the wrong numbers, and nothing else would show it."""


class Slot:
    """A use lasts from `take` to `release`. Every write goes through the slot, and waits for the last use's reader."""

    def __init__(self, buffer: Tensor, streams: Streams) -> None:
        self.in_use = False
        self._buffer = buffer
        self._streams = streams
        self._filled: Event = None
        self._released: Event = None
        self._vacated: list[tuple[int, Event]] = []  # the ends of pieces that are free before `_released`, and when

    def take(self) -> None:
        if self.in_use:
            raise SlotMisuse("A slot was taken again before its last use was released.")
        self.in_use = True

    def upload(self, source: Tensor | DiskArray, *after: Event, name: str) -> None:
        self._require_use()
        start, size = 0, len(source)
        for stop, vacated in self._vacated:
            if isinstance(source, Tensor) and stop < size:
                self._streams.upload(self._buffer[start:stop], source[: stop - start], vacated, *after, name=name)
                start, source = stop, source[stop - start :]
        # Without `_released`, the upload would overwrite numbers that queued work has yet to read.
        self._filled = self._streams.upload(self._buffer[start:size], source, self._released, *after, name=name)
        self._released, self._vacated = None, []

    def gather(self, unit: Unit, state: UnitState, ranks: Ranks) -> None:
        """Upload this rank's part of the unit's weights, and get the other parts from their ranks."""
        self._require_use()
        streams, buffer = self._streams, self._buffer
        updated = streams.computed() if state.on_gpu else None  # or it would read weights that await their update
        for place, own in state.shard.stretches():
            source = state.weights.part(own) if isinstance(state.weights, DiskArray) else state.weights[own]
            arrived = streams.upload(buffer[place], source, self._released, updated, name=unit.name)
            start = place.start - ranks.index * len(source)
            gathering = partial(ranks.all_gather, buffer[start : start + ranks.count * len(source)])
            self._filled = streams.after_upload(gathering, arrived, f"all-gather of {unit.name}")
        self._released = None

    def for_compute(self, size: int) -> Tensor:
        """The buffer, for arithmetic that is queued from now on. It may read or write."""
        self._require_use()
        self._streams.compute_after(self._released)  # or it would overwrite numbers that are still being downloaded
        self._streams.compute_after(self._filled)  # or it would read the slot's previous unit
        self._filled = self._released = None
        return self._buffer[:size]

    def release(self, last_reader: Event) -> None:
        """`last_reader` fires when the last work that reads the buffer is done."""
        self._require_use()
        if last_reader is None and self._buffer.is_cuda:
            raise SlotMisuse("A slot was released without its last reader's event.")
        self.in_use, self._released, self._vacated = False, last_reader, []

    def write_back(self, target: Tensor | DiskArray, name: str) -> None:
        """Download what the arithmetic so far leaves in the buffer, and release the slot.

        It goes in pieces, so that the next upload can start behind the first one, and the link works both ways at once.
        """
        streams, source = self._streams, self.for_compute(len(target))
        computed, stop, vacated = streams.computed(), 0, []
        for piece in target.chunk(_PIECES) if isinstance(target, Tensor) else [target]:
            start, stop = stop, stop + len(piece)
            vacated.append((stop, streams.download(piece, source[start:stop], computed, name=name)))
        self.release(vacated.pop()[1])
        self._vacated = vacated

    def reset(self) -> None:
        """After a step that ended early. No stream may have work left."""
        self.in_use, self._filled, self._released, self._vacated = False, None, None, []

    def _require_use(self) -> None:
        if not self.in_use:
            raise SlotMisuse("A slot was used without being taken.")


def make_slots(count: int, size: int, dtype: torch.dtype, streams: Streams) -> list[Slot]:
    return [Slot(torch.empty(size, dtype=dtype, device=streams.device), streams) for _ in range(count)]


def take_next(slots: deque[Slot]) -> Slot:
    """They take turns."""
    slots.rotate(-1)
    slots[-1].take()
    return slots[-1]
