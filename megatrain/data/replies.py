"""Finds one reply: what the conversation gains over the prompt that asks for it."""

import re
from dataclasses import replace
from typing import Any, NamedTuple

from megatrain.data.conversations import Conversation, Turn
from megatrain.data.dialect import Dialect, TemplateFault, shared_start

_MARK = "qzxmxzq"


class Reply(NamedTuple):
    """A reply and its prompt. Joined, the fields make a row that ends with the reply."""

    prompt: str  # as at inference
    body: str
    end: str  # the token at which generating stops
    trailer: str


class Replies:
    """The replies of one conversation. `eos` ends one that the template leaves open."""

    def __init__(self, dialect: Dialect, conversation: Conversation, eos: str) -> None:
        self._dialect = dialect
        self._conversation = conversation
        self._eos = eos
        self._messages = dialect.messages(conversation.turns)

    def find(self, index: int) -> Reply:
        turn = self._conversation.turns[index]
        whole = self._render(self._messages[: index + 1])
        if index:
            prompt = self._render(self._messages[:index], ask=True)
        else:  # transformers renders no prompt for an opening turn
            prompt = self._with(0, Turn("assistant", _MARK)).partition(_MARK)[0]
        gain = whole[len(prompt) :] if whole.startswith(prompt) else self._realigned(index, prompt, whole)
        closer = self._dialect.tags[1].strip()
        if turn.reasoning and _MARK not in self._with(index, turn.reasoned(_MARK)):
            gain = self._with_reasoning(turn, prompt, gain)  # the template drops it, though the model writes it
        elif turn.reasoning and gain.lstrip().startswith(closer):
            raise TemplateFault(f"has no place for the reasoning of turn {index + 1} (assistant)")
        elif self._opens_thought(prompt) and closer not in gain:
            gain = self._dialect.tags[1] + gain.lstrip()
        return self._closed(index, prompt, gain)

    def _render(self, messages: list[dict[str, Any]], ask: bool = False) -> str:
        return self._dialect.render(messages, self._conversation, ask)

    def _with(self, index: int, *turns: Turn) -> str:
        """The conversation with `turns` in place of everything from `index` on."""
        return self._render(self._dialect.messages([*self._conversation.turns[:index], *turns]))

    def _realigned(self, index: int, prompt: str, whole: str) -> str:
        """The text that a reply adds, where it also changes earlier text or the prompt opens it in another way.

        A mark in the turn before the reply shows, in both renderings, where that turn's words end.
        """
        turns = self._conversation.turns
        if index:
            marked = self._dialect.messages(
                [*turns[: index - 1], replace(turns[index - 1], content=_MARK), turns[index]]
            )
            prompt, whole = self._render(marked[:index], ask=True), self._render(marked)
            if _MARK not in prompt or _MARK not in whole:
                raise TemplateFault(f"leaves out turn {index} ({turns[index - 1].role})")
            prompt, whole = prompt.rpartition(_MARK)[2], whole.rpartition(_MARK)[2]
        shared = shared_start(prompt, whole)
        if len(shared) < len(prompt):
            shared = re.sub(r"<[^<>\s]*$", "", shared)  # two tags may begin alike
        opening, gain = prompt[len(shared) :], whole[len(shared) :]
        opener, closer = map(_squeezed, self._dialect.tags)
        is_added = self._dialect.has_one_header and self._dialect.special.match(opening)
        is_known = is_added or _squeezed(opening) in ("", opener, closer, opener + closer)
        if not is_known or (turns[index].reasoning and _squeezed(opening).endswith(closer)):
            raise TemplateFault(f"writes turn {index + 1} (assistant) otherwise than its own prompt for it begins")
        return gain.removeprefix(self._dialect.tags[0]) if self._opens_thought(opening) else gain

    def _opens_thought(self, prompt: str) -> bool:
        return prompt.rstrip().endswith(self._dialect.tags[0].strip())

    def _with_reasoning(self, turn: Turn, prompt: str, gain: str) -> str:
        opener, closer = (tag.strip() for tag in self._dialect.tags)
        if prompt.rstrip().endswith(closer):
            raise TemplateFault("turns reasoning off in its prompt, but the reply has some")
        thought = self._dialect.thought(turn)
        if self._opens_thought(prompt):
            thought = thought.lstrip().removeprefix(opener)
            thought = thought.lstrip() if prompt[-1].isspace() else thought
        elif not thought.lstrip().startswith(opener):
            thought = self._dialect.tags[0] + thought
        gain = re.sub(rf"^\s*({re.escape(opener)})?\s*{re.escape(closer)}", "", gain)  # an empty thought
        return thought + (gain.lstrip() if thought[-1].isspace() else gain)

    def _closed(self, index: int, prompt: str, gain: str) -> Reply:
        dialect = self._dialect
        if not dialect.closing.token:
            return Reply(prompt, gain, self._opening_of_next_turn(index) or self._eos, "")
        body = gain.removesuffix(dialect.closing.trailer).rstrip()
        *_, last = None, *dialect.special.finditer(body, max(0, len(body) - 200))
        if last and last.end() == len(body):
            return Reply(prompt, body[: last.start()], last[0], gain[len(body) :])
        return Reply(prompt, gain, dialect.closing.token, "")

    def _opening_of_next_turn(self, index: int) -> str:
        """Where nothing closes a reply, as in GLM's templates, the model stops by opening the next turn."""
        turn = self._conversation.turns[index]
        plain = replace(turn.reasoned(""), content=turn.content and _MARK)
        last = self._with(index, plain)
        followed = self._with(index, plain, Turn("tool" if turn.calls else "user", "?"))
        words = last[last.rfind(turn.calls[-1].name if turn.calls else _MARK) :]
        after = followed.rpartition(words)[2] if words in followed else ""
        token = self._dialect.special.match(after.lstrip())
        return after[: after.index(token[0]) + len(token[0])] if token else ""


def _squeezed(text: str) -> str:
    return "".join(text.split())
