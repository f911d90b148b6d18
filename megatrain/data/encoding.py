"""Turns one row into tokens and labels, by its layout."""

from collections.abc import Callable
from functools import cached_property
from typing import Any

from transformers import AutoTokenizer, ByT5Tokenizer, PreTrainedTokenizerBase

from megatrain.batch import IGNORED
from megatrain.errors import InputError, first_line

Encoded = tuple[list[int], list[int]]

_PLACEHOLDER = "<the reply goes here>"


def load_tokenizer(name: str | None) -> PreTrainedTokenizerBase:
    """A folder's or hub repository's tokenizer. Without a name, every byte is a token."""
    if name is None:
        return ByT5Tokenizer(extra_ids=0)
    try:
        tokenizer = AutoTokenizer.from_pretrained(name, trust_remote_code=False)
    except Exception as error:  # the tokenizers library raises plain Exceptions
        raise InputError(f"Cannot load the tokenizer {name}: {first_line(error)}") from error
    if len(tokenizer) <= len(tokenizer.added_tokens_decoder) + 1:  # what transformers builds from a config alone
        raise InputError(f"{name} has no tokenizer. Set data.tokenizer, or give rows of input_ids.")
    return tokenizer


class Encoder:
    """`tokenizer` is called only when a row holds text."""

    def __init__(self, tokenizer: Callable[[], PreTrainedTokenizerBase]) -> None:
        self._load_tokenizer = tokenizer

    def encode(self, row: dict[str, Any]) -> Encoded:
        if "input_ids" in row:
            input_ids = _whole_numbers(row, "input_ids")
            labels = _whole_numbers(row, "labels") if "labels" in row else input_ids
            if len(labels) != len(input_ids):
                raise InputError(f"there are {len(input_ids)} input_ids but {len(labels)} labels.")
            return input_ids, labels
        if "question" in row and "answer" in row:
            return self._exchange(_text(row, "question"), _text(row, "answer"))
        if "text" in row:
            text = _text(row, "text")
            input_ids = self._start + self._tokens(text) + self._end if text.strip() else []
            return input_ids, input_ids
        raise InputError(
            f"found the columns {', '.join(row)[:200] or '(none)'}, but a row needs text, or question and answer, or "
            "input_ids."
        )

    def _exchange(self, question: str, answer: str) -> Encoded:
        if self._tokenizer.chat_template:
            prompt = self._tokens(self._render([("user", question)], add_generation_prompt=True))
        else:
            prompt = self._start + self._tokens(question + "\n")
        reply = self._tokens(answer) + self._end_of_turn if answer.strip() else []
        return prompt + reply, [IGNORED] * len(prompt) + reply

    @cached_property
    def _tokenizer(self) -> PreTrainedTokenizerBase:
        return self._load_tokenizer()

    @cached_property
    def _start(self) -> list[int]:
        """The start token, if this tokenizer puts one before plain text."""
        start = self._tokenizer.bos_token_id
        return [start] if self._tokenizer.encode("a")[:1] == [start] else []

    @cached_property
    def _end(self) -> list[int]:
        return [] if self._tokenizer.eos_token_id is None else [self._tokenizer.eos_token_id]

    @cached_property
    def _end_of_turn(self) -> list[int]:
        """The special token with which the chat template closes a reply."""
        if not self._tokenizer.chat_template:
            return self._end
        closing = self._render([("user", "?"), ("assistant", _PLACEHOLDER)]).partition(_PLACEHOLDER)[2]
        added = self._tokenizer.added_tokens_decoder
        return [token for token in self._tokens(closing) if token in added and added[token].special][:1] or self._end

    def _render(self, turns: list[tuple[str, str]], add_generation_prompt: bool = False) -> str:
        messages = [{"role": role, "content": content} for role, content in turns]
        return self._tokenizer.apply_chat_template(
            messages, tokenize=False, add_generation_prompt=add_generation_prompt
        )

    def _tokens(self, text: str) -> list[int]:
        return self._tokenizer.encode(text, add_special_tokens=False, verbose=False)


def _text(row: dict[str, Any], column: str) -> str:
    if type(row[column]) not in (str, int, float):  # an answer is often saved as a number
        raise InputError(f"{column} must be text.")
    text = str(row[column])
    try:
        text.encode()
    except UnicodeEncodeError as error:
        raise InputError(f"{column} holds half of a Unicode surrogate pair, which is not text.") from error
    return text


def _whole_numbers(row: dict[str, Any], column: str) -> list[int]:
    values = row[column]
    if not isinstance(values, list) or not all(type(value) is int and abs(value) < 2**31 for value in values):
        raise InputError(f"{column} must be a list of token ids.")
    return values
