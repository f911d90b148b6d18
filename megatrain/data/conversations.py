"""A conversation in one form, whether it came in OpenAI's, TRL's, LLaMA-Factory's or Axolotl's."""

import json
from dataclasses import dataclass, field, replace
from typing import Any

from megatrain.data.files import named_fields
from megatrain.data.marks import take_turn_marks
from megatrain.data.values import as_list, as_object, as_text, is_blank, parsed
from megatrain.errors import InputError

REASONING_FIELDS = ("reasoning_content", "thinking", "reasoning")
THINK_TAGS = ("<think>", "</think>")
IMAGE = "\ufdd0"  # stands for an image in a turn's content. Unicode keeps it free for a program's own use

_ROLES = ("system", "developer", "user", "assistant", "tool")
_OTHER_NAMES = {
    "human": "user",
    **dict.fromkeys(("gpt", "model", "bot", "function_call"), "assistant"),
    **dict.fromkeys(("observation", "function", "ipython", "tool_response"), "tool"),
}
# The types of a content's parts, by what they hold.
_PARTS = {
    **dict.fromkeys(("text", "input_text", "output_text", "refusal", "tool_response", "tool_result"), "text"),
    **dict.fromkeys(("reasoning", "reasoning_text", "reasoning_content", "thinking", "think", "thought"), "reasoning"),
    **dict.fromkeys(("tool_call", "tool_use", "function_call"), "call"),
    **dict.fromkeys(("image", "image_url", "input_image"), "image"),
}
_IMAGE_FIELDS = ("image", "image_url", "path", "url", "base64", "bytes", "source", "value")


@dataclass(frozen=True)
class ImagePart:
    source: Any = None  # the image as the data gives it. Without one, the part stands for an entry of a column
    index: int | None = None  # of that entry
    unused: tuple[str, ...] = ()  # the part's other fields


@dataclass(frozen=True)
class Call:
    name: str
    arguments: dict[str, Any]
    id: str | None = None


@dataclass(frozen=True)
class Turn:
    role: str
    content: str
    reasoning: str = ""
    calls: tuple[Call, ...] = ()
    trained: bool = True  # it matters only for the assistant's turns
    extra: dict[str, Any] = field(default_factory=dict)  # other fields, which go on to the chat template
    is_revised: bool = field(default=False, compare=False)  # masked by a mark that encoding 2 ignored
    thought: str = ""  # the reasoning with its tags, as written, if it was taken from the start of the content
    images: tuple[ImagePart, ...] = ()  # one for each IMAGE in the content

    @property
    def is_empty(self) -> bool:
        return not (self.content.strip() or self.reasoning.strip() or self.calls)

    @property
    def is_target(self) -> bool:
        return self.role == "assistant" and self.trained and not self.is_empty

    def reasoned(self, reasoning: str) -> "Turn":
        """The same turn with other reasoning, in the same place."""
        return replace(self, reasoning=reasoning, thought=self.thought and reasoning and reasoning.join(THINK_TAGS))


@dataclass(frozen=True)
class Conversation:
    turns: list[Turn]
    tools: list[dict[str, Any]] = field(default_factory=list)
    options: dict[str, Any] = field(default_factory=dict)  # variables for the chat template

    @property
    def has_images(self) -> bool:
        return any(turn.images for turn in self.turns)


def read_turn(given: Any) -> Turn:
    fields = named_fields(given, "two fields of a turn") if isinstance(given, dict) else {}
    has_words = fields.keys() & {"content", "value", "tool_calls", "function_call", *REASONING_FIELDS}
    fields = {key: value for key, value in fields.items() if value is not None}
    name = _take(fields, "role", "from")
    if name is None or not has_words:
        raise InputError("each turn needs role and content, or from and value.")
    name = str(name).strip().lower()
    role = _OTHER_NAMES.get(name, name)
    if role not in _ROLES:
        raise InputError(f"the role {name[:50]!r} is not one of {', '.join(_ROLES)}.").quoting(repr(name[:50]))

    content, calls = _take(fields, "content", "value"), _take(fields, "tool_calls", "function_call")
    if name == "function_call":  # LLaMA-Factory's calls are a turn's text, after any reasoning
        before, closer, calls = content.rpartition("</think>") if isinstance(content, str) else ("", "", content)
        content = before + closer
    parts = _read_content(content, role)
    reasoning = as_text(_take(fields, *REASONING_FIELDS), "reasoning") + "".join(parts["reasoning"])
    is_trained, is_revised = take_turn_marks(fields, role)
    calls = _read_calls(calls) + _read_calls(parts["call"])
    text, images = "".join(parts["text"]), tuple(parts["image"])
    turn = Turn(role, text, reasoning, calls, is_trained, fields, is_revised, images=images)
    if role != "assistant" and (turn.calls or turn.reasoning):
        raise InputError(f"a {role} turn has tool calls or reasoning, which only the assistant's can have.")
    return turn


def read_tools(given: Any) -> list[dict[str, Any]]:
    """OpenAI's older format and LLaMA-Factory list bare functions."""
    tools = [as_object(tool, "a tool") for tool in as_list(given, "tools")]
    return [tool if "name" not in tool else {"type": "function", "function": tool} for tool in tools]


def _take(fields: dict[str, Any], *names: str) -> Any:
    """Remove a field that goes by several names, and return its value."""
    given = {name: fields.pop(name) for name in names if name in fields}
    values = [value for value in given.values() if value not in ("", [])]
    if any(value != values[0] for value in values):
        raise InputError(f"a turn has {' and '.join(given)}, which differ. Keep one of them.")
    return next(iter(values or given.values()), None)


def _read_content(content: Any, role: str) -> dict[str, list[Any]]:
    """A turn's text, its reasoning, its tool calls and its images."""
    parts: dict[str, list[Any]] = {"text": [], "reasoning": [], "call": [], "image": []}
    is_parts = isinstance(content, list) and all(isinstance(part, dict) and _kind(part) for part in content)
    if not is_parts:
        is_data = role == "tool" and isinstance(content, dict | list)
        return parts | {"text": [json.dumps(content, ensure_ascii=False) if is_data else as_text(content, "content")]}
    for part in content:
        if (kind := _kind(part)) not in _PARTS:
            raise InputError(
                f"a turn holds a part of the type {kind[:50]!r}, and only text, images, reasoning and tool calls are "
                "trained."
            ).quoting(repr(kind[:50]))
        if kind in ("tool_response", "tool_result") and role != "tool":
            raise InputError(f"a {role} turn holds a tool's result. Give each result as a turn with the role tool.")
        if not take_turn_marks({str(key).lower(): value for key, value in part.items()}, "assistant")[0]:
            raise InputError("a part of a turn is marked as not trained. Give such a row as segments instead.")
        value = next((part[key] for key in (kind, "text", "value", "content") if part.get(key) is not None), None)
        if _PARTS[kind] == "call":
            parts["call"].append(value or part)
        elif _PARTS[kind] == "image":
            parts["text"].append(IMAGE)
            parts["image"].append(_read_image(part))
        elif value is None and part.keys() - {"type", kind, "text", "value", "content"}:
            raise InputError(f"a part of the type {kind} has no text, value or content.")
        else:  # Mistral's reasoning and Anthropic's results are lists of parts themselves
            inner = _read_content(value, role)
            parts[_PARTS[kind]] += inner["text"]
            parts["image"] += inner["image"]
    return parts


def _kind(part: dict[str, Any]) -> str:
    """Qwen's tools give a part no type."""
    named = (kind for kind in ("image", "video", "audio") if part.get(kind) is not None)
    return str(part.get("type") or next(named, "text" if "text" in part else "")).lower()


def _read_image(part: dict[str, Any]) -> ImagePart:
    fields = {name: value for name, value in part.items() if name != "type" and not is_blank(value)}
    source, index = _take(fields, *_IMAGE_FIELDS), fields.pop("index", None)
    return ImagePart(source, index if isinstance(index, int) else None, tuple(map(str, fields)))


def _read_calls(given: Any) -> tuple[Call, ...]:
    listing = [] if is_blank(given) else parsed(given)
    calls = []
    for call in map(parsed, listing if isinstance(listing, list) else [listing]):
        function = parsed(call.get("function") or call) if isinstance(call, dict) else None
        if not isinstance(function, dict) or not function.get("name"):
            raise InputError('a tool call must be JSON such as {"name": "f", "arguments": {"x": 1}}.')
        named = (function[key] for key in ("arguments", "parameters", "input") if key in function)
        arguments = as_object(next(named, None), "a tool call's arguments")
        calls.append(Call(as_text(function["name"], "a tool's name"), arguments, call.get("id")))
    return tuple(calls)
