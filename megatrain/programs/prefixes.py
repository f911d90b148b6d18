"""Finds the tokens that rows begin with in common, and lays the rows out so that those are computed once.

In a causal model, equal beginnings have equal activations. Sorted by their tokens, rows form a tree in depth-first
order: each shares most with the row before it, and adds the rest.
"""

from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from itertools import pairwise
from typing import NamedTuple

import numpy as np

from megatrain.batch import IGNORED, Batch, Tokens, count_targets

_FULLEST_CUT = 0.75  # of a line. From there on, it ends wherever the next line has least to repeat


class Line(NamedTuple):
    """One micro-batch. A target is a row's own, so one token may predict several."""

    rows: tuple[int, ...]  # their numbers in the batch
    input_ids: Tokens  # (tokens,)
    position_ids: Tokens  # (tokens,): each one's place in its rows
    places: list[Tokens]  # for each row, where its tokens lie in the line
    added: list[int]  # for each row, how many of its last tokens it adds
    positions: Tokens  # (distinct targets,): the token that predicts each
    targets: Tokens  # (distinct targets,)
    merged: Tokens  # (targets,): for each target of each row in turn, which of the distinct ones it is


@dataclass(frozen=True)
class Tree:
    batch: Batch
    rows: list[int]
    shared: list[int]  # how many first tokens each row has in common with the one before

    @classmethod
    def of(cls, batch: Batch, rows: Iterable[int] | None = None) -> "Tree":
        """Without the rows that have no target."""
        rows = range(len(batch.lengths)) if rows is None else rows
        useful = [row for row in rows if count_targets(batch.labels[row])]
        useful.sort(key=lambda row: batch.contents[row].tobytes())
        pairs = pairwise(batch.contents[row] for row in useful)
        return cls(batch, useful, [0, *(common_length(*pair) for pair in pairs)][: len(useful)])

    @property
    def row_tokens(self) -> int:
        return sum(self.batch.lengths[row] for row in self.rows)

    @property
    def tokens(self) -> int:
        """Those that are computed, if all rows fit one line."""
        return self.row_tokens - sum(self.shared)

    def part(self, index: int, count: int) -> list[int]:
        """One of `count` stretches of neighbouring rows, which add about equally many tokens."""
        added = np.array([self.batch.lengths[row] for row in self.rows]) - self.shared
        owners = np.minimum((added.cumsum() - added / 2) * count // max(1, self.tokens), count - 1)
        return [row for row, owner in zip(self.rows, owners, strict=True) if owner == index]

    def lines(self, most_tokens: int, most_rows: int | None = None) -> Iterator[Line]:
        """Each line holds its rows whole, so it repeats what its first row shares with the line before."""
        lengths, count, first = [self.batch.lengths[row] for row in self.rows], len(self.rows), 0
        while first < count:
            end, tokens, cut = first + 1, lengths[first], None
            while end < count:
                if tokens >= _FULLEST_CUT * most_tokens and (cut is None or self.shared[end] <= self.shared[cut]):
                    cut = end
                tokens += lengths[end] - self.shared[end]
                if tokens > most_tokens or end - first == most_rows:
                    end = cut or end
                    break
                end += 1
            yield self._line(first, end)
            first = end

    def _line(self, first: int, end: int) -> Line:
        batch, rows, shared = self.batch, self.rows[first:end], [0, *self.shared[first + 1 : end]]
        added = [batch.lengths[row] - common for row, common in zip(rows, shared, strict=True)]
        places, pairs = [np.zeros(0, dtype=np.int64)], []
        for row, common, start, count in zip(rows, shared, np.cumsum([0, *added]), added, strict=False):
            places.append(np.concatenate([places[-1][:common], np.arange(start, start + count)]))
            following = batch.labels[row][1:]
            pairs.append((places[-1][:-1] << 32 | following)[following != IGNORED])
        distinct, merged = np.unique(np.concatenate(pairs), return_inverse=True)
        return Line(
            tuple(rows),
            np.concatenate([batch.input_ids[row][common:] for row, common in zip(rows, shared, strict=True)]),
            np.concatenate([np.arange(common, batch.lengths[row]) for row, common in zip(rows, shared, strict=True)]),
            places[1:],
            added,
            distinct >> 32,
            distinct & 0xFFFFFFFF,
            merged,
        )


def common_length(first: Tokens, second: Tokens) -> int:
    length = min(len(first), len(second))
    differs = first[:length] != second[:length]
    return int(differs.argmax()) if differs.any() else length
