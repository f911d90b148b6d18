"""The replies that one step drew for its prompts."""

import math
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any

from torch import Tensor

from megatrain.batch import IGNORED, Batch
from megatrain.data.prompt_rows import Prompt
from megatrain.system import Reply, Sampled, Shared


@dataclass
class Samples:
    prompts: list[Prompt]  # one for each reply, so each stands `each` times in a row
    replies: list[Reply]
    each: int
    text_of: Callable[[Sequence[int]], str]

    @cached_property
    def texts(self) -> list[str]:
        """The replies, without special tokens."""
        return [self.text_of(reply.tokens) for reply in self.replies]

    def given(self, row: int) -> str | list[dict[str, Any]]:
        """A reply's prompt, as the data has it. Ids become text."""
        prompt = self.prompts[row]
        return self.text_of(prompt.tokens) if prompt.given is None else prompt.given

    def batch(self, rows: Iterable[int] | None = None, temperature: float = 1) -> Batch:
        """All the replies or some, each after its prompt. The replies are the targets."""
        rows = range(len(self.replies)) if rows is None else rows
        pairs = [(self.prompts[row].tokens, self.replies[row].tokens) for row in rows]
        labels = [[IGNORED] * len(prompt) + reply for prompt, reply in pairs]
        return Batch([prompt + reply for prompt, reply in pairs], labels, temperature=temperature)

    def metrics(self) -> dict[str, float]:
        lengths = [len(reply.tokens) for reply in self.replies]
        return {
            "reply_tokens": sum(lengths) / len(lengths),
            "longest_reply_tokens": max(lengths),
            "cut_share": sum(not reply.stopped for reply in self.replies) / len(lengths),
        }

    def work(self, trained: Batch) -> Sampled:
        """For `StepResult.sampled`, from which a run counts the step's new tokens and its arithmetic."""
        repeated = tuple(len(prompt.tokens) for row, prompt in enumerate(self.prompts) if row % self.each)
        return Sampled(self.batch(), Shared(repeated, len(repeated)), trained)

    def for_reading(self, step: int, group: int, rewards: Tensor | None = None) -> dict[str, Any]:
        """One prompt with its replies, for `RunContext.keep_samples`."""
        rows = range(group * self.each, (group + 1) * self.each)
        replies: list[dict[str, Any]] = [
            {"text": self.texts[row], "cut": not self.replies[row].stopped} for row in rows
        ]
        for reply, reward in zip(replies, [] if rewards is None else rewards[rows].tolist(), strict=False):
            reply["reward"] = None if math.isnan(reward) else reward
        reference = self.prompts[rows[0]].reference
        return {"step": step, "prompt": self.given(rows[0]), "reference": reference, "replies": replies}
