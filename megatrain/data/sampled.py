"""What a plan must expect of steps whose rows the model writes itself."""

from dataclasses import dataclass, field

import numpy as np

from megatrain.batch import IGNORED, Batch, Tokens
from megatrain.data.sources import Source


@dataclass
class LongestReplies:
    """Each of a source's prompts with `samples` replies of `reply_tokens`, which share nothing but their prompt."""

    prompts: Source
    samples: int
    reply_tokens: int
    batch_size: int  # prompts
    is_uneven: bool
    steps_per_epoch: int = field(init=False)

    def __post_init__(self) -> None:
        self.steps_per_epoch = self.prompts.steps_per_epoch

    def batch(self, step: int) -> Batch:
        prompts = [row for row in self.prompts.batch(step).input_ids for _ in range(self.samples)]
        pairs = [(prompt, np.full(self.reply_tokens, row)) for row, prompt in enumerate(prompts)]
        labels = [np.concatenate([np.full_like(prompt, IGNORED), reply]) for prompt, reply in pairs]
        return Batch(map(np.concatenate, pairs), labels)

    def step_tokens(self, steps: int) -> Tokens:
        return self.samples * (self.prompts.step_tokens(steps) + self.batch_size * self.reply_tokens)

    def most_tokens(self, steps: int) -> int:
        return int(self.step_tokens(steps).max())
