"""DPO with the sigmoid loss (Rafailov et al., 2023)."""

from collections.abc import Iterator

import torch
from torch import Tensor
from torch.nn.functional import logsigmoid

from megatrain import Batch, Engine, Objective, RunContext, Taken


class Preferences(Objective):
    """The reference model is the starting one. It scores each row once, before the first step."""

    pairs = True
    default_lr = 1e-6
    dropout = False
    allows_router_loss = False

    def __init__(self, engine: Engine, run: RunContext) -> None:
        super().__init__(engine, run)
        # For the training data and for the evaluated data: (pairs, 2) log-probabilities, NaN where not yet scored.
        self._references: dict[str, Tensor] = {}

    def prepare(self) -> Iterator[str]:
        pairs = 0
        for batch in self.run.batches():
            reference = self._reference(batch)
            known = reference[batch.indices]
            if known.isnan().any():
                scored = _sums(self.engine.log_probabilities(batch)).view(-1, 2)
                reference[batch.indices] = scored.where(known.isnan(), known)
                pairs += len(batch.indices)
                yield f"Scoring with the reference model: {pairs:,} pairs"

    def loss(self, batch: Batch, rows: list[int], log_probabilities: list[Tensor]) -> Tensor:
        return -logsigmoid(self._margins(batch, rows, log_probabilities)).sum() / self.weight(batch)

    def metrics(self, batch: Batch, log_probabilities: list[Tensor]) -> dict[str, float]:
        margins = self._margins(batch, list(range(len(log_probabilities))), log_probabilities)
        return {"reward_margin": margins.mean().item(), "reward_accuracy": (margins > 0).double().mean().item()}

    def saved(self) -> dict[str, Tensor]:
        return self._references

    def _margins(self, batch: Batch, rows: list[int], log_probabilities: list[Tensor]) -> Tensor:
        """For each pair among the rows, which may come in any order: its chosen reward less its rejected one."""
        assert isinstance(batch, Taken)
        gains = _sums(log_probabilities) - self._reference(batch)[batch.indices].flatten()[rows]
        chosen, rejected = gains[torch.tensor(rows).argsort()].view(-1, 2).unbind(dim=1)
        return self.run.config.train.dpo_beta * (chosen - rejected)

    def _reference(self, batch: Taken) -> Tensor:
        key, shape = f"reference/{batch.data_id}", torch.Size([batch.data_size, 2])
        if key not in self._references:
            saved = self.run.restored(key, shape, torch.float64)
            self._references[key] = torch.full(shape, torch.nan, dtype=torch.float64) if saved is None else saved
        return self._references[key]


def _sums(log_probabilities: list[Tensor]) -> Tensor:
    return torch.stack([row.sum(dtype=torch.float64) for row in log_probabilities])
