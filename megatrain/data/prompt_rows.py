"""Prompts in a file of rows. A row holds its count of tokens, the tokens as int32, and the rest as JSON."""

import hashlib
import json
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from megatrain.batch import IGNORED, Batch, Tokens
from megatrain.data.rows import Rows, Taken


class Prompt(NamedTuple):
    tokens: list[int]
    given: str | list[dict[str, Any]] | None  # as the data has it: text or turns. None for a row of ids
    reference: str | None  # the reply that the data gives
    columns: dict[str, Any]  # the row's columns but `prompt`, with their names in lower case


class Asked(Taken):
    """A batch of prompts, which has no targets."""

    def __init__(self, rows: Rows, indices: list[int], prompts: list[Prompt]) -> None:
        stored = [np.array([each.tokens, [IGNORED] * len(each.tokens)], "<i4").tobytes() for each in prompts]
        super().__init__(rows, indices, stored)
        self.prompts = prompts


class PromptRows(Rows):
    """Two rows count as the same if their prompts are, so a holdout never evaluates a prompt that is trained on."""

    def __init__(self, path: Path) -> None:
        super().__init__(path)
        lengths, digests = [], bytearray()
        self.columns: set[str] = set()  # that any row of the file has
        self.without_reference = 0  # of the file's rows
        for stored in self._stored(range(len(self))):
            prompt = _prompt(stored)
            lengths.append(len(prompt.tokens))
            digests += hashlib.sha256(stored[: 4 + 4 * lengths[-1]]).digest()[:8]
            self.columns.update(prompt.columns)
            self.without_reference += prompt.reference is None
        self.digests = np.frombuffer(digests, np.int64)
        # A selection keeps these whole, and finds its own rows by where they start.
        self._every_start, self._every_length = self._starts[:, 0], np.array(lengths, dtype=np.int64)

    @property
    def longest(self) -> int:
        return int(self.lengths().max(initial=0))

    def lengths(self) -> Tokens:
        return self._every_length[np.searchsorted(self._every_start, self._starts[:, 0])]

    def take(self, indices: Iterable[int]) -> Asked:
        indices = [*map(int, indices)]
        return Asked(self, indices, [*map(_prompt, self._stored(indices))])

    def __iter__(self) -> Iterator[Prompt]:
        return map(_prompt, self._stored(range(len(self))))


def prompts_of(batch: Batch) -> list[Prompt]:
    """Each row of any other batch is a prompt with no columns."""
    if isinstance(batch, Asked):
        return batch.prompts
    return [Prompt(row.tolist(), None, None, {}) for row in batch.input_ids]


def stored_prompt(prompt: Prompt) -> bytes:
    """A value that JSON lacks, such as a date, is kept as text."""
    tokens = np.array([len(prompt.tokens), *prompt.tokens], "<i4")
    return tokens.tobytes() + json.dumps(prompt[1:], default=str).encode()


def _prompt(stored: bytes) -> Prompt:
    end = 4 + 4 * int.from_bytes(stored[:4], "little")
    return Prompt(np.frombuffer(stored[4:end], "<i4").tolist(), *json.loads(stored[end:]))
