"""Whether a student's tokens mean the same to its teacher."""

from contextlib import suppress
from typing import NamedTuple, Self

from transformers import PreTrainedTokenizerBase

from megatrain.data.tokenizer import load_tokenizer
from megatrain.errors import InputError

_MOST_PADDING_ROWS, _MOST_PADDING_SHARE = 512, 0.01  # a table is padded by at most the larger of these


class Vocabulary(NamedTuple):
    rows: int  # of the model's table, with its padding
    tokenizer: PreTrainedTokenizerBase | None

    @classmethod
    def of(cls, rows: int, source: str | None) -> Self:
        """With the tokenizer in the folder or repository `source`, if there is one."""
        with suppress(InputError):
            return cls(rows, load_tokenizer(source) if source else None)
        return cls(rows, None)


def check_same_tokens(student: Vocabulary, teacher: Vocabulary) -> None:
    """One may have special tokens in what is padding to the other. Without tokenizers, only the sizes can tell."""
    if student.tokenizer is None or teacher.tokenizer is None:
        if abs(student.rows - teacher.rows) > max(_MOST_PADDING_ROWS, _MOST_PADDING_SHARE * student.rows):
            raise InputError(
                f"The teacher has {teacher.rows:,} tokens and the student {student.rows:,}, which is more of a "
                "difference than padding makes. Distillation needs one tokenizer for both."
            )
        return
    fewer, more = sorted((student.tokenizer, teacher.tokenizer), key=len)
    own, other = fewer.get_vocab(), more.get_vocab()
    if not own.items() <= other.items() or not other.keys() - own.keys() <= more.get_added_vocab().keys():
        raise InputError(
            "The teacher and the student have different tokenizers, so their distributions cannot be compared. Choose "
            "a teacher of the student's family, or fine-tune on the teacher's replies from task=generate."
        )
    if len(student.tokenizer) > teacher.rows:
        raise InputError(f"The student has {len(student.tokenizer):,} tokens, and the teacher only {teacher.rows:,}.")
