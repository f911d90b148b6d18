"""Preference pairs: which columns hold a pair's prompt and its two replies, in TRL's and LLaMA-Factory's forms."""

from dataclasses import replace
from itertools import takewhile
from typing import Any

from megatrain.data.conversations import IMAGE, Conversation, Turn, read_turn
from megatrain.data.image_marks import MARK
from megatrain.data.values import as_list, as_turns, is_blank
from megatrain.errors import InputError, listed

SIDES = ("chosen", "rejected")

_PROMPTS = ("prompt", "instruction", "question", "query", "input")
_CONVERSATIONS = ("messages", "conversations", "conversation")


def read_sides(row: dict[str, Any]) -> tuple[str | None, Any, list[Any]]:
    """The prompt's column, the prompt, and the two replies. Each is text or a list of turns.

    If the replies begin with the prompt themselves, it is None.
    """
    if not all(side in row for side in SIDES):
        found = listed(row, 20)
        raise InputError(f"found the columns {found or '(none)'}, but DPO needs chosen and rejected.").quoting(found)
    replies = [as_turns(row[side]) for side in SIDES]
    if isinstance(replies[0], list) != isinstance(replies[1], list) and not any(map(is_blank, replies)):
        raise InputError("chosen and rejected must both be text, or both be turns.")
    turns = [read_turn(turn) for turn in replies[0]] if isinstance(replies[0], list) else []
    is_whole = next((turn.role for turn in turns if turn.role not in ("system", "developer")), None) == "user"
    names = _PROMPTS if is_whole else _PROMPTS + _CONVERSATIONS
    column = next((name for name in names if not is_blank(row.get(name))), None)
    if column is None:
        return None, None, replies
    prompt = as_list(row[column], column) if column in _CONVERSATIONS else as_turns(row[column])
    if is_whole and _repeats(turns, prompt):
        return column, None, replies
    if is_whole and not isinstance(prompt, list):
        raise InputError(
            f"chosen begins with a user's turn, and none of its turns is the {column}. Make the two agree."
        )
    return column, prompt, replies


def without_shared_targets(first: Conversation, second: Conversation) -> list[Conversation]:
    """The turns that both begin with are the prompt. A last turn always is a reply."""
    pairs = zip(first.turns[:-1], second.turns[:-1], strict=False)
    prompt = [replace(one, trained=False) for one, _ in takewhile(lambda turns: turns[0] == turns[1], pairs)]
    return [replace(side, turns=[*prompt, *side.turns[len(prompt) :]]) for side in (first, second)]


def _repeats(turns: list[Turn], prompt: Any) -> bool:
    if isinstance(prompt, list):
        return turns[: len(prompt)] == [read_turn(turn) for turn in prompt]
    asked = (turn.content for turn in turns if turn.role == "user")
    return _without_images(str(prompt)) in map(_without_images, asked)


def _without_images(text: str) -> str:
    return text.replace(IMAGE, "").replace(MARK, "").strip()
