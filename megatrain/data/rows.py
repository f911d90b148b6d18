"""Encoded rows in a file, so that they leave the memory to the model.

The file holds each row's tokens and labels as int32, and then the references to its images as JSON, if it has any.
Three arrays of int64 follow: where each of those two parts ends, and the example and the digest of each row or pair.
Last come a summary as JSON and its length.

An example is what a holdout takes whole: a row of the data with all the rows that it makes, or one row of a document.
"""

import copy
import hashlib
import itertools
import json
import os
import weakref
from array import array
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import asdict, dataclass, field, replace
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from megatrain.batch import Batch, Image, Tokens
from megatrain.data.decoding import Load
from megatrain.data.findings import Findings
from megatrain.data.pictures import Picture
from megatrain.data.processor import Processor
from megatrain.data.token_rows import Stretch

# Goes up when the same data gives other tokens or targets, so that a checkpoint can tell that from other data.
# Encoding 1 searched for a reply's words, and read neither weights nor masks. Encoding 2 cut long text, among others.
ENCODING = 3

_COUNTS = (
    *("read", "examples", "kept", "cut", "dropped", "lost_tokens", "ties", "split", "divided"),
    *("tokens", "images", "image_tokens"),
)


@dataclass
class Summary:
    read: int = 0  # rows of the data
    examples: int = 0  # examples, including those that were dropped
    kept: int = 0  # rows to train on, of which one conversation or document may make several
    cut: int = 0
    dropped: int = 0
    lost_tokens: int = 0  # of the rows that were cut, or dropped for their length
    ties: int = 0  # of the dropped pairs, those whose sides are equal
    split: int = 0  # conversations that made several rows
    divided: int = 0  # documents that made several rows
    findings: Findings = field(default_factory=Findings)
    source_starts: list[int] = field(default_factory=list)  # with `data.weights`, each source's first example
    fingerprint: str = ""
    sides: int = 1  # 2 for preference pairs. The counts are then of pairs, and each is stored as two rows
    tokens: int = 0  # of the rows that were kept, as are the images and their tokens
    images: int = 0
    image_tokens: int = 0
    lost_pictures: list[Any] = field(default_factory=list)  # the fields of those that a cut or a drop took

    def counts(self) -> dict[str, int]:
        """The counts that a run's record holds."""
        return {name: getattr(self, name) for name in ("kept", "cut", "dropped", "lost_tokens")}

    def add(self, other: "Summary") -> None:
        self.source_starts += [self.examples + start for start in other.source_starts]
        self.lost_pictures += other.lost_pictures
        for count in _COUNTS:
            setattr(self, count, getattr(self, count) + getattr(other, count))
        self.sides = other.sides
        self.findings.add(other.findings)


class Chunk(NamedTuple):
    rows: list[bytes]
    examples: list[int]  # of each row or pair, counted from the chunk's first
    summary: Summary
    images: Sequence[Sequence[Stretch]] = ()  # of each row, or of none


def identified(stored: bytes, images: Sequence[Stretch]) -> bytes:
    """What tells a row from any other: its tokens, its labels and its pictures, wherever their files lie."""
    return stored + b"".join(bytes.fromhex(image.picture.digest) for image in images)


def write_rows(path: Path, chunks: Iterable[Chunk]) -> None:
    summary, ends, examples, digests = Summary(), array("q", [0]), array("q"), array("q")

    def written() -> Iterator[bytes]:
        for rows, numbers, counted, images in chunks:
            examples.extend(summary.examples + number for number in numbers)
            summary.add(counted)
            images = images or [() for _ in rows]
            identities = [*map(identified, rows, images)]
            for first in range(0, len(rows), counted.sides):
                digests.frombytes(hashlib.sha256(b"".join(identities[first : first + counted.sides])).digest()[:8])
            for stored, own in zip(rows, images, strict=True):
                ends.append(ends[-1] + file.write(stored))
                ends.append(ends[-1] + file.write(json.dumps(own).encode() if own else b""))
            yield from identities

    with path.open("wb") as file:
        summary.fingerprint = _fingerprint(written())
        for numbers in (ends, examples, digests):
            numbers.tofile(file)
        file.write(file.write(json.dumps(asdict(summary)).encode()).to_bytes(8))
        file.flush()
        os.fsync(file.fileno())


class Rows:
    """The rows or pairs of a file, or some of them. Raises ValueError if the file is not whole."""

    processor: Processor | None = None  # decodes the images of its batches

    def __init__(self, path: Path) -> None:
        self._file = path.open("rb", buffering=0)
        weakref.finalize(self, self._file.close)
        end = os.fstat(self._file.fileno()).st_size - 8
        start = end - int.from_bytes(self._read(max(end, 0), max(end, 0) + 8))
        if not 0 < start < end:
            raise ValueError(f"{path} is damaged")
        fields = json.loads(self._read(start, end))
        self.summary = Summary(**{**fields, "findings": Findings(**fields["findings"])})
        kept, sides = self.summary.kept, self.summary.sides
        count = kept * (2 * sides + 2) + 1
        numbers = np.memmap(self._file, np.int64, "r", start - 8 * count, (count,))
        ends, self.examples, self.digests = np.split(np.asarray(numbers), [count - 2 * kept, count - kept])
        if ends[-1] != start - 8 * count:
            raise ValueError(f"{path} is damaged")
        bounds = (ends[:-1:2], ends[1::2], ends[2::2])
        self._starts, self._ends, self._image_ends = (each.reshape(kept, sides) for each in bounds)
        self._whole: Rows | None = None  # of which this is a selection. It keeps the file open

    def __len__(self) -> int:
        return self.summary.kept

    @property
    def longest(self) -> int:
        return int((self._ends - self._starts).max(initial=0)) // 8

    @property
    def has_images(self) -> bool:
        return bool(self.summary.images and (self._image_ends > self._ends).any())

    def pictures_are_unchanged(self) -> bool:
        """Whether every file that the rows were made from is as it was."""
        held = self._images(np.flatnonzero((self._image_ends > self._ends).any(axis=1)))
        lost = (Picture(*fields) for fields in self.summary.lost_pictures)
        return all(
            each.is_unchanged for each in itertools.chain(lost, (image.picture for row in held for image in row))
        )

    def lengths(self) -> Tokens:
        """Each row's length in tokens. A pair's length is that of both sides together."""
        return (self._ends - self._starts).sum(axis=1) // 8

    def sources(self) -> Tokens:
        """With `data.weights`, the entry of `data.path` that each row comes from."""
        return np.searchsorted(self.summary.source_starts, self.examples, "right") - 1

    def take(self, indices: Iterable[int]) -> "Taken":
        indices = [*map(int, indices)]
        return Taken(self, indices, list(self._stored(indices)), list(self._images(indices)))

    def select(self, chosen: np.ndarray) -> "Rows":
        """The rows at which `chosen` is true. Only `kept` and the fingerprint of its summary are its own."""
        if chosen.all():
            return self
        part = copy.copy(self)
        part._whole = self
        part._starts, part._ends, part._image_ends = self._starts[chosen], self._ends[chosen], self._image_ends[chosen]
        part.examples, part.digests = self.examples[chosen], self.digests[chosen]
        kept = int(chosen.sum())
        identities = part._stored(range(kept))
        if part.has_images:
            identities = map(identified, identities, part._images(range(kept)))
        part.summary = replace(self.summary, kept=kept, fingerprint=_fingerprint(identities))
        return part

    def _stored(self, indices: Iterable[int]) -> Iterator[bytes]:
        for index in indices:
            yield from map(self._read, self._starts[index].tolist(), self._ends[index].tolist())

    def _images(self, indices: Iterable[int]) -> Iterator[list[Stretch]]:
        for index in indices:
            for start, end in zip(self._ends[index].tolist(), self._image_ends[index].tolist(), strict=True):
                stored = json.loads(self._read(start, end)) if end > start else []
                yield [Stretch(first, stop, Picture(*fields)) for first, stop, fields in stored]

    def _read(self, start: int, end: int) -> bytes:
        return os.pread(self._file.fileno(), end - start, start)


def _fingerprint(rows: Iterable[bytes]) -> str:
    digest = hashlib.sha256()
    for stored in rows:
        digest.update((len(stored) // 8).to_bytes(8) + stored)
    return digest.hexdigest()[:16]


class Taken(Batch):
    """A batch that knows where it lies in its `rows`."""

    def __init__(
        self, rows: Rows, indices: list[int], stored: list[bytes], images: Sequence[Sequence[Stretch]] = ()
    ) -> None:
        super().__init__(*unpack(stored), images=loadable(images, rows.processor))
        self.rows, self.indices = rows, indices
        self.data_id, self.data_size = rows.summary.fingerprint, len(rows)


def loadable(images: Sequence[Sequence[Stretch]], processor: Processor | None) -> list[list[Image]] | None:
    """The rows' images, as a batch takes them."""
    if not any(images):
        return None
    assert processor
    return [
        [Image(start, stop, bytes.fromhex(picture.digest), Load(picture, processor)) for start, stop, picture in row]
        for row in images
    ]


def unpack(stored: list[bytes]) -> tuple[list[Tokens], list[Tokens]]:
    """The rows' tokens, and their labels."""
    rows = [np.frombuffer(row, "<i4").reshape(2, -1) for row in stored]
    return [row[0] for row in rows], [row[1] for row in rows]
