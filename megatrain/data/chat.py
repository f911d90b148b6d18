"""Writes a conversation with the model's chat template, and finds the assistant's turns in the result.

Stock templates do not mark those turns. A turn starts where the prompt for it, as used at inference, ends.
"""

import os
from collections.abc import Iterator
from functools import cached_property
from typing import Any

from transformers import PreTrainedTokenizerBase

from megatrain.data.layouts import Conversation
from megatrain.errors import InputError, first_line

_PLACEHOLDER = "<the reply goes here>"


class ChatTemplate:
    def __init__(self, tokenizer: PreTrainedTokenizerBase) -> None:
        self._tokenizer = tokenizer

    def write(self, conversation: Conversation) -> tuple[str, Iterator[tuple[int, int]]]:
        """The text, and the span of each assistant turn with the token that ends it."""
        text = self._render(conversation.messages, conversation.tools)
        if not self._end_of_turn and conversation.messages[-1]["role"] == "assistant":
            text += self._tokenizer.eos_token or ""  # or the model would never learn to stop
        return text, self._spans(conversation, text)

    def _spans(self, conversation: Conversation, text: str) -> Iterator[tuple[int, int]]:
        messages, tools = conversation.messages, conversation.tools
        end = 0
        for index, message in enumerate(messages):
            content = message["content"].strip()
            if index == 0 or message["role"] != "assistant" or not (content or "tool_calls" in message):
                continue
            prompt = self._render(messages[:index], tools, add_generation_prompt=True)
            # Some templates rewrite earlier turns, or end the prompt with an opening that a stored turn lacks.
            start = len(prompt) if text.startswith(prompt) else text.find(content, max(end, _shared(prompt, text)))
            if start < 0:
                raise InputError("the chat template rewrites an assistant turn so that it cannot be found.")
            if not self._end_of_turn:
                is_last = index == len(messages) - 1
                end = len(text) if is_last else _shared(self._render(messages[: index + 1], tools), text)
            else:
                close = text.find(self._end_of_turn, start + len(content) * text.startswith(content, start))
                end = len(text) if close < 0 else close + len(self._end_of_turn)
            yield start, end

    @cached_property
    def _end_of_turn(self) -> str:
        """The first special token after a reply, if there is one."""
        exchange = [{"role": "user", "content": "?"}, {"role": "assistant", "content": _PLACEHOLDER}]
        closing = self._render(exchange, None).partition(_PLACEHOLDER)[2]
        added = self._tokenizer.added_tokens_decoder
        tokens = self._tokenizer.encode(closing, add_special_tokens=False)
        return next((added[token].content for token in tokens if token in added and added[token].special), "")

    def _render(self, messages: list[dict[str, Any]], tools: Any, add_generation_prompt: bool = False) -> str:
        try:
            return self._tokenizer.apply_chat_template(
                messages, tools=tools, tokenize=False, add_generation_prompt=add_generation_prompt
            )
        except Exception as error:  # a template can raise anything
            raise InputError(f"the chat template refuses this conversation: {first_line(error)}") from error


def _shared(first: str, second: str) -> int:
    return len(os.path.commonprefix([first, second]))  # noqa: RUF071 (these are not paths)
