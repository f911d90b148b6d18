"""Where a run's batches come from. A step's batch depends only on the seed and the step's number."""

import math
from typing import Protocol

import numpy as np

from megatrain.batch import IGNORED, Batch, Tokens
from megatrain.data.rows import Rows, Taken

_CHAT_MEDIAN, _CHAT_SIGMA, _CHAT_SHORTEST, _CHAT_TARGETS = 600, 0.8, 32, 0.6


class Source(Protocol):
    steps_per_epoch: int

    @property
    def is_uneven(self) -> bool:
        """Whether its rows differ in length."""

    def batch(self, step: int) -> Batch: ...

    def most_tokens(self, steps: int) -> int:
        """The most tokens in any of the first `steps` steps. An underestimate is safe, since a larger step runs too."""


class RandomTokens:
    """Uniform random tokens, for measuring speed. Rows are full, or have the lengths and the targets of `chat`."""

    steps_per_epoch = 1

    def __init__(self, vocabulary: int, batch_size: int, seq_len: int, seed: int, lengths: str = "full") -> None:
        self.is_uneven = lengths == "chat"
        self._vocabulary, self._batch_size, self._seq_len, self._seed = vocabulary, batch_size, seq_len, seed

    def batch(self, step: int) -> Batch:
        random, lengths = np.random.default_rng([self._seed, step]), self._lengths(step)
        rows = np.split(random.integers(self._vocabulary, size=lengths.sum()), lengths.cumsum()[:-1])
        if not self.is_uneven:
            return Batch(rows)
        prompts = lengths - np.round(_CHAT_TARGETS * lengths)
        return Batch(
            rows, [np.where(np.arange(len(row)) < n, IGNORED, row) for row, n in zip(rows, prompts, strict=True)]
        )

    def most_tokens(self, steps: int) -> int:
        return max(int(self._lengths(step).sum()) for step in range(min(steps, 1 + 2**20 // self._batch_size, 10_000)))

    def _lengths(self, step: int) -> Tokens:
        if not self.is_uneven:
            return np.full(self._batch_size, self._seq_len)
        drawn = np.random.default_rng([self._seed, step, 1]).lognormal(
            math.log(_CHAT_MEDIAN), _CHAT_SIGMA, self._batch_size
        )
        return drawn.round().clip(_CHAT_SHORTEST, self._seq_len).astype(np.int64)


class Epochs:
    """Goes through the rows again and again. An epoch's short last batch is a step of its own."""

    def __init__(self, rows: Rows, batch_size: int, shuffle: bool, seed: int) -> None:
        self.steps_per_epoch = math.ceil(len(rows) / batch_size)
        self.is_uneven = bool(np.ptp(rows.lengths()))
        self._rows = rows
        self._batch_size = batch_size
        self._shuffle = shuffle
        self._seed = seed
        self._epoch = -1
        self._order = np.arange(len(rows))

    def batch(self, step: int) -> Taken:
        epoch, index = divmod(step, self.steps_per_epoch)
        return self._rows.take(self._ordered(epoch)[index * self._batch_size : (index + 1) * self._batch_size])

    def most_tokens(self, steps: int) -> int:
        lengths, starts = self._rows.lengths(), np.arange(0, len(self._rows), self._batch_size)
        epochs = range(min(math.ceil(steps / self.steps_per_epoch), 1000))
        return max(int(np.add.reduceat(lengths[self._ordered(epoch)], starts).max()) for epoch in epochs)

    def _ordered(self, epoch: int) -> Tokens:
        if self._shuffle and epoch != self._epoch:
            self._epoch, self._order = epoch, np.random.default_rng([self._seed, epoch]).permutation(len(self._rows))
        return self._order
