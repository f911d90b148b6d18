"""The part of a unit that one rank holds: one Nth of what trains, and after it one Nth of what is frozen."""

from typing import NamedTuple

from megatrain.hardware.ranks import Ranks
from megatrain.model.units import Unit


class Shard(NamedTuple):
    """Both ranges are indices into the whole unit."""

    trained: range
    frozen: range

    @classmethod
    def of(cls, unit: Unit, ranks: Ranks) -> "Shard":
        def part(start: int, stop: int) -> range:
            size = (stop - start) // ranks.count
            return range(start + ranks.index * size, start + (ranks.index + 1) * size)

        return cls(part(0, unit.trained_size), part(unit.trained_size, unit.size))

    def stretches(self) -> list[tuple[slice, slice]]:
        """For the trained part and the frozen part: its slice of the unit, and its slice of this rank's arrays."""
        parts = ((self.trained, 0), (self.frozen, len(self.trained)))
        return [(slice(part.start, part.stop), slice(start, start + len(part))) for part, start in parts if part]

    def find(self, offset: int, size: int) -> tuple[range, int]:
        """Which of a parameter's elements this rank holds, and the index that element 0 would have in its arrays."""
        for whole, own in self.stretches():
            if here := range(max(0, whole.start - offset), min(size, whole.stop - offset)):
                return here, offset - whole.start + own.start
        return range(0), 0
