"""Plain text of any length: read and tokenized a piece at a time, and divided into rows that lose no token."""

from collections.abc import Iterable, Iterator
from dataclasses import dataclass

import numpy as np

from megatrain.batch import IGNORED
from megatrain.data.token_rows import Encoded

PIECE_CHARACTERS = 2**19  # tokenizing takes about 150 bytes of memory a character
_CONTEXT_CHARACTERS = 256


@dataclass(frozen=True)
class Text:
    """A document, or a piece of one. The text on either side lets a piece be tokenized as it would be in its place."""

    text: str
    before: str = ""
    after: str = ""


def in_pieces(blocks: Iterable[str]) -> Iterator[Text]:
    """One document, given as consecutive blocks. A piece ends before a space, if there is one."""
    rest = before = ""
    for block in blocks:
        rest, start = rest + block, 0
        while len(rest) > (latest := start + PIECE_CHARACTERS) + _CONTEXT_CHARACTERS:
            end = rest.rfind(" ", latest - PIECE_CHARACTERS // 2, latest)
            end = latest if end < 0 else end
            yield Text(rest[start:end], before, rest[end : end + _CONTEXT_CHARACTERS])
            before, start = rest[end - _CONTEXT_CHARACTERS : end], end
        rest = rest[start:]
    yield Text(rest, before)


def divide(tokens: list[int], start: list[int], length: int) -> list[Encoded]:
    """Rows of at most `length`, in which every token but the first is a target exactly once.

    A row's first token is never a target. So a later row opens with the `start` token, or else repeats one token.
    """
    rows = []
    for first in range(1, max(len(tokens), 2), length - 1):
        opening = start if start and first > 1 else tokens[first - 1 : first]
        input_ids = np.array([*opening, *tokens[first : first + length - 1]], dtype=np.int64)
        labels = input_ids if first == 1 else np.append(IGNORED, input_ids[1:])
        rows.append(Encoded(input_ids, labels, stands_alone=True))
    return rows
