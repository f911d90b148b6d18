"""Recognises a row's layout from its columns, and gives it one of four forms."""

import json
from dataclasses import dataclass
from typing import Any

from megatrain.config import DataConfig
from megatrain.errors import InputError

_ROLES = {"human": "user", "gpt": "assistant", "model": "assistant", "bot": "assistant"}
_KNOWN_ROLES = ("system", "developer", "user", "assistant", "tool")
_PAIRS = (("prompt", "completion"), ("instruction", "output"), ("question", "answer"), ("query", "response"))


@dataclass(frozen=True)
class Tokens:
    input_ids: list[int]
    labels: list[int]


@dataclass(frozen=True)
class Text:
    text: str


@dataclass(frozen=True)
class Conversation:
    messages: list[dict[str, Any]]
    tools: list[Any] | None = None


@dataclass(frozen=True)
class Exchange:
    """One prompt and its reply. Without a chat template, `joint` stands between them."""

    system: str
    prompt: str
    reply: str
    joint: str


Row = Tokens | Text | Conversation | Exchange


class Layouts:
    """Columns that the user names replace the known ones."""

    def __init__(self, data: DataConfig) -> None:
        def named(column: str | None) -> tuple[str, ...]:
            return (column.strip().lower(),) if column else ()

        pair = named(data.prompt_column) + named(data.response_column)
        chosen = {"messages": named(data.messages_column), "pair": pair, "text": named(data.text_column)}
        self._kinds: dict[tuple[str, ...], str] = {columns: kind for kind, columns in chosen.items() if columns} or {
            ("input_ids",): "tokens",
            ("messages",): "messages",
            ("conversations",): "messages",
            **dict.fromkeys(_PAIRS, "pair"),
            ("text",): "text",  # last, since data sets often carry it beside the columns that it was made from
        }
        self.columns = list(self._kinds)

    def read(self, row: dict[str, Any]) -> Row:
        columns = next((columns for columns in self.columns if all(column in row for column in columns)), None)
        if columns is None:
            raise InputError(
                f"found the columns {', '.join(row)[:200] or '(none)'}, but a row needs "
                f"{', or '.join(' and '.join(columns) for columns in self.columns)}. Name other columns with "
                "data.prompt_column and data.response_column, data.messages_column or data.text_column."
            )
        kind = self._kinds[columns]
        if kind == "tokens":
            return _tokens(row)
        if kind == "text":
            return Text(_text(row[columns[0]], columns[0]))
        system = _text(row.get("system", ""), "system")
        if kind == "pair" and not isinstance(row[columns[0]], list):
            prompt, reply = (_text(row[column], column) for column in columns)
            if columns[0] == "instruction" and (context := _text(row.get("input", ""), "input")).strip():
                prompt = f"{prompt}\n\n{context}"
            return Exchange(system, prompt, reply, joint="" if columns[0] == "prompt" else "\n")
        messages = [_message(turn) for column in columns for turn in _list(row, column)]
        if system and not (messages and messages[0]["role"] == "system"):
            messages.insert(0, {"role": "system", "content": system})
        return Conversation(messages, _list(row, "tools") if row.get("tools") else None)


def _message(turn: Any) -> dict[str, Any]:
    """A turn in OpenAI's or ShareGPT's words. Other fields, such as tool calls, go on to the chat template."""
    fields = {str(key).lower(): value for key, value in turn.items() if value is not None} if type(turn) is dict else {}
    role, content = fields.pop("role", fields.pop("from", None)), fields.pop("content", fields.pop("value", None))
    if role is None or (content is None and "tool_calls" not in fields):
        raise InputError("each turn needs role and content, or from and value.")
    role = str(role).strip().lower()
    role = _ROLES.get(role, role)
    if role not in _KNOWN_ROLES:
        raise InputError(f"the role {role[:50]!r} is not one of {', '.join(_KNOWN_ROLES)}.")
    if isinstance(content, list) and all(type(part) is dict and "text" in part for part in content):
        content = "".join(_text(part["text"], "content") for part in content)
    return {**fields, "role": role, "content": _text("" if content is None else content, "content")}


def _tokens(row: dict[str, Any]) -> Tokens:
    input_ids = _whole_numbers(row, "input_ids")
    labels = _whole_numbers(row, "labels") if row.get("labels", "") != "" else input_ids
    if len(labels) != len(input_ids):
        raise InputError(f"there are {len(input_ids)} input_ids but {len(labels)} labels.")
    return Tokens(input_ids, labels)


def _text(value: Any, column: str) -> str:
    if type(value) not in (str, int, float):  # an answer is often saved as a number
        raise InputError(f"{column} must be text.")
    try:
        str(value).encode()
    except UnicodeEncodeError as error:
        raise InputError(f"{column} holds half of a Unicode surrogate pair, which is not text.") from error
    return str(value)


def _list(row: dict[str, Any], column: str) -> list[Any]:
    """A CSV cell holds a list as JSON."""
    try:
        values = json.loads(row[column]) if isinstance(row[column], str) else row[column]
    except (ValueError, RecursionError):
        values = None
    if not isinstance(values, list):
        raise InputError(f"{column} must be a list, written as JSON in a CSV file.")
    return values


def _whole_numbers(row: dict[str, Any], column: str) -> list[int]:
    values = _list(row, column)
    if not all(type(value) is int and abs(value) < 2**31 for value in values):
        raise InputError(f"{column} must be a list of token ids.")
    return values
