"""Rows that were tokenized elsewhere, with their labels and masks."""

from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np

from megatrain.batch import IGNORED, Tokens
from megatrain.data.pictures import Picture
from megatrain.data.values import TypedNumber, as_list, is_blank
from megatrain.errors import InputError

MASKS = ("attention_mask", "completion_mask", "assistant_masks", "loss_mask")
COLUMNS = ("input_ids", "labels", "position_ids", "seq_lengths", *MASKS)

_PACKED = "Give each of them a row of its own, and set data.pack=true."


class Stretch(NamedTuple):
    """The tokens of a row that one picture became."""

    start: int
    stop: int
    picture: Picture


@dataclass(frozen=True)
class Encoded:
    input_ids: Tokens
    labels: Tokens
    further_tokens: int = 0  # that follow these far past a row's limit, and were only counted
    stands_alone: bool = False  # a part of a document, which a holdout may take without the other parts
    images: tuple[Stretch, ...] = ()  # it also has those that lie past the tokens

    def cut(self, length: int) -> "Encoded":
        """At most `length` tokens. An image that would be cut goes whole, with all that follows it."""
        length = min([length, *(image.start for image in self.images if image.stop > length)])
        images = tuple(image for image in self.images if image.stop <= length)
        return Encoded(self.input_ids[:length], self.labels[:length], images=images)


def read_tokens(row: dict[str, Any]) -> Encoded:
    """A target must pass the labels and every mask. Padding is taken off."""
    input_ids = _numbers(row, "input_ids")
    given = {name: _numbers(row, name) for name in COLUMNS[1:] if not is_blank(row.get(name))}
    if len(given.pop("seq_lengths", ())) > 1:
        raise InputError(f"seq_lengths says that several rows are packed in this one. {_PACKED}")
    for name, values in given.items():
        if len(values) != len(input_ids):
            raise InputError(f"there are {len(input_ids)} input_ids but {len(values)} {name}.")
    labels = given.get("labels", input_ids)
    for name in MASKS:
        if name in given:
            if not np.isin(given[name], (0, 1)).all():
                raise InputError(f"{name} may hold only 0 and 1. If it numbers packed rows: {_PACKED.lower()}")
            labels = np.where(given[name], labels, IGNORED)
    real = np.flatnonzero(given.get("attention_mask", np.ones_like(input_ids)))
    if (np.diff(real) != 1).any():
        raise InputError("attention_mask hides tokens in the middle of the row. Take them out of the row instead.")
    if "position_ids" in given and (np.diff(given["position_ids"][real]) != 1).any():
        raise InputError(f"position_ids says that several rows are packed in this one. {_PACKED}")
    return Encoded(input_ids[real], labels[real])


def _numbers(row: dict[str, Any], column: str) -> Tokens:
    values = as_list(row[column], column)
    kinds = (int, bool, float, TypedNumber) if column in MASKS else (int,)
    if not all(type(value) in kinds and abs(value) < 2**31 and value % 1 == 0 for value in values):
        raise InputError(f"{column} must be a list of {'0 and 1' if column in MASKS else 'token ids'}.")
    return np.array(values, dtype=np.int64)
