"""Encodes rows on all cores, in the order of the data."""

import itertools
import multiprocessing
import os
from collections import deque
from collections.abc import Iterator
from concurrent.futures import Future, ProcessPoolExecutor
from dataclasses import dataclass, field
from functools import partial
from typing import Any, ClassVar

import numpy as np

from megatrain.batch import check_vocabulary, count_targets
from megatrain.data.documents import Text
from megatrain.data.encoding import Encoder
from megatrain.data.pictures import Finder
from megatrain.data.rows import Chunk, Rows, Summary, identified
from megatrain.data.text_files import Place, Placed
from megatrain.data.token_rows import Encoded, Stretch
from megatrain.errors import InputError
from megatrain.hardware.machine import usable_cores

CHUNK_ROWS = 256
_CHUNK_CHARACTERS = 2**21  # a chunk ends near this size, so that few long rows are in memory at once

_Read = list[tuple[str, dict[str, Any]]]


@dataclass(frozen=True)
class Encoding:
    """Plain text is divided into rows of `text_len`. Any other row is cut to `seq_len`, or dropped if that leaves it
    nothing to teach.
    """

    encoder: Encoder
    seq_len: int
    vocabulary: int
    text_len: int | None = None  # by default `seq_len`
    finder: Finder = field(default_factory=Finder)

    rows_type: ClassVar[type[Rows]] = Rows  # reads what it writes

    def chunks(self, rows: Placed) -> Iterator[Chunk]:
        """The first chunk is encoded here, so that a small file starts no process, and the others inherit its work."""
        waiting = _in_chunks(rows)
        cores = usable_cores()
        yield from map(self.encode, itertools.islice(waiting, 1 if cores > 1 else None))
        running: deque[Future[Chunk]] = deque()
        with ProcessPoolExecutor(cores, multiprocessing.get_context("fork"), _adopt, (self,)) as pool:
            for chunk in waiting:
                running.append(pool.submit(_encode, chunk))
                if len(running) > 2 * cores:
                    yield running.popleft().result()
            while running:
                yield running.popleft().result()

    def encode(self, read: _Read) -> Chunk:
        chunk = Chunk([], [], Summary(sides=2 if self.encoder.pairs else 1))
        images: list[tuple[Stretch, ...]] = []
        for place, columns in read:
            find = partial(self.finder.find, part=place.part if isinstance(place, Place) else None)
            try:
                rows = self.encoder.encode(columns, self.seq_len, chunk.summary.findings, self.text_len, find)
                for row in rows:
                    check_vocabulary(row.input_ids, row.labels, self.vocabulary)
            except InputError as error:
                raise InputError(f"{place}: {error}").quoting(*error.quoted) from error
            is_document = bool(rows) and rows[0].stands_alone
            is_continued = isinstance(text := columns.get("text"), Text) and bool(text.before)
            chunk.summary.read += not is_continued
            chunk.summary.divided += is_document and len(rows) > 1 and not is_continued
            for example in [[row] for row in rows] if is_document else [rows]:
                self._add(example, chunk, images)
        return chunk._replace(images=images)

    def _add(self, example: list[Encoded], chunk: Chunk, images: list[tuple[Stretch, ...]]) -> None:
        summary, seq_len = chunk.summary, self.seq_len
        groups = [example[first : first + summary.sides] for first in range(0, len(example), summary.sides)]
        summary.dropped += not groups
        summary.split += len(groups) > 1
        for group in groups:
            kept = [row.cut(seq_len) for row in group]
            stored = [np.array([row.input_ids, row.labels], "<i4").tobytes() for row in kept]
            lengths = [len(row.input_ids) + row.further_tokens for row in group]
            beyond = sum(lengths) - (tokens := sum(len(row.input_ids) for row in kept))
            is_tie = len({identified(*row) for row in zip(stored, (row.images for row in kept), strict=True)}) < len(
                stored
            )
            summary.ties += is_tie
            # Encoding 2 kept ties, and cut at `text_len` too.
            summary.findings.revise(3, is_tie or (self.text_len and max(lengths) > self.text_len))
            is_dropped = is_tie or not all(count_targets(row.labels) for row in kept)
            for row, part in zip(group, kept, strict=True):
                summary.lost_pictures += [
                    image.picture for image in row.images[0 if is_dropped else len(part.images) :]
                ]
            if is_dropped:
                summary.dropped += 1
                summary.lost_tokens += sum(lengths) if beyond else 0
                continue
            summary.kept += 1
            summary.cut += beyond > 0
            summary.lost_tokens += beyond
            summary.tokens += tokens
            summary.images += sum(len(row.images) for row in kept)
            summary.image_tokens += sum(image.stop - image.start for row in kept for image in row.images)
            images.extend(row.images for row in kept)
            chunk.rows.extend(stored)
            chunk.examples.append(summary.examples)
        summary.examples += 1


def _in_chunks(rows: Placed) -> Iterator[_Read]:
    chunk: _Read = []
    characters = 0
    for row in rows:
        chunk.append(row)
        characters += _characters(row[1])
        if len(chunk) == CHUNK_ROWS or characters > _CHUNK_CHARACTERS:
            yield chunk
            chunk, characters = [], 0
    if chunk:
        yield chunk


def _characters(value: Any, depth: int = 6) -> int:
    if isinstance(value, Text):
        return len(value.text)
    if isinstance(value, list) and value and isinstance(value[0], int):
        return 8 * len(value)
    if isinstance(value, dict | list) and depth:
        return sum(_characters(item, depth - 1) for item in (value.values() if isinstance(value, dict) else value))
    return len(value) if isinstance(value, str | bytes) else 1


_adopted: list[Encoding] = []  # in a worker: what it inherited, which need not be picklable


def _adopt(encoding: Encoding) -> None:
    os.environ["TOKENIZERS_PARALLELISM"] = "false"  # the library's own threads do not survive a fork
    _adopted.append(encoding)


def _encode(chunk: _Read) -> Chunk:
    return _adopted[0].encode(chunk)
