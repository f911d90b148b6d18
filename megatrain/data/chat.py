"""Writes a conversation with a chat template, as rows whose targets are exactly its replies.

Each reply follows the prompt that it gets at inference. Replies share a row as long as the template leaves the earlier
ones as they were.
"""

import itertools
import re
from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from datetime import date

from transformers import PreTrainedTokenizerBase

from megatrain.data.conversations import THINK_TAGS, Call, Conversation, ImagePart, Turn
from megatrain.data.dialect import Dialect, TemplateFault, example_tool
from megatrain.data.findings import Findings
from megatrain.data.replies import Replies, Reply
from megatrain.errors import InputError

_WORD = re.compile(r"\w+")
_STAND_IN = re.compile(r"qzx\d+xzq")


@dataclass
class Marked:
    text: str
    spans: list[tuple[int, int]]  # of the targets
    further: str = ""  # the later turns, which lie past the row's limit
    images: tuple[ImagePart, ...] = ()  # one for each of the template's marks in the text


class ChatTemplate:
    """A chat template, either for conversations that have a list of tools or for those that have none."""

    def __init__(self, tokenizer: PreTrainedTokenizerBase, today: date, has_tools: bool) -> None:
        self._tokenizer = tokenizer
        self._dialect = Dialect(tokenizer, today, has_tools)
        self._eos = tokenizer.eos_token or ""
        self._is_dated = "strftime_now" in str(tokenizer.chat_template)
        self._sound_shapes: set[int] = set()
        self._is_unused: dict[tuple[str, str], bool] = {}  # by role and field

    @property
    def end_token(self) -> str:
        """The token that closes a reply, if there is one."""
        return self._dialect.closing.token

    def has_reasoning(self, conversation: Conversation) -> bool:
        return any(self._with_reasoning_apart(turn).reasoning for turn in conversation.turns)

    def write(
        self, conversation: Conversation, is_too_long: Callable[[str], bool], findings: Findings, thinks: bool = False
    ) -> list[Marked]:
        """The rows end with the first reply to a user whose prompt `is_too_long`.

        The template's thinking switch is on if the conversation has reasoning, or if `thinks` says so.
        """
        conversation = self._prepared(conversation, findings, thinks)
        rows: list[Marked] = []
        replies: list[Reply] = []  # of the last row, without their prompts' text
        starts: list[int] = []
        index = 0
        for index, reply in self._checked_replies(conversation):
            text = "".join(reply)
            spans = self._spans_within(text, rows[-1].text, starts, replies) if rows else None
            if spans is None:
                spans, replies, starts = [], [], []
            else:
                rows.pop()
            images = tuple(image for turn in conversation.turns[: index + 1] for image in turn.images)
            rows.append(Marked(text, [*spans, (len(reply.prompt), len(text) - len(reply.trailer))], images=images))
            replies.append(reply._replace(prompt=""))
            starts.append(len(reply.prompt))
            if reply.end:
                findings.stop_at(self._tokenizer.convert_tokens_to_ids(reply.end.strip()))
            findings.revise(2, not self._is_plain(conversation, index, reply) or len(rows) > 1)
            # After a tool's result, the prompt may hold reasoning that later prompts will be without.
            if conversation.turns[index - 1].role == "user" and is_too_long(reply.prompt):
                break
        if rows:
            reached = replace(conversation, turns=conversation.turns[: index + 1])
            self._check_shape(reached)
            if index + 1 < len(conversation.turns):
                whole = self._dialect.render(self._dialect.messages(conversation.turns), conversation)
                rows[-1].further = whole[len(rows[-1].text) :]
            self._name_unused_fields(reached, findings)
        return rows

    def ask(self, conversation: Conversation, findings: Findings) -> str:
        """The prompt of the conversation's last reply. The thinking switch stays at the template's default."""
        prepared = replace(self._prepared(conversation, findings, thinks=False), options=conversation.options)
        *_, (_, reply) = self._checked_replies(prepared)
        if reply.end:
            findings.stop_at(self._tokenizer.convert_tokens_to_ids(reply.end.strip()))
        return reply.prompt

    def _prepared(self, conversation: Conversation, findings: Findings, thinks: bool) -> Conversation:
        """The conversation up to its last reply, with reasoning apart from content, and the reasoning switch set."""
        dialect = self._dialect
        bare = [self._without_own_marks(turn, number) for number, turn in enumerate(conversation.turns, start=1)]
        findings.revise(3, bare != conversation.turns)
        turns = [self._with_reasoning_apart(turn) for turn in bare]
        if any(turn.role == "assistant" and turn.is_empty for turn in turns):
            findings.leave_unused("empty replies")
        while turns and not turns[-1].is_target:
            turns.pop()
        if 0 < len(turns) < len(conversation.turns):
            findings.leave_unused("turns after a conversation's last reply")
        findings.revise(2, len(turns) < len(conversation.turns))
        reasons = any(turn.reasoning for turn in turns)
        is_apart = any(turn.reasoning and not turn.thought for turn in turns)
        if is_apart and not (dialect.style.reasoning or dialect.knows_think_tags):
            raise TemplateFault("has no place for a reply's reasoning, unless that is part of its content")
        findings.revise(3, thinks and not reasons)
        switch = dialect.thinking_on if reasons or thinks else dialect.thinking_off
        for name in conversation.options:
            if name not in str(self._tokenizer.chat_template):
                if name == "documents":
                    raise TemplateFault("leaves out the documents")
                findings.leave_unused(f"the template variable {name[:50]!r}")
        return Conversation(turns, conversation.tools, {**switch, **conversation.options})

    def _without_own_marks(self, turn: Turn, number: int) -> Turn:
        """The template adds the start token and the end of a turn, so those that the user wrote would stand twice."""
        if turn.role == "tool":
            return turn
        if self._dialect.is_formatted(turn.content):
            raise InputError(
                f"turn {number} ({turn.role}) holds the chat template's own marks, so it would be wrapped in them "
                "twice. A prompt that is formatted already needs data.chat_template=false."
            )
        content, start = turn.content, self._tokenizer.bos_token
        if start and start != self._eos and number == 1:
            content = content.removeprefix(start)
        for end in filter(None, (self._eos, self.end_token)):
            if content.rstrip().endswith(end):
                content = content.rstrip().removesuffix(end)
        return replace(turn, content=content)

    def _with_reasoning_apart(self, turn: Turn) -> Turn:
        """A model whose prompt opens the thought writes only the closing tag."""
        opener, closer = THINK_TAGS
        before, closed, content = turn.content.partition(closer)
        if turn.role != "assistant" or not closed or turn.reasoning:
            return turn
        if not before.lstrip().startswith(opener) and (opener in before or not self._dialect.knows_think_tags):
            return turn
        return replace(
            turn, content=content, reasoning=before.lstrip().removeprefix(opener).strip(), thought=before + closer
        )

    def _checked_replies(self, conversation: Conversation) -> Iterator[tuple[int, Reply]]:
        """Each reply must hold its own words, and its prompt those of every turn since the reply before."""
        replies, unchecked = Replies(self._dialect, conversation, self._eos), 0
        for index, turn in enumerate(conversation.turns):
            if not turn.is_target:
                continue
            reply = replies.find(index)
            for number, earlier in enumerate(conversation.turns[unchecked:index], start=unchecked + 1):
                if not _holds(reply.prompt, earlier.content):
                    raise TemplateFault(f"leaves out the text of turn {number} ({earlier.role})")
            for what, words in (("text", turn.content), ("reasoning", turn.reasoning)):
                if not _holds(reply.body, words):
                    raise TemplateFault(f"leaves out the {what} of turn {index + 1} (assistant)")
            unchecked = index + 1
            yield index, reply

    def _spans_within(
        self, text: str, earlier: str, starts: list[int], replies: list[Reply]
    ) -> list[tuple[int, int]] | None:
        """Where the replies of the row `earlier` lie in `text`, unless the template has rewritten that row.

        A reply may end with another token there, as gpt-oss's do, if that is the one that ends a user's turn.
        """
        if not text.startswith(earlier[: starts[-1] + len(replies[-1].body)]):
            return None
        spans = []
        for start, reply in zip(starts, replies, strict=True):
            stop = start + len(reply.body)
            endings = filter(None, (reply.end, self._dialect.closing.token and self._dialect.after_user))
            end = next((end for end in endings if text.startswith(end, stop)), "")
            if not end and (self._dialect.closing.token or reply.end != self._eos):
                return None
            spans.append((start, stop + len(end)))
        return spans

    def _check_shape(self, conversation: Conversation) -> None:
        """Short words can turn up anywhere by chance. So each shape of conversation is tried once with unique ones."""
        turns = conversation.turns
        shape = [
            (t.role, t.is_target, bool(t.content), bool(t.reasoning), bool(t.thought), len(t.calls)) for t in turns
        ]
        options = {name: value for name, value in conversation.options.items() if name != "documents"}
        key = hash((*shape, bool(conversation.tools), repr(options)))
        if key in self._sound_shapes:
            return
        twin = _with_stand_ins(conversation)
        tools, since = _STAND_IN.findall(str(twin.tools)), 0
        for index, reply in self._checked_replies(twin):
            if not all(tool in reply.prompt for tool in tools):
                raise TemplateFault("leaves out the list of tools")
            for number, turn in enumerate(twin.turns[since : index + 1], start=since + 1):
                text = reply.body if turn.is_target else reply.prompt
                if not all(word in text for word in _STAND_IN.findall(str(turn.calls))):
                    what = "a tool call" if len(turn.calls) == 1 else "some or all of the tool calls"
                    raise TemplateFault(f"leaves out {what} of turn {number} (assistant)")
            if not set(_STAND_IN.findall(reply.body)) <= set(_STAND_IN.findall(str(twin.turns[index]))):
                raise TemplateFault(f"writes the words of other turns within turn {index + 1} (assistant)")
            since = index + 1
        self._sound_shapes.add(key)

    def _name_unused_fields(self, conversation: Conversation, findings: Findings) -> None:
        def rendered(turns: list[Turn]) -> str | None:
            try:
                return self._dialect.render(self._dialect.messages(turns), conversation)
            except InputError:
                return None

        turns = conversation.turns
        for role, name in {(turn.role, name): None for turn in turns for name in turn.extra}:
            # A result's id and name only tie it to its call.
            if role == "tool" and name in ("tool_call_id", "name"):
                continue
            if (role, name) not in self._is_unused:
                without = [_without_field(turn, name) if turn.role == role else turn for turn in turns]
                self._is_unused[role, name] = rendered(without) == rendered(turns)
            if self._is_unused[role, name]:
                findings.leave_unused(f"the field {name[:50]!r} of {role} turns")

    def _is_plain(self, conversation: Conversation, index: int, reply: Reply) -> bool:
        """Whether the reply is its words and the usual end token, in a conversation of nothing but text."""
        turn, dialect = conversation.turns[index], self._dialect
        has_more = any(t.calls or t.reasoning or not t.trained or t.role == "developer" for t in conversation.turns)
        has_more = has_more or bool(conversation.tools or conversation.options) or self._is_dated or not index
        usual = reply.end == dialect.closing.token == dialect.after_user
        return not has_more and usual and reply.body.strip() == turn.content.strip()


def _without_field(turn: Turn, name: str) -> Turn:
    return replace(turn, extra={key: value for key, value in turn.extra.items() if key != name})


def _holds(text: str, words: str) -> bool:
    """A template may trim what it is given, or escape it."""
    return words.strip() in text or all(word in text for word in set(_WORD.findall(words)))


def _with_stand_ins(conversation: Conversation) -> Conversation:
    words = (f"qzx{number}xzq" for number in itertools.count())

    def stand_in(turn: Turn) -> Turn:
        return replace(
            turn.reasoned(turn.reasoning and next(words)),
            content=turn.content.strip() and next(words),
            calls=tuple(Call(next(words), {"key": next(words)}, call.id) for call in turn.calls),
        )

    tools = [example_tool(next(words))] if conversation.tools else []
    return Conversation([stand_in(turn) for turn in conversation.turns], tools, conversation.options)
