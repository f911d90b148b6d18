"""The rows of one step, and their division into padded or packed micro-batches."""

import hashlib
import math
import operator
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import numpy as np
from numpy.typing import NDArray

from megatrain.errors import InputError
from megatrain.settings import ROW_ALIGNMENT, Settings

IGNORED = -100
PADDING = 0  # the token that fills up short rows
Tokens = NDArray[np.int64]


@dataclass(frozen=True)
class Image:
    """One image of a row, which became the row's tokens from `start` up to `stop`."""

    start: int
    stop: int
    key: bytes  # equal only for equal pictures
    load: Callable[[], Mapping[str, Any]]  # what the model's image processor returns for this image alone


class Batch:
    """Unpadded rows of token ids, of any lengths.

    `labels` are unshifted, as in transformers, and -100 marks a position that is no target. Without them, every
    token after a row's first is a target. The loss is the mean over the targets, unless `weights` has a number for
    each target of each row. It is then the weighted sum of their negative log-probabilities.

    `groups` has a whole number for each row. A step's `loss` gets the rows that share a number in one call.
    The logits are divided by `temperature`, for the loss and for the log-probabilities.
    `images` has a list for each row, in the order of its tokens.
    """

    def __init__(
        self,
        input_ids: Iterable[Any],
        labels: Iterable[Any] | None = None,
        weights: Iterable[Any] | None = None,
        groups: Iterable[int] | None = None,
        temperature: float = 1,
        images: Iterable[Iterable[Image]] | None = None,
    ) -> None:
        if not (isinstance(temperature, int | float | np.floating) and 0 < temperature < math.inf):
            raise InputError(f"A batch's temperature must be a number above 0, not {temperature!r}.")
        self.temperature = float(temperature)
        self.input_ids = [_tokens(row) for row in input_ids]
        self.labels = self.input_ids if labels is None else [_tokens(row) for row in labels]
        self.lengths = [len(row) for row in self.input_ids]
        if self.lengths != [len(row) for row in self.labels]:
            raise InputError("labels must have the same rows and lengths as input_ids.")
        self.size = len(self.lengths)  # what `batch_size` limits. Rows that one row of data became may count as one
        self.tokens = sum(self.lengths)
        self.targets = sum(count_targets(row) for row in self.labels)
        self.weights = None if weights is None else _weights(list(weights), self.labels)
        self.groups = None if groups is None else _groups(groups, len(self.lengths))
        self.images = None if images is None else _images(images, self.lengths)

    @cached_property
    def contents(self) -> list[Tokens]:
        """Rows that begin alike here have the same activations there. An image's tokens hold a hash of its key."""
        if not self.images:
            return self.input_ids
        contents = [row.copy() for row in self.input_ids]
        for row, images in zip(contents, self.images, strict=True):
            for image in images:
                digest = hashlib.sha256(image.key + row[image.start : image.stop].tobytes()).digest()
                row[image.start : image.stop] = -1 - (int.from_bytes(digest[:8]) >> 1)
        return contents


@dataclass(frozen=True)
class MicroBatch:
    """Rows padded on the right. A causal model needs no mask for that: no real token can see the padding.

    Packed rows lie end to end in one line instead, and a row's first token is no target.
    """

    input_ids: Tokens
    labels: Tokens
    lengths: tuple[int, ...] = ()  # of the rows
    packed: bool = False
    rows: tuple[int, ...] = ()  # their places in the batch

    def real(self) -> NDArray[np.bool_]:
        """Which places hold a row's token, and not padding."""
        lines = [sum(self.lengths)] if self.packed else self.lengths
        return np.arange(self.input_ids.shape[1]) < np.array(lines)[:, None]


def count_targets(labels: Tokens) -> int:
    return int(np.count_nonzero(labels[1:] != IGNORED))


def check_vocabulary(input_ids: Tokens, labels: Tokens, vocabulary: int) -> None:
    for tokens in (input_ids, labels[labels != IGNORED]):
        outside = tokens[(tokens < 0) | (tokens >= vocabulary)]
        if outside.size:
            raise InputError(f"Token {outside[0]} is outside the model's vocabulary of {vocabulary:,} tokens.")


def split_for(
    batch: Batch,
    settings: Settings,
    full_rows: int,
    has_gpu: bool,
    most_tokens: int = 0,
    own: Sequence[int] | None = None,
    one_width: bool = False,
) -> list[MicroBatch]:
    """How every system splits a step, given the rows of `seq_len` tokens that it can compute at once.

    `most_tokens` sets a lower limit instead, and a row that is longer than that stands alone.
    With `own`, only those rows of the batch are taken. With `one_width`, all are padded to the batch's longest.
    """
    limits = {
        "most_rows": settings.micro_batch_size or settings.batch_size,
        "most_tokens": most_tokens or full_rows * settings.seq_len,
    }
    if settings.pack:
        return pack(batch, **limits, own=own)
    if one_width:
        width = max(batch.lengths)
        return split(batch, **limits, seq_len=width, align=width, own=own)
    return split(batch, **limits, seq_len=settings.seq_len, align=_alignment(has_gpu), own=own)


def pack(batch: Batch, *, most_rows: int, most_tokens: int, own: Sequence[int] | None = None) -> list[MicroBatch]:
    """Join rows into lines of about equal length, without padding, leaving out rows without a target."""
    own = range(len(batch.lengths)) if own is None else own
    useful = [row for row in own if count_targets(batch.labels[row])]
    tokens = sum(batch.lengths[row] for row in useful)
    # A line may end almost a row short of the limit. Allowing for that saves a last line of a few tokens.
    surely = max(most_tokens - max((batch.lengths[row] for row in own), default=0), 1)
    enough = (
        tokens / math.ceil(tokens / surely) if tokens > most_tokens and 4 * surely > 3 * most_tokens else most_tokens
    )
    groups: list[list[int]] = []
    filled = 0
    for row in useful:
        length = batch.lengths[row]
        if not groups or filled >= enough or len(groups[-1]) == most_rows or filled + length > most_tokens:
            groups.append([])
            filled = 0
        groups[-1].append(row)
        filled += length
    return [
        MicroBatch(
            np.concatenate([batch.input_ids[row] for row in rows])[None],
            np.concatenate([np.append(IGNORED, batch.labels[row][1:]) for row in rows])[None],
            tuple(batch.lengths[row] for row in rows),
            packed=True,
            rows=tuple(rows),
        )
        for rows in groups
    ]


def split(
    batch: Batch, *, most_rows: int, most_tokens: int, seq_len: int, align: int, own: Sequence[int] | None = None
) -> list[MicroBatch]:
    """Group rows of like length into micro-batches, leaving out rows without a target.

    Widths are rounded up to `align` tokens or, for long rows, to one of eight sizes between two powers of two.
    """

    own = range(len(batch.lengths)) if own is None else own
    useful = [row for row in own if count_targets(batch.labels[row])]
    useful.sort(key=lambda row: -batch.lengths[row])
    groups: list[tuple[int, list[int]]] = []
    for done, row in enumerate(useful):
        needed = _padded(batch.lengths[row], seq_len, align)
        if groups:
            width, rows = groups[-1]
            has_room = len(rows) < most_rows and (len(rows) + 1) * width <= most_tokens
            # One more micro-batch costs about as much as computing 8 * align tokens of padding.
            if has_room and (width - needed) * (len(useful) - done) <= 8 * align:
                rows.append(row)
                continue
        groups.append((needed, [row]))
    return [
        MicroBatch(
            _pad(batch.input_ids, rows, width, PADDING),
            _pad(batch.labels, rows, width, IGNORED),
            tuple(batch.lengths[row] for row in rows),
            rows=tuple(rows),
        )
        for width, rows in groups
    ]


def computed_length(length: int, settings: Settings, has_gpu: bool) -> int:
    """Of a row, with the padding that it gets at the least."""
    return length if settings.pack else _padded(length, settings.seq_len, _alignment(has_gpu))


def _alignment(has_gpu: bool) -> int:
    return ROW_ALIGNMENT if has_gpu else 4


def _padded(length: int, seq_len: int, align: int) -> int:
    unit = max(align, 2 ** (length.bit_length() - 4))
    return min(seq_len, -(-length // unit) * unit)


def _pad(source: list[Tokens], rows: list[int], width: int, filler: int) -> Tokens:
    padded = np.full((len(rows), width), filler, dtype=np.int64)
    for target, row in zip(padded, rows, strict=True):
        target[: len(source[row])] = source[row]
    return padded


def _tokens(row: Any) -> Tokens:
    tokens = np.asarray(row)
    if tokens.ndim != 1 or (tokens.size and tokens.dtype.kind not in "iu"):
        raise InputError("A batch is a list of rows, each a flat list of whole numbers.")
    return tokens.astype(np.int64)


def _weights(rows: list[Any], labels: list[Tokens]) -> list[NDArray[np.float32]]:
    if len(rows) != len(labels):
        raise InputError(f"weights has {len(rows):,} rows, but the batch has {len(labels):,}.")
    try:
        # A tensor may have a gradient, or lie on a GPU.
        weights = [np.array(row.tolist() if hasattr(row, "tolist") else row, dtype=np.float32) for row in rows]
    except (TypeError, ValueError) as error:
        raise InputError("weights must be a list of rows, each a flat list of numbers.") from error
    for number, (row, targets) in enumerate(zip(weights, map(count_targets, labels), strict=True), start=1):
        if row.shape != (targets,):
            raise InputError(f"Row {number} has {targets:,} targets, but its weights have the shape {list(row.shape)}.")
    return weights


def _groups(given: Any, rows: int) -> list[int]:
    try:
        groups = [operator.index(number) for number in given]
    except TypeError as error:
        raise InputError("groups must be a list of whole numbers, one for each row.") from error
    if len(groups) != rows:
        raise InputError(f"groups has {len(groups):,} numbers, but the batch has {rows:,} rows.")
    return groups


def _images(given: Iterable[Iterable[Image]], lengths: list[int]) -> list[list[Image]] | None:
    rows = [list(row) if isinstance(row, Iterable) else [row] for row in given]
    if len(rows) != len(lengths) or not all(isinstance(image, Image) for row in rows for image in row):
        raise InputError("images must hold a list of megatrain.Image for each row, which may be empty.")
    for number, (row, length) in enumerate(zip(rows, lengths, strict=True), start=1):
        edges = [0, *(edge for image in row for edge in (image.start, image.stop)), length]
        if edges != sorted(edges):
            raise InputError(f"The images of row {number} must lie within its {length:,} tokens, one after another.")
    return rows if any(rows) else None
