"""Turns one row into tokens and labels, by its layout."""

import bisect
import itertools
from collections.abc import Callable, Iterable, Sequence
from functools import cached_property
from typing import Any

from transformers import AutoTokenizer, PreTrainedTokenizerBase, Qwen2Tokenizer
from transformers.convert_slow_tokenizer import bytes_to_unicode

from megatrain.batch import IGNORED
from megatrain.config import DataConfig
from megatrain.data.chat import ChatTemplate
from megatrain.data.layouts import Conversation, Exchange, Layouts, Text, Tokens
from megatrain.errors import InputError, first_line

Encoded = tuple[list[int], list[int]]


def load_tokenizer(name: str | None) -> PreTrainedTokenizerBase:
    """A folder's or hub repository's tokenizer. Without a name, every byte is a token."""
    if name is None:
        # Of Qwen2's class, because transformers loads no other for a model of that type, such as an exported shape.
        vocabulary = {character: byte for byte, character in bytes_to_unicode().items()}
        return Qwen2Tokenizer(vocab={**vocabulary, "<|endoftext|>": 256}, merges=[])
    try:
        tokenizer = AutoTokenizer.from_pretrained(name, trust_remote_code=False)
    except Exception as error:  # the tokenizers library raises plain Exceptions
        raise InputError(f"Cannot load the tokenizer {name}: {first_line(error)}") from error
    if len(tokenizer) <= len(tokenizer.added_tokens_decoder) + 1:  # what transformers builds from a config alone
        raise InputError(f"{name} has no tokenizer. Set data.tokenizer, or give rows of input_ids.")
    return tokenizer


class Encoder:
    """`tokenizer` is called only when a row holds text."""

    def __init__(self, data: DataConfig, tokenizer: Callable[[], PreTrainedTokenizerBase]) -> None:
        self.layouts = Layouts(data)
        self.used_tokenizer = False
        self._wants_template = data.chat_template
        self._load_tokenizer = tokenizer

    def encode(self, columns: dict[str, Any], seq_len: int) -> Encoded:
        """A row's tokens and labels. Labels past `seq_len` may be left out of the targets."""
        row = self.layouts.read(columns)
        if isinstance(row, Tokens):
            return row.input_ids, row.labels
        if isinstance(row, Text):
            input_ids = self._start + self._tokens(row.text) + self._end if row.text.strip() else []
            return input_ids, input_ids
        if isinstance(row, Exchange):
            if not row.reply.strip() or (row.joint and not row.prompt.strip()):  # only a completion may stand alone
                return [], []
            if self._template is None:
                return self._plain_exchange(row, seq_len)
            turns = [("system", row.system)] * bool(row.system) + [("user", row.prompt), ("assistant", row.reply)]
            row = Conversation([{"role": role, "content": content} for role, content in turns])
        if self._template is None:
            cause = "this tokenizer has none" if self._wants_template else "data.chat_template is false"
            raise InputError(f"a conversation needs a chat template, and {cause}. data.tokenizer can name another.")
        return self._marked(*self._template.write(row), seq_len) if row.messages else ([], [])

    def show(self, input_ids: Sequence[int], labels: Sequence[int]) -> str:
        """The row as text, or as ids if it came as ids, with its targets between [[ and ]]."""
        pieces = []
        marked = (
            (token, place > 0 and label != IGNORED)
            for place, (token, label) in enumerate(zip(input_ids, labels, strict=True))
        )
        for is_target, run in itertools.groupby(marked, key=lambda pair: pair[1]):
            tokens = [int(token) for token, _ in run]
            text = (
                repr(self.tokenizer.decode(tokens))[1:-1] if self.used_tokenizer else f" {' '.join(map(str, tokens))} "
            )
            text = text if len(text) <= 300 else f"{text[:200]} ... {text[-80:]}"
            pieces.append(f"[[{text}]]" if is_target else text)
        return "".join(pieces[:8]) + " ..." * (len(pieces) > 8)

    @cached_property
    def tokenizer(self) -> PreTrainedTokenizerBase:
        tokenizer = self._load_tokenizer()
        self.used_tokenizer = True
        return tokenizer

    def _plain_exchange(self, row: Exchange, seq_len: int) -> Encoded:
        prompt = f"{row.system}\n\n" * bool(row.system) + row.prompt + row.joint
        input_ids, labels = self._marked(prompt + row.reply, [(len(prompt), len(prompt + row.reply))], seq_len)
        return self._start + input_ids + self._end, [IGNORED] * len(self._start) + labels + self._end

    def _marked(self, text: str, spans: Iterable[tuple[int, int]], seq_len: int) -> Encoded:
        """Tokenize `text` whole, as inference does. A token that reaches into one of `spans` is a target."""
        if self.tokenizer.is_fast:
            encoded = self.tokenizer(text, add_special_tokens=False, return_offsets_mapping=True, verbose=False)
            input_ids = encoded["input_ids"]
            starts, ends = zip(*encoded["offset_mapping"], strict=True) if input_ids else ((), ())
            places = ((bisect.bisect_right(ends, start), bisect.bisect_left(starts, end)) for start, end in spans)
        else:
            input_ids = self._tokens(text)
            places = ((len(self._tokens(text[:start])), len(self._tokens(text[:end]))) for start, end in spans)
        labels = [IGNORED] * len(input_ids)
        for first, last in places:
            labels[first:last] = input_ids[first:last]
            if last >= seq_len:  # each further turn would cost another pass of the template
                break
        return input_ids, labels

    @cached_property
    def _template(self) -> ChatTemplate | None:
        return ChatTemplate(self.tokenizer) if self._wants_template and self.tokenizer.chat_template else None

    @cached_property
    def _start(self) -> list[int]:
        """The start token, if this tokenizer puts one before plain text."""
        start = self.tokenizer.bos_token_id
        return [start] if self.tokenizer.encode("a")[:1] == [start] else []

    @cached_property
    def _end(self) -> list[int]:
        return [] if self.tokenizer.eos_token_id is None else [self.tokenizer.eos_token_id]

    def _tokens(self, text: str) -> list[int]:
        return self.tokenizer.encode(text, add_special_tokens=False, verbose=False)
