"""What a run minimises: the loss of its targets, or DPO's loss over pairs."""

from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from typing import Protocol

import torch
from torch import Tensor
from torch.nn.functional import logsigmoid

from megatrain.batch import Batch
from megatrain.data.rows import Rows, Taken
from megatrain.engine import Engine
from megatrain.saving.checkpoint import Checkpoint
from megatrain.system import StepResult, System

Figures = dict[str, float]


class Objective(Protocol):
    def step(self, batch: Batch, lr: float) -> StepResult: ...

    def flush(self) -> None: ...

    def evaluate(self, batch: Batch) -> tuple[Figures, int]:
        """The batch's means, and how many things they are taken over."""

    def saved(self) -> dict[str, Tensor]:
        """What a checkpoint must hold besides the engine's state."""


class Supervised:
    def __init__(self, system: System) -> None:
        self._system = system

    def step(self, batch: Batch, lr: float) -> StepResult:
        return self._system.step(batch, lr)

    def flush(self) -> None:
        self._system.flush()

    def evaluate(self, batch: Batch) -> tuple[Figures, int]:
        return {"loss": self._system.evaluate(batch)}, batch.targets

    def saved(self) -> dict[str, Tensor]:
        return {}


@dataclass(frozen=True, kw_only=True)
class PreferenceResult(StepResult):
    reward_margin: float
    reward_accuracy: float


class Preferences:
    """DPO with the sigmoid loss (Rafailov et al., 2023). A batch holds each pair's chosen, then its rejected row.

    The reference model is the starting one. It takes part only through two numbers for each pair.
    """

    def __init__(self, engine: Engine, beta: float, splits: Iterable[Rows], checkpoint: Checkpoint | None) -> None:
        self._engine, self._beta = engine, beta
        self._reference: dict[str, Tensor] = {}  # NaN where it is not yet known
        for rows in splits:
            key, shape = _key(rows), torch.Size([len(rows), 2])
            if checkpoint and key in checkpoint:
                self._reference[key] = checkpoint.tensor(key, shape, torch.float64)
            else:
                self._reference[key] = torch.full(shape, torch.nan, dtype=torch.float64)

    def take_reference(self, batches: Iterable[Taken]) -> Iterator[int]:
        """The engine must still have its starting weights. After each batch that was new, yields its pairs."""
        for batch in batches:
            reference = self._reference[_key(batch.rows)]
            if (is_new := reference[batch.indices].isnan()).any():
                sums = _sums(self._engine.log_probabilities(batch))
                reference[batch.indices] = sums.where(is_new, reference[batch.indices])
                yield len(batch.indices)

    def step(self, batch: Batch, lr: float) -> StepResult:
        assert isinstance(batch, Taken)
        reference = self._reference[_key(batch.rows)][batch.indices].flatten()

        def loss(rows: list[int], log_probabilities: list[Tensor]) -> Tensor:
            order = torch.tensor(rows).argsort()
            gains = (_sums(log_probabilities).flatten() - reference[rows])[order]
            return -logsigmoid(self._beta * (gains[0::2] - gains[1::2])).sum() / len(batch.indices)

        groups = [row // 2 for row in range(len(batch.lengths))]
        result = self._engine.step(Batch(batch.input_ids, batch.labels, groups=groups), lr, loss=loss)
        assert result.log_probabilities is not None
        margins = self._margins(batch, result.log_probabilities)
        return PreferenceResult(grad_norm=result.grad_norm, skipped=result.skipped, **_figures(margins))

    def flush(self) -> None:
        self._engine.flush()

    def evaluate(self, batch: Batch) -> tuple[Figures, int]:
        assert isinstance(batch, Taken)
        return _figures(self._margins(batch, self._engine.log_probabilities(batch))), len(batch.indices)

    def saved(self) -> dict[str, Tensor]:
        return self._reference

    def _margins(self, batch: Taken, scored: list[Tensor]) -> Tensor:
        chosen, rejected = (_sums(scored) - self._reference[_key(batch.rows)][batch.indices]).unbind(dim=1)
        return self._beta * (chosen - rejected)


def _sums(scored: list[Tensor]) -> Tensor:
    return torch.stack([row.sum(dtype=torch.float64) for row in scored]).view(-1, 2)


def _key(rows: Rows) -> str:
    return f"reference/{rows.summary.fingerprint}"


def _figures(margins: Tensor) -> Figures:
    return {
        "loss": -logsigmoid(margins).mean().item(),
        "reward_margin": margins.mean().item(),
        "reward_accuracy": (margins > 0).double().mean().item(),
    }
