"""Encoded rows, kept on disk so that they leave the memory to the model."""

import hashlib
import os
import tempfile
import weakref
from array import array
from collections.abc import Iterable
from pathlib import Path
from typing import Any

import numpy as np

from megatrain.batch import Batch, Tokens, check_vocabulary, count_targets
from megatrain.data.encoding import Encoder
from megatrain.errors import InputError


class Rows:
    """Rows are cut to `seq_len`, and one that is left without a target is dropped."""

    def __init__(
        self, rows: Iterable[tuple[str, dict[str, Any]]], encoder: Encoder, seq_len: int, vocabulary: int, scratch: Path
    ) -> None:
        self._file = tempfile.TemporaryFile(dir=scratch)  # noqa: SIM115 (it lives as long as this object)
        weakref.finalize(self, self._file.close)
        self._ends = array("q", [0])
        self.cut = self.dropped = self.longest = 0
        digest = hashlib.sha256()
        for place, row in rows:
            try:
                input_ids, labels = tokens = np.array(encoder.encode(row, seq_len), dtype=np.int64)
                check_vocabulary(input_ids, labels, vocabulary)
            except InputError as error:
                raise InputError(f"{place}: {error}") from error
            if not count_targets(labels[:seq_len]):
                self.dropped += 1
                continue
            length = min(len(input_ids), seq_len)
            self.cut += len(input_ids) > seq_len
            self.longest = max(self.longest, length)
            stored = tokens[:, :seq_len].astype("<i4").tobytes()
            self._file.write(stored)
            digest.update(length.to_bytes(8) + stored)
            self._ends.append(self._ends[-1] + len(stored))
        self._file.flush()
        self.fingerprint = digest.hexdigest()[:16]
        if not len(self):
            limit = f"None of the {self.dropped:,} rows has a target within train.seq_len={seq_len} tokens."
            raise InputError(limit if self.dropped else "The data has no rows.")

    def __len__(self) -> int:
        return len(self._ends) - 1

    def lengths(self) -> Tokens:
        return np.diff(self._ends) // 8

    def take(self, indices: Iterable[int]) -> Batch:
        spans = ((self._ends[index], self._ends[index + 1]) for index in indices)
        stored = (os.pread(self._file.fileno(), end - start, start) for start, end in spans)
        input_ids, labels = zip(*(np.frombuffer(row, "<i4").reshape(2, -1) for row in stored), strict=True)
        return Batch(input_ids, labels)
