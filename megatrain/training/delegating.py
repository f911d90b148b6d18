"""GRPO by a baseline that brings the whole algorithm. The run gives it only the prompts and the rewards."""

from dataclasses import replace
from typing import cast

import torch

from megatrain.batch import Batch
from megatrain.data.prompt_rows import prompts_of
from megatrain.system import Reply, Sampled, Shared, StepResult, WholeGrpo
from megatrain.training.objectives.grpo import GroupRelative
from megatrain.training.samples import Samples


class DelegatedGrpo(GroupRelative):
    needs_engine = False

    def step(self, batch: Batch, lr: float) -> StepResult:
        prompts, each = prompts_of(batch), self.run.config.train.samples
        assert each
        samples = Samples([prompt for prompt in prompts for _ in range(each)], [], each, self.run.text_of)
        metrics: dict[str, float] = {}

        def reward(replies: list[list[int]]) -> list[float]:
            samples.replies = [Reply(tokens, torch.empty(0), stopped=False) for tokens in replies]
            rewards, found = self._rewards(samples)
            metrics.update(found)
            return rewards.flatten().tolist()

        result = cast(WholeGrpo, self.engine).step_on_prompts([prompt.tokens for prompt in prompts], reward, lr)
        rows = samples.batch()
        return replace(result, metrics=metrics, sampled=Sampled(rows, Shared((), 0), rows))
