"""Reads one cell of a row as the kind of value that its column should hold."""

import ast
import json
import warnings
from contextlib import suppress
from typing import Any

from megatrain.errors import InputError

_FLAGS = {"0": False, "0.0": False, "false": False, "1": True, "1.0": True, "true": True}


class TypedNumber(float):
    """A number of a JSON file that Python would write in another way, such as 1.50."""

    typed: str


def read_number(typed: str) -> float:
    if repr(plain := float(typed)) == typed:
        return plain
    number = TypedNumber(typed)
    number.typed = typed
    return number


def is_blank(value: Any) -> bool:
    return value is None or (isinstance(value, str | list | dict) and value in ("", "[]", "{}", [], {}))


def as_text(value: Any, name: str) -> str:
    if value is None:
        return ""
    if isinstance(value, TypedNumber):
        return value.typed
    if type(value) not in (str, int, float):  # an answer is often saved as a number
        raise InputError(f"{name} must be text.")
    text = str(value)
    try:
        text.isascii() or text.encode()
    except UnicodeEncodeError as error:
        raise InputError(f"{name} holds half of a Unicode surrogate pair, which is not text.") from error
    return text


def as_flag(value: Any) -> bool | None:
    """The cell as a boolean, or None for anything but 0, 1, false and true."""
    return _FLAGS.get(str(value).strip().lower())


def as_list(value: Any, name: str) -> list[Any]:
    values = [] if is_blank(value) else parsed(value)
    if not isinstance(values, list):
        raise InputError(f"{name} must be a list, written as JSON in a CSV file.")
    return values


def as_object(value: Any, name: str) -> dict[str, Any]:
    fields = {} if is_blank(value) else parsed(value)
    if not isinstance(fields, dict):
        raise InputError(f"{name} must be a JSON object.")
    return fields


def as_turns(cell: Any) -> Any:
    """The list of turns that a cell holds, however it was saved. Text, and text that is other JSON, stays as it is."""
    value = parsed(cell)
    turns = value if isinstance(value, list) else [value]
    if isinstance(cell, dict | list) or (turns and all(map(_is_turn, turns))):
        return turns
    return cell


def parsed(value: Any) -> Any:
    """A CSV cell holds a list or an object as JSON, or in Python's notation if pandas wrote it.

    OpenAI's and LLaMA-Factory's tool calls are JSON text too.
    """
    if not isinstance(value, str) or not value.lstrip().startswith(("[", "{")):
        return value
    with suppress(ValueError, RecursionError):
        return json.loads(value)
    with suppress(ValueError, TypeError, SyntaxError, RecursionError, MemoryError), warnings.catch_warnings():
        warnings.simplefilter("ignore")  # about escapes that Python does not know
        return ast.literal_eval(value.strip().replace("}\n {", "}, {"))  # NumPy puts no commas in an array
    return value


def _is_turn(value: Any) -> bool:
    names = {str(key).lower() for key in value} if isinstance(value, dict) else set()
    return {"from", "value"} <= names or ("role" in names and bool(names & {"content", "tool_calls", "function_call"}))
