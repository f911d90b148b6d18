"""Where a run's batches come from. A step's batch depends only on the seed and the step's number."""

import math
from typing import Protocol

import numpy as np

from megatrain.batch import IGNORED, Batch, Tokens
from megatrain.config.schema import AGENT_OPENING_TOKENS
from megatrain.data.rows import Rows, Taken
from megatrain.errors import InputError

_CHAT_MEDIAN, _CHAT_SIGMA, _CHAT_SHORTEST, _CHAT_TARGETS = 600, 0.8, 32, 0.6


class Source(Protocol):
    steps_per_epoch: int

    @property
    def is_uneven(self) -> bool:
        """Whether its rows differ in length."""

    def batch(self, step: int) -> Batch: ...

    def step_tokens(self, steps: int) -> Tokens:
        """The tokens of each step from the first on. It may go beyond `steps`, or in a very long run end before."""

    def most_tokens(self, steps: int) -> int:
        """The most tokens in any of the first `steps` steps. An underestimate is safe, since a larger step runs too."""


class RandomTokens:
    """Uniform random tokens, for measuring speed. Rows are full, or have the lengths and the targets of `chat`.

    Those of `agent` all open with the same tokens, which are no targets, and then go on as those of `chat` do.
    """

    steps_per_epoch = 1

    def __init__(self, vocabulary: int, batch_size: int, seq_len: int, seed: int, lengths: str = "full") -> None:
        self.is_uneven = lengths != "full"
        self._vocabulary, self._batch_size, self._seed = vocabulary, batch_size, seed
        opening = AGENT_OPENING_TOKENS if lengths == "agent" else 0
        self._opening = np.random.default_rng([seed, 0, 2]).integers(vocabulary, size=opening)
        self._own_tokens = seq_len - opening  # the most that follow the opening
        if opening and self._own_tokens < _CHAT_SHORTEST:
            raise InputError(f"data.lengths=agent needs rows of at least {opening + _CHAT_SHORTEST:,} tokens.")

    def batch(self, step: int) -> Batch:
        random, lengths = np.random.default_rng([self._seed, step]), self._lengths(step)
        rows = np.split(random.integers(self._vocabulary, size=lengths.sum()), lengths.cumsum()[:-1])
        if not self.is_uneven:
            return Batch(rows)
        rows = [np.concatenate([self._opening, row]) for row in rows]
        prompts = len(self._opening) + lengths - np.round(_CHAT_TARGETS * lengths)
        return Batch(
            rows, [np.where(np.arange(len(row)) < n, IGNORED, row) for row, n in zip(rows, prompts, strict=True)]
        )

    def step_tokens(self, steps: int) -> Tokens:
        ahead = range(min(steps, 1 + 2**20 // self._batch_size, 10_000))
        return self._batch_size * len(self._opening) + np.array([self._lengths(step).sum() for step in ahead])

    def most_tokens(self, steps: int) -> int:
        return int(self.step_tokens(steps).max())

    def _lengths(self, step: int) -> Tokens:
        if not self.is_uneven:
            return np.full(self._batch_size, self._own_tokens)
        drawn = np.random.default_rng([self._seed, step, 1]).lognormal(
            math.log(_CHAT_MEDIAN), _CHAT_SIGMA, self._batch_size
        )
        return drawn.round().clip(_CHAT_SHORTEST, self._own_tokens).astype(np.int64)


class Epochs:
    """Goes through the rows again and again. An epoch's short last batch is a step of its own.

    With `keeps_together`, the rows that one conversation became are in one step, which lets them share their prefix. A
    step may then have fewer than `batch_size` rows.
    """

    def __init__(self, rows: Rows, batch_size: int, shuffle: bool, seed: int, keeps_together: bool = True) -> None:
        self.is_uneven = bool(np.ptp(rows.lengths()))
        self._rows, self._shuffle, self._seed = rows, shuffle, seed
        self._firsts, self._sizes = bundle_starts(rows.examples if keeps_together else np.arange(len(rows)), batch_size)
        # Every epoch has bundles of the same sizes in the same places, and so as many steps.
        self._slot_sizes = self._sizes[self._permutation(0)]
        self._starts = step_starts(self._slot_sizes, batch_size)
        self.steps_per_epoch = len(self._starts) - 1
        self._epoch, self._order = -1, np.arange(len(rows))

    def batch(self, step: int) -> Taken:
        epoch, index = divmod(step, self.steps_per_epoch)
        return self._rows.take(self._ordered(epoch)[self._starts[index] : self._starts[index + 1]])

    def step_tokens(self, steps: int) -> Tokens:
        lengths, epochs = self._rows.lengths(), range(min(math.ceil(steps / self.steps_per_epoch), 1000))
        return np.concatenate([np.add.reduceat(lengths[self._ordered(epoch)], self._starts[:-1]) for epoch in epochs])

    def most_tokens(self, steps: int) -> int:
        return int(self.step_tokens(steps).max())

    def _permutation(self, epoch: int) -> Tokens:
        count = len(self._sizes)
        return np.random.default_rng([self._seed, epoch]).permutation(count) if self._shuffle else np.arange(count)

    def _ordered(self, epoch: int) -> Tokens:
        if self._shuffle and epoch != self._epoch:
            drawn, sizes = self._permutation(epoch), self._slot_sizes
            bundles = np.empty_like(drawn)
            bundles[sizes.argsort(kind="stable")] = drawn[self._sizes[drawn].argsort(kind="stable")]
            self._epoch, self._order = epoch, rows_of_bundles(self._firsts[bundles], sizes)
        return self._order


def bundle_starts(examples: Tokens, batch_size: int) -> tuple[Tokens, Tokens]:
    """A bundle is some consecutive rows of one example that stay in one step. Returns each one's first row and size."""
    firsts = np.flatnonzero((np.arange(len(examples)) - np.searchsorted(examples, examples)) % batch_size == 0)
    return firsts, np.diff(firsts, append=len(examples))


def step_starts(sizes: Tokens, batch_size: int) -> list[int]:
    """Each step takes as many of the next bundles as fit. Returns the rows before each step, and then all of them."""
    ends, starts = sizes.cumsum(), [0]
    while starts[-1] < ends[-1]:
        starts.append(int(ends[np.searchsorted(ends, starts[-1] + batch_size, "right") - 1]))
    return starts


def rows_of_bundles(firsts: Tokens, sizes: Tokens) -> Tokens:
    return np.arange(sizes.sum()) + np.repeat(firsts - (sizes.cumsum() - sizes), sizes)
