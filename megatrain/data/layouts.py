"""Recognises a row's layout from its columns, and accounts for every column that the layout does not use."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Any

from megatrain.config.schema import DataConfig
from megatrain.data import token_rows
from megatrain.data.conversations import Conversation, Turn, read_tools, read_turn
from megatrain.data.documents import Text
from megatrain.data.findings import Findings
from megatrain.data.image_marks import IMAGE_COLUMNS, MARK, OTHER_MEDIA, listed_images, with_images
from megatrain.data.marks import check_unknown_fields, is_against_row
from megatrain.data.pairs import SIDES, read_sides, without_shared_targets
from megatrain.data.token_rows import Encoded
from megatrain.data.values import TypedNumber, as_flag, as_list, as_object, as_text, as_turns, is_blank
from megatrain.errors import InputError, listed

_PAIRS = (("prompt", "completion"), ("instruction", "output"), ("question", "answer"), ("query", "response"))
_RARER_PAIRS = (("prompt", "response"), ("instruction", "response"), ("question", "response"))
_KNOWN: dict[tuple[str, ...], str] = {
    ("input_ids",): "tokens",
    ("messages",): "messages",
    ("conversations",): "messages",
    **dict.fromkeys(_PAIRS, "pair"),
    ("text",): "text",  # after those, since data sets often carry it beside the columns that it was made from
    ("conversation",): "messages",
    **dict.fromkeys(_RARER_PAIRS, "pair"),
    ("segments",): "segments",
}
_SYSTEM = ("system", "system_prompt")
_CONTEXT = ("input", "context")  # of an instruction
_CHAT = ("history", "tools", "functions", "documents", "chat_template_kwargs")
_BY_NAME = "To train without that column, name the others with data.prompt_column and its like."


@dataclass(frozen=True)
class Segments:
    """Axolotl's form without a template: pieces of text, each trained or not. No token is added to them."""

    pieces: list[tuple[str, bool]]


@dataclass(frozen=True)
class Exchange:
    """One prompt and its reply. Without a chat template, `joint` stands between them."""

    system: str
    prompt: str
    reply: str
    joint: str

    @property
    def is_empty(self) -> bool:
        """Only a completion may stand without a prompt."""
        return not self.reply.strip() or bool(self.joint and not self.prompt.strip())

    def as_conversation(self) -> Conversation:
        system = [Turn("system", self.system)] if self.system else []
        return Conversation([*system, Turn("user", self.prompt), Turn("assistant", self.reply)])


Row = Encoded | Text | Segments | Conversation | Exchange


class Layouts:
    """Columns that the user names replace the known ones. A column of images then counts only if `takes_images`."""

    def __init__(self, data: DataConfig, pairs: bool = False, takes_images: Callable[[], bool] = bool) -> None:
        def named(column: str | None) -> tuple[str, ...]:
            return (column.strip().lower(),) if column else ()

        pair = named(data.prompt_column) + named(data.response_column)
        chosen = {"messages": named(data.messages_column), "pair": pair, "text": named(data.text_column)}
        self._kinds = {columns: kind for kind, columns in chosen.items() if columns} or _KNOWN
        self.columns: list[tuple[str, ...]] = [SIDES] if pairs else list(self._kinds)
        self._takes_images = takes_images
        self.expects_images = False  # whether other rows have some, so that a mark without its image is a fault

    def read(self, row: dict[str, Any], findings: Findings) -> Row:
        columns = self._find(row)
        kind = self._kinds[columns]
        used = set(columns)
        read: Row
        if kind == "tokens":
            read, used = token_rows.read_tokens(row), set(token_rows.COLUMNS)
        elif kind == "text":
            text = row[columns[0]]
            read = text if isinstance(text, Text) else Text(as_text(text, columns[0]))
        elif kind == "segments":
            read = Segments([_segment(piece) for piece in as_list(row["segments"], "segments")])
        else:
            used.update(_SYSTEM, _CHAT, _CONTEXT if columns[0] == "instruction" else (), self._image_columns(row))
            read = self._dialogue(row, columns, findings)
        for column, value in row.items():
            if column not in used and not is_blank(value):
                self._leave(column, value, kind, findings)
        masked = kind == "tokens" and any(row.get(mask) for mask in token_rows.MASKS)
        newly_read = any(row.get(column) for column in ("system_prompt", "context") if column in used)
        findings.revise(2, masked or newly_read or None in row.values())
        findings.revise(3, any(isinstance(row.get(column), TypedNumber) for column in used))
        return read

    def read_pair(self, row: dict[str, Any], findings: Findings) -> list[Row]:
        """A pair's chosen side and its rejected side."""
        column, prompt, replies = read_sides(row)
        is_text = prompt is None and not any(isinstance(reply, list) for reply in replies)
        used = {
            *SIDES,
            column,
            *(() if is_text else (*_SYSTEM, *_CHAT, *IMAGE_COLUMNS)),
            *(_CONTEXT if column == "instruction" else ()),
        }
        for name, value in row.items():
            if name not in used and not is_blank(value):
                self._leave(name, value, "text" if is_text else "pair", findings)
        findings.revise(3, any(isinstance(value, TypedNumber) for value in (prompt, *replies)))
        findings.revise(3, any(isinstance(row[side], str) and row[side].startswith(("[{'", "{'")) for side in SIDES))
        if is_text:  # the log-probabilities of what both begin with cancel
            return [Text(as_text(reply, side)) for reply, side in zip(replies, SIDES, strict=True)]
        columns = ("messages",) if prompt is None else _PAIRS[0] if column == "prompt" else (str(column), "reply")
        sides = ({**row, columns[0]: prompt, columns[-1]: reply} for reply in replies)
        chosen, rejected = (self._dialogue(side, columns, findings) for side in sides)
        if isinstance(chosen, Conversation) and isinstance(rejected, Conversation):
            return [*without_shared_targets(chosen, rejected)]
        return [chosen, rejected]

    def _dialogue(self, row: dict[str, Any], columns: tuple[str, ...], findings: Findings) -> Conversation | Exchange:
        cells = {column: as_turns(row[column]) for column in columns}
        findings.revise(3, len(columns) > 1 and any(cells[column] != row[column] for column in columns))
        read = self._with_images(_dialogue(row | cells, columns), row, findings)
        if isinstance(read, Conversation):
            findings.revise(3, any(turn.is_revised for turn in read.turns))
            if self._kinds is _KNOWN:
                check_unknown_fields([turn.extra for turn in read.turns if turn.role == "assistant"])
        return read

    def _image_columns(self, row: dict[str, Any]) -> list[str]:
        present = [column for column in IMAGE_COLUMNS if column in row]
        return present if present and (self._kinds is _KNOWN or self._takes_images()) else []

    def _with_images(
        self, read: Conversation | Exchange, row: dict[str, Any], findings: Findings
    ) -> Conversation | Exchange:
        columns = self._image_columns(row)
        images = listed_images(row) if columns else []
        expects_marks = self.expects_images or (bool(columns) and self._takes_images())
        if isinstance(read, Exchange):
            if not images and not (expects_marks and MARK in read.system + read.prompt):
                return read
            read = read.as_conversation()
        return replace(read, turns=with_images(read.turns, images, expects_marks, findings))

    def _find(self, row: dict[str, Any]) -> tuple[str, ...]:
        """Where a file mixes layouts, the columns of the others are null."""
        present = [columns for columns in self.columns if all(column in row for column in columns)]
        if not present and all(side in row for side in SIDES):
            raise InputError("this is a preference pair. Set train.loss=dpo, or name columns with data.prompt_column.")
        if not present:
            needed = [" and ".join(columns) for columns in self.columns[:8]]
            found = listed(row, 20)
            raise InputError(
                f"found the columns {found or '(none)'}, but a row needs {', or '.join(needed)}. Name other "
                "columns with data.prompt_column and data.response_column, data.messages_column or data.text_column."
            ).quoting(found)
        return next((columns for columns in present if any(row[name] is not None for name in columns)), present[0])

    def _leave(self, column: str, value: Any, kind: str, findings: Findings) -> None:
        """A user who names the columns has said what matters. Otherwise some columns must not be passed over."""
        if self._kinds is _KNOWN:
            if column in OTHER_MEDIA:
                raise InputError(f"the column {column} holds media, and only text and images are trained. {_BY_NAME}")
            if column in IMAGE_COLUMNS:
                raise InputError(f"the column {column} needs a conversation, or a prompt and its reply. {_BY_NAME}")
            if column in token_rows.MASKS and kind != "tokens":
                raise InputError(f"the column {column} needs input_ids beside it. {_BY_NAME}")
            if column in _CONTEXT and kind == "pair":
                raise InputError(f"the reply may depend on the column {column}. Join it to the prompt. {_BY_NAME}")
            if is_against_row(column, value, is_text=kind == "text"):
                shown = f"{column} is {str(value)[:20]}"
                raise InputError(
                    f"the column {shown}, but every row is learned from alike. Filter the rows by it first. {_BY_NAME}"
                ).quoting(shown)
        findings.leave_unused(f"the column {column[:50]!r}")


def _segment(piece: Any) -> tuple[str, bool]:
    trained = as_flag(piece.get("label")) if isinstance(piece, dict) and "text" in piece else None
    if trained is None:
        raise InputError("each segment needs text, and a label of true or false.")
    return as_text(piece["text"], "a segment"), trained


def _dialogue(row: dict[str, Any], columns: tuple[str, ...]) -> Conversation | Exchange:
    system = "\n\n".join(dict.fromkeys(filter(None, (as_text(row.get(name), name) for name in _SYSTEM))))
    if len(columns) == 1:
        turns = [read_turn(turn) for turn in as_list(row[columns[0]], columns[0])]
    elif any(isinstance(row[column], list) for column in columns):
        # As in TRL, the assistant's turns within a prompt are context.
        turns = [replace(turn, trained=False) for turn in _side(row, columns[0], "user")]
        turns += _side(row, columns[1], "assistant")
    else:
        prompt, reply = (as_text(row[column], column) for column in columns)
        contexts = [as_text(row.get(name), name) for name in _CONTEXT if columns[0] == "instruction"]
        prompt = "\n\n".join([prompt, *filter(str.strip, contexts)])
        if all(is_blank(row.get(column)) for column in _CHAT):
            return Exchange(system, prompt, reply, joint="" if columns == _PAIRS[0] else "\n")
        turns = [Turn("user", prompt), Turn("assistant", reply)]

    from_column = [Turn("system", system)] if system else []
    opening = turns[:1] if turns and turns[0].role == "system" else from_column
    if system and opening[0].content.strip() != system.strip():
        raise InputError("the system column and the first turn give different system prompts. Keep one of them.")
    turns = [*opening, *_history(row), *(turn for turn in turns if turn is not next(iter(opening), None))]
    options = as_object(row.get("chat_template_kwargs"), "chat_template_kwargs")
    if documents := as_list(row.get("documents"), "documents"):
        options = {**options, "documents": documents}
    return Conversation(turns, read_tools(row.get("tools")) + read_tools(row.get("functions")), options)


def _side(row: dict[str, Any], column: str, role: str) -> list[Turn]:
    value = row[column]
    return [read_turn(turn) for turn in value] if isinstance(value, list) else [Turn(role, as_text(value, column))]


def _history(row: dict[str, Any]) -> list[Turn]:
    """LLaMA-Factory's earlier exchanges, whose replies are trained too."""
    turns = []
    for earlier in as_list(row.get("history"), "history"):
        if isinstance(earlier, list) and len(earlier) == 2:
            turns += [Turn("user", as_text(earlier[0], "history")), Turn("assistant", as_text(earlier[1], "history"))]
        elif isinstance(earlier, dict):
            turns.append(read_turn(earlier))
        else:
            raise InputError("history must be a list of pairs, each a prompt and its reply.")
    return turns
