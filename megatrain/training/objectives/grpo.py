"""GRPO (Shao et al., 2024): one update for each round of samples, the mean over their tokens, and no KL term."""

import math
import warnings
from dataclasses import replace

import torch
from torch import Tensor

from megatrain import Batch, Engine, Notice, Objective, RunContext, Samples, StepResult

MOST_IMPORTANCE = 3.0  # a token's weight, where training finds it likelier than sampling did
_SPREAD_EPSILON = 1e-4
_MOSTLY_CUT = "Most replies were cut, so raise generation.max_tokens."
_FIRST_ERROR = "reward/first_standard_error"


class GroupRelative(Objective):
    """An evaluation's loss is the negated mean reward, so the best checkpoint is the one with the highest."""

    default_lr = 1e-6
    dropout = False
    allows_router_loss = False

    def __init__(self, engine: Engine, run: RunContext) -> None:
        super().__init__(engine, run)
        self._first_error = run.restored(_FIRST_ERROR, torch.Size([1]), torch.float64)

    def step(self, batch: Batch, lr: float) -> StepResult:
        samples = self.sample(batch)
        rewards, metrics = self._rewards(samples)
        if self._first_error is None:
            self._first_error = torch.tensor([self._standard_error(metrics)], dtype=torch.float64)
        advantages = advantages_of(rewards).flatten()
        if not advantages.any():
            cause = _MOSTLY_CUT if metrics["cut_share"] > 0.5 else "The task may be too hard or too easy."
            warnings.warn(f"A step taught nothing, since each prompt's replies all got one reward. {cause}", Notice, 1)
        # A sample without an advantage has no gradient, so it is not computed. With none left, one sample still gives
        # the step its zero gradient, on which the optimizer's momentum goes on.
        chosen = advantages.nonzero().flatten().tolist() or [0]
        self.run.keep_samples(samples.for_reading(self.step_number, chosen[0] // samples.each, rewards.flatten()))
        drawn = [samples.replies[row].log_probabilities for row in chosen]
        tokens = sum(len(reply.tokens) for reply in samples.replies)

        def loss(rows: list[int], log_probabilities: list[Tensor]) -> Tensor:
            trained, sampled = torch.cat(log_probabilities), torch.cat([drawn[row] for row in rows])
            each = torch.cat([advantages[chosen[row]].expand(len(drawn[row])) for row in rows])
            importance = (trained.detach() - sampled).exp().clamp(max=MOST_IMPORTANCE)
            return -(each * importance * (trained - trained.detach()).exp()).sum() / tokens

        trained = samples.batch(chosen, self.run.config.generation.sampling_temperature)
        result = self.engine.step(trained, lr, loss=loss)
        assert result.log_probabilities is not None
        gap = (torch.cat(result.log_probabilities).exp() - torch.cat(drawn).exp()).abs().mean().item()
        return replace(result, metrics={**metrics, "probability_gap": gap}, sampled=samples.work(trained))

    def evaluate(self, batch: Batch) -> dict[str, float]:
        _, metrics = self._rewards(self.sample(batch, evaluating=True))
        return {**metrics, "loss": -metrics["reward"]}

    def evaluated_loss(self, result: StepResult) -> float:
        return -result.metrics["reward"]

    def tolerance(self, first_loss: float, evaluated: dict[str, float]) -> float:
        """Half of the first reward, and what the luck of two rounds of samples could explain."""
        first_error = 0.0 if self._first_error is None else self._first_error.item()
        return abs(first_loss) / 2 + 4 * math.hypot(first_error, self._standard_error(evaluated))

    def saved(self) -> dict[str, Tensor]:
        return {} if self._first_error is None else {_FIRST_ERROR: self._first_error}

    def _rewards(self, samples: Samples) -> tuple[Tensor, dict[str, float]]:
        """(prompts, samples) sums, with NaN where no reward applies, and their metrics."""
        assert self.run.rewards is not None
        sums, of_each = self.run.rewards(samples, self.step_number)
        rewards, given = sums.view(-1, samples.each), sums[~sums.isnan()]
        return rewards, {
            "reward": given.mean().item(),
            "reward_std": given.std().item() if len(given) > 1 else 0.0,
            **of_each,
            **samples.metrics(),
            "no_signal_share": 1 - advantages_of(rewards).any(dim=1).double().mean().item(),
        }

    def _standard_error(self, metrics: dict[str, float]) -> float:
        """Of the mean reward on given prompts."""
        return metrics["reward_std"] / math.sqrt(self.engine.settings.batch_size)


def advantages_of(rewards: Tensor) -> Tensor:
    """(prompts, samples): each reward against its group's mean and standard deviation. A missing one is left out."""
    is_missing = rewards.isnan()
    centred = (rewards - rewards.nanmean(dim=1, keepdim=True)).masked_fill(is_missing, 0)
    others = (~is_missing).sum(dim=1, keepdim=True) - 1
    spread = (centred.square().sum(dim=1, keepdim=True) / others.clamp(min=1)).sqrt()
    # The mean of equal numbers may differ from them by rounding.
    highest, lowest = rewards.nan_to_num(-math.inf).amax(dim=1), rewards.nan_to_num(math.inf).amin(dim=1)
    return (centred / (spread + _SPREAD_EPSILON)).where((highest > lowest)[:, None], 0).float()
