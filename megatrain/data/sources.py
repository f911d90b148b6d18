"""Where a run's batches come from. A step's batch depends only on the seed and the step's number."""

import math
from array import array
from collections.abc import Iterable, Iterator
from importlib.resources import files
from typing import Any, Protocol

import numpy as np

from megatrain.batch import Batch, check_vocabulary, count_targets
from megatrain.data.encoding import Encoder
from megatrain.errors import InputError


class Source(Protocol):
    steps_per_epoch: int

    def batch(self, step: int) -> Batch: ...


class RandomTokens:
    """Full rows of uniform random tokens, for measuring speed."""

    steps_per_epoch = 1

    def __init__(self, vocabulary: int, batch_size: int, seq_len: int, seed: int) -> None:
        self._vocabulary = vocabulary
        self._shape = (batch_size, seq_len)
        self._seed = seed

    def batch(self, step: int) -> Batch:
        return Batch(np.random.default_rng([self._seed, step]).integers(self._vocabulary, size=self._shape))


def builtin_rows() -> Iterator[tuple[str, dict[str, Any]]]:
    lines = files("megatrain.data").joinpath("builtin.txt").read_text(encoding="utf-8").splitlines()
    return (("the built-in text", {"text": line}) for line in lines)


class Rows:
    """Encoded rows, cut to `seq_len`. A row that is left without a target is dropped."""

    def __init__(
        self, rows: Iterable[tuple[str, dict[str, Any]]], encoder: Encoder, seq_len: int, vocabulary: int
    ) -> None:
        self._input_ids, self._labels, self._ends = array("i"), array("i"), array("q", [0])
        self.cut = self.dropped = self.longest = 0
        for place, row in rows:
            try:
                input_ids, labels = (np.array(tokens, dtype=np.int64) for tokens in encoder.encode(row))
                check_vocabulary(input_ids, labels, vocabulary)
            except InputError as error:
                raise InputError(f"{place}: {error}") from error
            if not count_targets(labels[:seq_len]):
                self.dropped += 1
                continue
            self.cut += len(input_ids) > seq_len
            self.longest = max(self.longest, min(len(input_ids), seq_len))
            self._input_ids.extend(input_ids[:seq_len].tolist())
            self._labels.extend(labels[:seq_len].tolist())
            self._ends.append(len(self._input_ids))
        if not len(self):
            limit = f"None of the {self.dropped:,} rows has a target within train.seq_len={seq_len} tokens."
            raise InputError(limit if self.dropped else "The data has no rows.")

    def __len__(self) -> int:
        return len(self._ends) - 1

    def take(self, indices: Iterable[int]) -> Batch:
        spans = [slice(self._ends[index], self._ends[index + 1]) for index in indices]
        return Batch([self._input_ids[span] for span in spans], [self._labels[span] for span in spans])


class Epochs:
    """Goes through the rows again and again. An epoch's short last batch is a step of its own."""

    def __init__(self, rows: Rows, batch_size: int, shuffle: bool, seed: int) -> None:
        self.steps_per_epoch = math.ceil(len(rows) / batch_size)
        self._rows = rows
        self._batch_size = batch_size
        self._shuffle = shuffle
        self._seed = seed
        self._epoch = -1
        self._order = np.arange(len(rows))

    def batch(self, step: int) -> Batch:
        epoch, index = divmod(step, self.steps_per_epoch)
        if self._shuffle and epoch != self._epoch:
            self._epoch, self._order = epoch, np.random.default_rng([self._seed, epoch]).permutation(len(self._rows))
        return self._rows.take(self._order[index * self._batch_size : (index + 1) * self._batch_size])
