"""Turns one row of the data into rows of tokens and labels, by its layout."""

import bisect
import copy
import itertools
from collections.abc import Callable, Sequence
from contextlib import suppress
from dataclasses import replace
from datetime import UTC, date, datetime
from functools import cached_property, partial
from typing import Any

import numpy as np
from transformers import PreTrainedTokenizerBase

from megatrain.batch import IGNORED, Image
from megatrain.config.schema import DataConfig
from megatrain.data.chat import ChatTemplate, Marked
from megatrain.data.conversations import Conversation
from megatrain.data.documents import Text, divide, in_pieces
from megatrain.data.findings import Findings
from megatrain.data.image_tokens import NeedsProcessor, Vision, expand, stray_token
from megatrain.data.layouts import Exchange, Layouts, Row, Segments
from megatrain.data.new_tokens import opens_with_start_token
from megatrain.data.pictures import Finder, Picture
from megatrain.data.processor import Processor
from megatrain.data.token_rows import Encoded, Stretch
from megatrain.errors import InputError

_SPARE_TOKENS = 64  # past a row's limit. Cutting the text changes only the tokens of its last word

Find = Callable[[Any], Picture]  # takes an image as the data gives it


class Encoder:
    """`tokenizer` is called only when it is needed. `today` is the date that a chat template is told.

    With `pairs`, each row of the data is a preference pair. A row with an image raises `NeedsProcessor`, unless
    `use_processor` has been called.
    """

    def __init__(
        self,
        data: DataConfig,
        tokenizer: Callable[[], PreTrainedTokenizerBase],
        today: date | None = None,
        pairs: bool = False,
        vision: Vision | None = None,
    ) -> None:
        self.data, self.pairs = data, pairs
        self.processor: Processor | None = None
        self.vision = vision or Vision()
        self.layouts = Layouts(data, pairs, lambda: self.can_see)
        self.today = today or datetime.now(UTC).date()
        self._load_tokenizer = tokenizer
        self._templates: dict[bool, ChatTemplate] = {}

    @cached_property
    def tokenizer(self) -> PreTrainedTokenizerBase:
        return self._load_tokenizer()

    @cached_property
    def can_see(self) -> bool:
        """Whether the model could be shown images."""
        return bool(self.processor) or not self.vision.obstacle()

    def use_processor(self, given: Processor | None = None, template: Any = None) -> None:
        """From now on, every row is written with the processor's chat template, whether it has images or not."""
        self.processor = given or self.vision.processor(self.tokenizer)
        if template := template or self.vision.template():
            self.tokenizer = copy.copy(self.tokenizer)
            self.tokenizer.chat_template = template
        self._templates.clear()
        vars(self).pop("_end_tokens", None)
        self.layouts.expects_images = True

    def encode(
        self,
        columns: dict[str, Any],
        seq_len: int,
        findings: Findings,
        text_len: int | None = None,
        find: Find | None = None,
    ) -> list[Encoded]:
        """A conversation may make several rows, and an empty row none. Tokens far past `seq_len` are only counted.

        Plain text is divided into rows of `text_len` tokens, which is `seq_len` unless it is given.
        """
        read = self.layouts.read_pair(columns, findings) if self.pairs else [self.layouts.read(columns, findings)]
        is_ready = self.processor and not self.vision.refusal
        if not is_ready and any(isinstance(row, Conversation) and row.has_images for row in read):
            cause = self.vision.refusal or self.vision.obstacle()
            raise InputError(cause) if cause else NeedsProcessor
        find = find or partial(Finder().find, part=None)
        if self.pairs:
            rows = self._encode_pair(read, seq_len, findings, find)
        elif isinstance(read[0], Text):
            rows = self._document(read[0], text_len or seq_len, findings)
        else:
            rows = self._encode(self._for_template(read[0]), seq_len, findings, find)
        for row in rows if self.processor else ():
            self._check_image_tokens(row)
        return rows

    def _encode_pair(self, read: list[Row], seq_len: int, findings: Findings, find: Find) -> list[Encoded]:
        """Both sides must follow one prompt, so the template's thinking switch is set for the pair."""
        sides = [self._for_template(side) for side in read]
        thinks = any(self._template(side).has_reasoning(side) for side in sides if isinstance(side, Conversation))
        chosen, rejected = (self._encode(side, seq_len, findings, find, thinks) for side in sides)
        if len(chosen) > 1 or len(rejected) > 1:
            raise InputError(
                "chosen or rejected has several replies, and the chat template rewrites the earlier ones. Move those "
                "to the prompt, or give another data.template."
            )
        return chosen + rejected if chosen and rejected else []

    def _for_template(self, row: Row) -> Row:
        if not isinstance(row, Exchange) or row.is_empty or not self._has_template:
            return row
        return row.as_conversation()

    def _encode(self, row: Row, seq_len: int, findings: Findings, find: Find, thinks: bool = False) -> list[Encoded]:
        if isinstance(row, Encoded):
            return [row]
        findings.used_tokenizer = True
        if isinstance(row, Text):
            return [self._plain("", row.text, seq_len, findings)] if row.text.strip() else []
        if isinstance(row, Segments):
            ends = itertools.accumulate(len(text) for text, _ in row.pieces)
            spans = [(end - len(text), end) for end, (text, trained) in zip(ends, row.pieces, strict=True) if trained]
            return [self._tokenized(Marked("".join(text for text, _ in row.pieces), spans), seq_len)]
        if isinstance(row, Exchange):
            prompt = (f"{row.system}\n\n" if row.system else "") + row.prompt + row.joint
            return [] if row.is_empty else [self._plain(prompt, row.reply, seq_len, findings, is_reply=True)]

        def is_too_long(prompt: str) -> bool:
            return len(prompt) > 2 * seq_len and len(self._first_tokens(prompt, seq_len)[0]["input_ids"]) > seq_len

        written = self._template(row).write(row, is_too_long, findings, thinks)
        return [self._tokenized(marked, seq_len, [find(part.source) for part in marked.images]) for marked in written]

    def show(self, input_ids: Sequence[int], labels: Sequence[int], as_text: bool, images: Sequence[Image] = ()) -> str:
        """The row as text or as ids, with its targets between [[ and ]], and each image's cost in its place."""
        pieces = []
        image_at = {place: image.start for image in images for place in range(image.start, image.stop)}
        marked = (
            (token, (place > 0 and label != IGNORED, image_at.get(place)))
            for place, (token, label) in enumerate(zip(input_ids, labels, strict=True))
        )
        for (is_target, image), run in itertools.groupby(marked, key=lambda pair: pair[1]):
            tokens = [int(token) for token, _ in run]
            if image is not None:
                pieces.append(f"{{{{image of {len(tokens):,} tokens}}}}")
                continue
            text = repr(self.tokenizer.decode(tokens))[1:-1] if as_text else f" {' '.join(map(str, tokens))} "
            text = text if len(text) <= 300 else f"{text[:200]} ... {text[-80:]}"
            pieces.append(f"[[{text}]]" if is_target else text)
        most = 8 + 2 * min(len(images), 8)
        return "".join(pieces[:most]) + (" ..." if len(pieces) > most else "")

    def _document(self, document: Text, length: int, findings: Findings) -> list[Encoded]:
        findings.used_tokenizer = True
        is_whole = not (document.before or document.after)
        if is_whole and not document.text.strip():
            return []
        rows: list[Encoded] = []
        for piece in in_pieces([document.text]) if is_whole else [document]:
            text, end = (piece.text, []) if piece.after else self._without_end(piece.text, findings)
            earlier, tokens = self._piece_tokens(replace(piece, text=text))
            opening = (self._start or earlier[-1:]) if piece.before else self._opening(tokens, findings)
            rows += divide([*opening, *tokens, *end], self._start, length)
        findings.revise(3, len(rows) > 1)
        return rows

    def _plain(self, prompt: str, text: str, seq_len: int, findings: Findings, is_reply: bool = False) -> Encoded:
        """Without a template, a row has the tokenizer's start token, if it uses one, and ends with its end token."""
        text, end = self._without_end(text, findings)
        row = self._tokenized(Marked(prompt + text, [(len(prompt), len(prompt) + len(text))]), seq_len)
        start = self._opening(row.input_ids[:1].tolist(), findings)
        input_ids = np.array([*start, *row.input_ids, *end], dtype=np.int64)
        labels = np.array([*[IGNORED] * len(start), *row.labels, *end]) if is_reply else input_ids
        return Encoded(input_ids, labels, row.further_tokens)

    def _opening(self, tokens: list[int], findings: Findings) -> list[int]:
        """The start token, unless the text has its own."""
        has_own = bool(self._start) and tokens[:1] == self._start
        findings.revise(3, has_own)
        return [] if has_own else self._start

    def _without_end(self, text: str, findings: Findings) -> tuple[str, list[int]]:
        """The text without an end token of its own, and the one that is to end it."""
        own = next((end for end in self._end_tokens if text.rstrip().endswith(end)), None)
        findings.revise(3, own)
        if (end := own or self.tokenizer.eos_token) is None:
            return text, []
        findings.stop_at(token := self.tokenizer.convert_tokens_to_ids(end))
        return text.rstrip().removesuffix(own) if own else text, [token]

    def _first_tokens(self, text: str, seq_len: int) -> tuple[Any, int]:
        """The tokens of the text, or at least somewhat more than `seq_len` of them, and the characters they span."""
        enough = seq_len + _SPARE_TOKENS
        characters = 8 * enough
        while True:  # tokenizing takes about 150 bytes of memory a character, so an enormous text is cut first
            encoded = self.tokenizer(
                text[:characters],
                add_special_tokens=False,
                return_offsets_mapping=self.tokenizer.is_fast,
                verbose=False,
            )
            if characters >= len(text) or len(encoded["input_ids"]) > enough:
                return encoded, characters
            characters *= 2

    def _piece_tokens(self, piece: Text) -> tuple[list[int], list[int]]:
        """The tokens before the piece, and the tokens that start in it."""
        text, start = piece.before + piece.text + piece.after, len(piece.before)
        encoded, _ = self._first_tokens(text, len(text))
        first, last = (self._reaching(encoded, text, 0, end).stop for end in (start, start + len(piece.text)))
        return encoded["input_ids"][:first], encoded["input_ids"][first : last if piece.after else None]

    def _count(self, text: str) -> int:
        return sum(len(self._piece_tokens(piece)[1]) for piece in in_pieces([text]))

    def _reaching(self, encoded: Any, text: str, start: int, end: int) -> slice:
        """The tokens that overlap the characters from `start` to `end`."""
        if not self.tokenizer.is_fast:
            return slice(*(len(self.tokenizer.tokenize(text[:place])) for place in (start, end)))
        first = bisect.bisect_right(encoded["offset_mapping"], start, key=lambda offsets: offsets[1])
        return slice(first, bisect.bisect_left(encoded["offset_mapping"], end, key=lambda offsets: offsets[0]))

    def _tokenized(self, marked: Marked, seq_len: int, pictures: Sequence[Picture] = ()) -> Encoded:
        """Tokenize the text in one piece, as inference does. A token that reaches into a span is a target."""
        stretches: list[tuple[int, int]] = []
        if self.processor and marked.images:
            # A processor adds the start token if the template does not write it.
            start = (
                self.tokenizer.bos_token if self._start and not marked.text.startswith(self.tokenizer.bos_token) else ""
            )
            spans = [(begin + len(start), end + len(start)) for begin, end in marked.spans]
            text, spans, stretches = expand(start + marked.text, spans, pictures, self.processor)
            marked = Marked(text, spans, marked.further)
        encoded, characters = self._first_tokens(marked.text, seq_len)
        text = marked.text[:characters]
        input_ids = np.array(encoded["input_ids"], dtype=np.int64)
        labels = np.full_like(input_ids, IGNORED)
        for targets in (self._reaching(encoded, text, *span) for span in marked.spans):
            labels[targets] = input_ids[targets]
        is_whole = len(text) == len(marked.text) and not marked.further
        further = 0 if is_whole else max(0, self._count(marked.text + marked.further) - len(input_ids))
        places = [self._reaching(encoded, text, *stretch) for stretch in stretches]
        for place in places:
            labels[place] = IGNORED
        images = tuple(Stretch(place.start, place.stop, each) for place, each in zip(places, pictures, strict=True))
        return Encoded(input_ids, labels, further, images=images)

    def _check_image_tokens(self, row: Encoded) -> None:
        assert self.processor
        is_stray = row.input_ids == self.processor.token
        for image in row.images:
            is_stray[image.start : image.stop] = False
        if is_stray.any():
            raise stray_token(self.tokenizer.convert_ids_to_tokens(self.processor.token))

    @property
    def _has_template(self) -> bool:
        return bool(self.data.chat_template and self.tokenizer.chat_template)

    def _template(self, conversation: Conversation) -> ChatTemplate:
        if not self._has_template:
            if self.data.chat_template and not self.processor and self.can_see and self.vision.template():
                raise NeedsProcessor  # only the processor has one
            cause = "this tokenizer has none" if self.data.chat_template else "data.chat_template is false"
            raise InputError(f"a conversation needs a chat template, and {cause}. data.template can give one.")
        if (has_tools := bool(conversation.tools)) not in self._templates:
            self._templates[has_tools] = ChatTemplate(self.tokenizer, self.today, has_tools)
        return self._templates[has_tools]

    @cached_property
    def _end_tokens(self) -> list[str]:
        """A text may end by itself with the tokenizer's end token, or with the one that closes a reply."""
        ends = [self.tokenizer.eos_token]
        with suppress(InputError, ValueError):  # there is no template, or none that works
            ends.append(ChatTemplate(self.tokenizer, self.today, has_tools=False).end_token)
        return list(filter(None, ends))

    @cached_property
    def _start(self) -> list[int]:
        """The start token, if this tokenizer puts one before plain text."""
        return [self.tokenizer.bos_token_id] if opens_with_start_token(self.tokenizer) else []
