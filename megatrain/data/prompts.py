"""Rows that ask for a reply. Each keeps its reference reply, if it has one, and its other columns."""

from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from megatrain.batch import IGNORED, check_vocabulary
from megatrain.config.schema import DataConfig
from megatrain.data import token_rows
from megatrain.data.conversations import Conversation, read_turn
from megatrain.data.encoding import Encoder
from megatrain.data.findings import Findings
from megatrain.data.image_marks import IMAGE_COLUMNS, OTHER_MEDIA
from megatrain.data.layouts import Exchange, Layouts
from megatrain.data.parallel_encoding import Encoding
from megatrain.data.prompt_rows import Prompt, PromptRows, stored_prompt
from megatrain.data.rows import Chunk, Summary
from megatrain.data.values import as_list, as_text, as_turns, is_blank
from megatrain.errors import InputError, listed

_CONVERSATIONS = ("messages", "conversations", "conversation")
_PROMPTS = ("prompt", "instruction", "question", "query", "problem")
_REFERENCES = ("answer", "completion", "output", "response", "solution")
NO_IMAGES = "Replies cannot be generated for prompts with images."

_NOT_IN_PROMPT = (*IMAGE_COLUMNS, *OTHER_MEDIA, "input", "context")
_STAND_IN = "Yes."  # for the reply, so that a prompt is read and written as that of a row to train on is


class PromptLayouts(Layouts):
    def __init__(self, data: DataConfig) -> None:
        super().__init__(data)
        given = (data.messages_column or data.prompt_column or data.text_column, data.response_column)
        self._named, self._reference = (name and name.strip().lower() for name in given)
        self._conversations = (self._named,) if data.messages_column else () if self._named else _CONVERSATIONS
        self.columns = [
            (name,) for name in ([self._named] if self._named else ["input_ids", *_PROMPTS, *_CONVERSATIONS])
        ]

    def prompt_column(self, row: dict[str, Any]) -> str:
        column = next((name for (name,) in self.columns if not is_blank(row.get(name))), None)
        needed = [name for (name,) in self.columns]
        if column is None and any(name in row for name in needed):
            raise InputError("the prompt is empty.")
        if column is None or (self._reference and self._reference not in row):
            found, wanted = listed(row, 20), self._reference if column else " or ".join(needed)
            raise InputError(
                f"found the columns {found or '(none)'}, but a row needs {wanted}. Name other columns with "
                "data.prompt_column and data.response_column, or data.messages_column."
            ).quoting(found)
        for name in () if self._named else _NOT_IN_PROMPT:
            is_joined = column == "instruction" and name in ("input", "context")
            if not is_joined and not is_blank(row.get(name)):
                key = "messages_column" if column in _CONVERSATIONS else "prompt_column"
                why = f" {NO_IMAGES}" if name in IMAGE_COLUMNS else ""
                raise InputError(
                    f"the reply may depend on the column {name}, which would be no part of the prompt.{why} To go on "
                    f"without it, set data.{key}={column}."
                )
        return column

    def question(self, row: dict[str, Any], column: str, findings: Findings) -> tuple[Conversation | Exchange, Any]:
        """The row with a stand-in for its last reply, and the prompt as the data gives it."""
        given = as_list(row[column], column) if column in self._conversations else as_turns(row[column])
        columns = (column, "completion") if column != "completion" else (column, "reply")
        read = self._dialogue(row | {column: given, columns[1]: _STAND_IN}, columns, findings)
        if isinstance(read, Conversation) and read.has_images:
            raise InputError(f"the row has an image. {NO_IMAGES}")
        for name in (*IMAGE_COLUMNS, *OTHER_MEDIA):
            if not is_blank(row.get(name)):
                findings.leave_unused(f"the column {name!r}, which is no part of the prompt")
        if isinstance(read, Conversation) and len(read.turns) > 2 and read.turns[-2].role == "assistant":
            if column not in self._conversations:
                raise InputError("the prompt ends with the assistant's turn, so there is nothing to reply to.")
            return replace(read, turns=[*read.turns[:-2], read.turns[-1]]), given[:-1]
        return read, given if isinstance(given, list) else as_text(given, column)

    def reference(self, row: dict[str, Any], column: str) -> str | None:
        """A conversation's last reply, or else the first column that has the name of an answer."""
        names = [self._reference] if self._reference else [name for name in _REFERENCES if name != column]
        for name in [column, *names] if column in self._conversations else names:
            value = as_turns(row.get(name))
            if isinstance(value, str | int | float) and not is_blank(value):
                return str(value) if isinstance(value, bool) else as_text(value, name)
            if isinstance(value, list) and value and (reply := _words_of_reply(value[-1])):
                return reply
        return None


class PromptEncoder(Encoder):
    """A prompt is written as at inference: with the template's opening of a reply, and its default for thinking."""

    layouts: PromptLayouts

    @classmethod
    def like(cls, encoder: Encoder) -> "PromptEncoder":
        made = cls(encoder.data, lambda: encoder.tokenizer, encoder.today)
        made.layouts = PromptLayouts(encoder.data)
        return made

    def prompt(self, row: dict[str, Any], most_tokens: int, findings: Findings) -> Prompt:
        """Of a prompt that is far longer than `most_tokens`, only the beginning is tokenized."""
        column = self.layouts.prompt_column(row)
        reference = self.layouts.reference(row, column)
        others = {name: value for name, value in row.items() if name not in ("prompt", *token_rows.COLUMNS)}
        if column == "input_ids":
            read = token_rows.read_tokens(row)
            # With labels or a mask, the prompt is all that stands before the last reply.
            targets = np.flatnonzero(read.labels != IGNORED)
            start = targets[np.diff(targets, prepend=-2) > 1][-1] if len(targets) else 0
            return Prompt(read.input_ids[: start or None].tolist(), None, reference, others)

        findings.used_tokenizer = True
        question, given = self.layouts.question(row, column, findings)
        written = self._for_template(question)
        if isinstance(written, Conversation):
            text = self._template(written).ask(written, findings)
        else:
            assert isinstance(written, Exchange)
            text = (f"{written.system}\n\n" if written.system else "") + written.prompt + written.joint
        tokens = list(self._first_tokens(text, most_tokens)[0]["input_ids"])
        if self.tokenizer.eos_token_id is not None:
            findings.stop_at(self.tokenizer.eos_token_id)
        opening = self._opening(tokens, findings) if isinstance(written, Exchange) else []
        return Prompt(opening + tokens, given, reference, others)


@dataclass(frozen=True)
class PromptEncoding(Encoding):
    """A row has room for `reply_tokens` after its prompt. No prompt is cut, since that would change the question."""

    encoder: PromptEncoder
    reply_tokens: int = 1

    rows_type = PromptRows

    def encode(self, read: list[tuple[str, dict[str, Any]]]) -> Chunk:
        summary, stored, most = Summary(), [], self.seq_len - self.reply_tokens
        for place, columns in read:
            try:
                prompt = self.encoder.prompt(columns, most, summary.findings)
                check_vocabulary(tokens := np.array(prompt.tokens, dtype=np.int64), tokens, self.vocabulary)
                if not prompt.tokens:
                    raise InputError("the prompt is empty.")
                if len(tokens) > most:
                    raise InputError(
                        f"a prompt of {len(tokens):,} tokens or more leaves no room for a reply of "
                        f"{self.reply_tokens:,} in a row of {self.seq_len:,}. Shorten it, lower generation.max_tokens "
                        "or raise train.seq_len."
                    )
            except InputError as error:
                raise InputError(f"{place}: {error}").quoting(*error.quoted) from error
            stored.append(stored_prompt(prompt))
        summary.read = summary.examples = summary.kept = len(stored)
        return Chunk(stored, list(range(len(stored))), summary)


def _words_of_reply(given: Any) -> str | None:
    try:
        turn = read_turn(given)
    except InputError:  # the column holds a list of another kind, which only a reward reads
        return None
    return turn.content if turn.role == "assistant" else None
