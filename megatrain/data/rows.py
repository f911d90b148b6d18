"""Encoded rows in a file, so that they leave the memory to the model.

The file holds each row's tokens and labels as int32, then where each row ends, then a summary as JSON and its length.
"""

import hashlib
import json
import os
import weakref
from array import array
from collections.abc import Iterable
from dataclasses import asdict, dataclass, field
from pathlib import Path

import numpy as np

from megatrain.batch import Batch, Tokens
from megatrain.data.findings import Findings

# Goes up when the same data gives other tokens or targets, so that a checkpoint can tell that from other data.
# Encoding 1 searched for a reply's words, and read neither weights nor masks.
ENCODING = 2


@dataclass
class Summary:
    read: int = 0  # rows of the data
    kept: int = 0  # rows to train on, of which one conversation may make several
    cut: int = 0
    dropped: int = 0
    split: int = 0  # conversations that made several rows
    findings: Findings = field(default_factory=Findings)
    fingerprint: str = ""
    sides: int = 1  # 2 for preference pairs. The counts are then of pairs, and each is stored as two rows

    def counts(self) -> dict[str, int]:
        """For a record."""
        return {name: getattr(self, name) for name in ("kept", "cut", "dropped")}

    def add(self, other: "Summary") -> None:
        for count in ("read", "kept", "cut", "dropped", "split"):
            setattr(self, count, getattr(self, count) + getattr(other, count))
        self.sides = other.sides
        self.findings.add(other.findings)


Chunk = tuple[list[bytes], Summary]


def write_rows(path: Path, chunks: Iterable[Chunk]) -> None:
    summary, ends, digest = Summary(), array("q", [0]), hashlib.sha256()
    with path.open("wb") as file:
        for rows, counted in chunks:
            summary.add(counted)
            for stored in rows:
                file.write(stored)
                digest.update((len(stored) // 8).to_bytes(8) + stored)
                ends.append(ends[-1] + len(stored))
        summary.fingerprint = digest.hexdigest()[:16]
        ends.tofile(file)
        file.write(file.write(json.dumps(asdict(summary)).encode()).to_bytes(8))
        file.flush()
        os.fsync(file.fileno())


class Rows:
    """Raises ValueError if the file is not whole."""

    def __init__(self, path: Path) -> None:
        self._file = os.open(path, os.O_RDONLY)
        weakref.finalize(self, os.close, self._file)
        end = os.fstat(self._file).st_size - 8
        start = end - int.from_bytes(os.pread(self._file, 8, max(end, 0)))
        if not 0 < start < end:
            raise ValueError(f"{path} is damaged")
        fields = json.loads(os.pread(self._file, end - start, start))
        self.summary = Summary(**{**fields, "findings": Findings(**fields["findings"])})
        count = self.summary.kept * self.summary.sides + 1
        self._ends = np.fromfile(path, np.int64, count, offset=start - 8 * count)
        if self._ends[-1] != start - 8 * count:
            raise ValueError(f"{path} is damaged")
        self.longest = int(np.diff(self._ends).max(initial=0)) // 8

    def __len__(self) -> int:
        return self.summary.kept

    def lengths(self) -> Tokens:
        """Of a pair, both sides together."""
        return np.diff(self._ends[:: self.summary.sides]) // 8

    def take(self, indices: Iterable[int]) -> "Taken":
        indices, sides = [*map(int, indices)], self.summary.sides
        places = (index * sides + side for index in indices for side in range(sides))
        spans = (self._ends[place : place + 2] for place in places)
        return Taken(self, indices, [os.pread(self._file, end - start, start) for start, end in spans])


class Taken(Batch):
    """A batch that knows where it lies in its `rows`."""

    def __init__(self, rows: Rows, indices: list[int], stored: list[bytes]) -> None:
        super().__init__(*unpack(stored))
        self.rows, self.indices = rows, indices


def unpack(stored: list[bytes]) -> tuple[list[Tokens], list[Tokens]]:
    """The rows' tokens, and their labels."""
    rows = [np.frombuffer(row, "<i4").reshape(2, -1) for row in stored]
    return [row[0] for row in rows], [row[1] for row in rows]
