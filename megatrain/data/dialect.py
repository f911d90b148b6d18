"""How one chat template wants its messages, and how it ends a reply. All of it is learned from trial renderings."""

import inspect
import itertools
import json
import os
import re
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass, replace
from datetime import date
from typing import Any, NamedTuple

from transformers import PreTrainedTokenizerBase

from megatrain.data.conversations import IMAGE, REASONING_FIELDS, THINK_TAGS, Call, Conversation, Turn
from megatrain.data.tokenizer import with_date
from megatrain.errors import InputError, first_line

_DEFAULT_TAGS = ("<think>\n", "\n</think>\n\n")

# Words that no template holds. They stand for what a turn says.
_ASKED, _ANSWERED, _THOUGHT, _NAME, _VALUE, _RESULT = (f"qzx{letter}xzq" for letter in "abcdef")
_USER, _REPLY = Turn("user", _ASKED), Turn("assistant", _ANSWERED)
_CALL = Turn("assistant", "", calls=(Call(_NAME, {"key": _VALUE}),))
_SWITCHES = ({"enable_thinking": True}, {"thinking": True}, {"thinking_mode": "thinking"})
_OWN_ARGUMENTS = {
    "messages",
    "conversations",
    *inspect.signature(PreTrainedTokenizerBase.apply_chat_template).parameters,
}


class TemplateFault(InputError):
    """The template cannot write this conversation."""

    def __init__(self, cause: str) -> None:
        super().__init__(f"the chat template {cause}. Change the row, or give a template that can with data.template.")


@dataclass(frozen=True)
class Style:
    """The ways in which templates differ about the same message."""

    parts: bool = False  # content is a list of typed parts
    text_arguments: bool = False  # a call's arguments are JSON text
    null_content: bool = False  # a turn that only calls has None for its content
    linked: bool = False  # every call has an id, and its result names both
    developer: bool = True  # else such a turn is written as a system turn
    reasoning: str | None = None  # the field for it, or "parts". Without one it goes before the content, in tags


class Closing(NamedTuple):
    """What follows the words of a conversation's last reply."""

    token: str  # the special token that ends the reply, if there is one
    trailer: str


class Dialect:
    """`today` is the date that the template is told. Given a list of tools, a template may write in another way."""

    def __init__(self, tokenizer: PreTrainedTokenizerBase, today: date, has_tools: bool) -> None:
        self._tools = [example_tool("lookup")] if has_tools else []
        self._opening: list[Turn] = []
        self._tokenizer = tokenizer
        self._template = with_date(tokenizer.get_chat_template(tools=self._tools or None), today)
        tokens = sorted((token.content for token in tokenizer.added_tokens_decoder.values() if token.special), key=len)
        self.special = re.compile("|".join(map(re.escape, reversed(tokens))) or "(?!)")
        self.knows_think_tags = THINK_TAGS[1] in str(tokenizer.chat_template)

        self.style, self.tags = Style(), _DEFAULT_TAGS
        for opening in ([], [Turn("system", "Answer.")]):  # some templates insist on one
            self._opening = opening
            if self._prefer([_USER, _REPLY], lambda text: _ASKED in text and _ANSWERED in text, parts=(False, True)):
                break
        else:
            self.render(self.messages([_USER, _REPLY]), Conversation([], self._tools))  # it may say why
            raise TemplateFault("does not write a question and its reply")
        self._prefer([Turn("developer", _VALUE), _USER, _REPLY], lambda text: _VALUE in text, developer=(True, False))
        flags = dict.fromkeys(("linked", "null_content", "text_arguments"), (False, True))
        calling = [_USER, _CALL, Turn("tool", _RESULT)]
        if not self._prefer(calling, lambda text: _writes_call(text) and _RESULT in text, **flags):
            self._prefer(calling[:2], _writes_call, **flags)
        self.thinking_on = self._find_switch()
        self.tags = self._learn_reasoning()
        self.thinking_off = self._find_plain_prompt()
        after_user = self.special.search(self._try([_USER], ask=True).partition(_ASKED)[2])
        self.after_user = after_user[0] if after_user else ""
        self.closing = self._learn_closing()
        self._headers = self._learn_headers()
        # Whether the prompt holds all that stands before a reply's words, whatever more it may add.
        self.has_one_header = self._try([_USER], ask=True).startswith(
            self._try([_USER, _REPLY]).partition(_ANSWERED)[0]
        )

    def messages(self, turns: list[Turn]) -> list[dict[str, Any]]:
        style, messages = self.style, []
        unanswered: list[Call] = []
        numbers = itertools.count(1)
        for turn in turns:
            role = "system" if turn.role == "developer" and not style.developer else turn.role
            message = {**turn.extra, "role": role, **self._words(turn)}
            if turn.calls:
                # Results are matched to several calls by id. Mistral's templates insist on nine characters.
                linked = style.linked or len(turn.calls) > 1
                calls = [replace(call, id=call.id or f"call{next(numbers):05d}") for call in turn.calls]
                message["tool_calls"] = [self._call(call) for call in (calls if linked else turn.calls)]
                unanswered = calls if linked else []
            elif role == "tool" and unanswered:
                named = (call for call in unanswered if call.id == message.get("tool_call_id"))
                unanswered.remove(call := next(named, unanswered[0]))
                message = {"tool_call_id": call.id, "name": call.name, **message}
            messages.append(message)
        return messages

    def render(self, messages: list[dict[str, Any]], conversation: Conversation, ask: bool = False) -> str:
        """With `ask`, the text is the prompt for the next reply."""
        if clashes := _OWN_ARGUMENTS.intersection(conversation.options) - {"documents"}:
            raise InputError(f"chat_template_kwargs cannot set {min(clashes)}.")
        try:
            return self._tokenizer.apply_chat_template(
                messages,
                tools=conversation.tools or None,
                tokenize=False,
                add_generation_prompt=ask,
                chat_template=self._template,
                **conversation.options,
            )
        except Exception as error:  # a template can raise anything
            said = first_line(error)[:200].rstrip(".!")
            raise TemplateFault(f"refuses this conversation: {said}").quoting(said) from error

    def is_formatted(self, text: str) -> bool:
        """Whether this template has written the text already, so that it holds the opening of a turn."""
        if any(self.special.search(header) and header in text for header in self._headers):
            return True
        user, reply = self._headers
        start = self._tokenizer.bos_token or ""
        bare = text.removeprefix(start).strip()
        return bool(user and reply) and bare.startswith(user.removeprefix(start)) and bare.endswith(reply)

    def thought(self, turn: Turn) -> str:
        """The turn's reasoning in its tags."""
        if turn.thought and self.tags[0].strip() == THINK_TAGS[0]:
            return turn.thought
        return turn.reasoning.join(self.tags) if turn.reasoning else ""

    def _words(self, turn: Turn) -> dict[str, Any]:
        field = self.style.reasoning
        if field is None:
            content = turn.thought + turn.content if turn.thought else self.thought(turn).rstrip() + turn.content
        else:
            content = turn.content.lstrip() if turn.thought else turn.content
        words: dict[str, Any] = {"content": [{"type": "text", "text": content}] if self.style.parts else content}
        if turn.images:
            words["content"] = _with_image_parts(content)
        if turn.calls and not content and self.style.null_content:
            words["content"] = None
        if turn.reasoning and field == "parts":
            thinking = {"type": "thinking", "thinking": turn.reasoning}
            words["content"] = [thinking, {"type": "text", "text": content}] if content else [thinking]
        elif turn.reasoning and field:
            words[field] = turn.reasoning
        return words

    def _call(self, call: Call) -> dict[str, Any]:
        arguments = json.dumps(call.arguments, ensure_ascii=False) if self.style.text_arguments else call.arguments
        written = {"type": "function", "function": {"name": call.name, "arguments": arguments}}
        return {"id": call.id, **written} if call.id else written

    def _try(self, turns: list[Turn], ask: bool = False, **options: Any) -> str:
        with suppress(TemplateFault):
            return self.render(self.messages([*self._opening, *turns]), Conversation([], self._tools, options), ask)
        return ""

    def _prefer(self, turns: list[Turn], is_right: Callable[[str], bool], **choices: tuple[Any, ...]) -> bool:
        """Adopt the first of the `choices` of style under which `turns` come out right, if there is one."""
        before = self.style
        for values in itertools.product(*choices.values()):
            self.style = replace(before, **dict(zip(choices, values, strict=True)))
            if is_right(self._try(turns)):
                return True
        self.style = before
        return False

    def _find_switch(self) -> dict[str, Any]:
        """The variable that asks for reasoning, if the prompt does not by default."""
        default = self._try([_USER], ask=True)
        return next((switch for switch in _SWITCHES if self._try([_USER], True, **switch) not in ("", default)), {})

    def _learn_reasoning(self) -> tuple[str, str]:
        """Adopt the field in which the template takes reasoning, and return the tags that it puts around it."""
        before = self.style
        for turn, field in itertools.product((_REPLY, _CALL), (*REASONING_FIELDS, "parts")):
            self.style = replace(before, reasoning=field)
            text = self._try([_USER, replace(turn, reasoning=_THOUGHT)], **self.thinking_on)
            if _THOUGHT in text and f"'{_THOUGHT}'" not in text:
                # Where reasoning simply adds to the reply, the addition shows the tags.
                opening, _, closing = text.partition(_THOUGHT)
                plain = self._try([_USER, turn], **self.thinking_on)
                start = len(shared_start(self._try([_USER], True, **self.thinking_on), opening))
                rest = plain[start:]
                if not self.knows_think_tags and plain.startswith(opening[:start]) and closing.endswith(rest):
                    return opening[start:], closing.removesuffix(rest)
                return _DEFAULT_TAGS
        self.style = before
        return _DEFAULT_TAGS

    def _find_plain_prompt(self) -> dict[str, Any]:
        """The variable that turns reasoning off, if a reply without any follows only from that prompt."""
        for options in ({}, {"enable_thinking": False}):
            prompt = self._try([_USER], True, **options)
            if prompt and self._try([_USER, _REPLY], **options).startswith(prompt):
                return options
        return {}

    def _learn_headers(self) -> tuple[str, str]:
        """What opens a user's turn, and what opens a reply."""
        rounds = self._try([_USER, _REPLY, Turn("user", _VALUE)])
        asking = self._try([_USER], ask=True).partition(_ASKED)[2]
        user = rounds.partition(_ANSWERED)[2].partition(_VALUE)[0].strip().removeprefix(self.closing.token)
        reply = (
            shared_start(asking, rounds.partition(_ASKED)[2])
            .partition(self.tags[0].strip() or THINK_TAGS[0])[0]
            .strip()
        )
        reply = reply.removeprefix(self.after_user).strip() or reply
        return user.strip(), reply

    def _learn_closing(self) -> Closing:
        """The first special token after the reply ends it, unless one that is known to end turns follows directly."""
        after = self._try([_USER, _REPLY]).partition(_ANSWERED)[2]
        end = following = self.special.search(after)
        while following and following[0] not in (self._tokenizer.eos_token, self.after_user):
            following = self.special.match(after, following.end())
        end = following or end
        return Closing(end[0], after[end.end() :]) if end else Closing("", "")


def example_tool(name: str) -> dict[str, Any]:
    parameters = {
        "type": "object",
        "properties": {"key": {"type": "string", "description": "A key."}},
        "required": ["key"],
    }
    return {"type": "function", "function": {"name": name, "description": "A tool.", "parameters": parameters}}


def shared_start(first: str, second: str) -> str:
    return os.path.commonprefix([first, second])  # noqa: RUF071 (these are not paths)


def _with_image_parts(content: str) -> list[dict[str, str]]:
    pieces = filter(None, re.split(f"({IMAGE})", content))
    return [{"type": "image"} if piece == IMAGE else {"type": "text", "text": piece} for piece in pieces]


def _writes_call(text: str) -> bool:
    """Python's notation would show that the template expected text, and printed what it got."""
    return _NAME in text and _VALUE in text and f"'{_VALUE}'}}" not in text and "None" not in text.partition(_ASKED)[2]
