"""What a run minimises. The objectives themselves are in objectives/, or in a file of the user's."""

from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass, replace
from functools import partial
from typing import ClassVar

import torch
from torch import Tensor
from transformers import PreTrainedTokenizerBase

from megatrain.batch import Batch
from megatrain.config.schema import Config
from megatrain.data.rows import Taken
from megatrain.engine import Engine
from megatrain.system import StepResult


@dataclass(frozen=True)
class RunContext:
    """What an objective may know of its run."""

    config: Config  # every key, with the defaults filled in
    tokenizer: Callable[[], PreTrainedTokenizerBase]  # loads it on the first call
    batches: Callable[[], Iterator[Taken]]  # every row of the data that the run will evaluate or train on, once
    # Takes a key of `Objective.saved`, a shape and a type. Returns that tensor from the checkpoint, if it has one.
    restored: Callable[[str, torch.Size, torch.dtype], Tensor | None]


class Objective:
    """A subclass defines `loss`. One that does more than score the data's rows defines `step` and `evaluate`."""

    pairs: ClassVar[bool] = False  # whether each row of the data is a pair, whose chosen row precedes its rejected one
    default_lr: ClassVar[float | None] = None  # AdamW's rate for a pretrained model, in place of the usual default
    dropout: ClassVar[bool] = True  # whether the model's dropout is on in a step
    allows_router_loss: ClassVar[bool] = True  # whether a mixture of experts may add its balancing loss
    needs_engine: ClassVar[bool] = True  # if not, `engine` may be a baseline, with only the methods of `System`

    def __init__(self, engine: Engine, run: RunContext) -> None:
        self.engine, self.run = engine, run

    def prepare(self) -> Iterable[str] | None:
        """Runs once, while the engine has its starting weights, even in a resumed run. It may yield its progress."""
        return None

    def groups(self, batch: Batch) -> list[int] | None:
        """A number for each row. Rows with the same number reach `loss` in the same call."""
        return [row // 2 for row in range(len(batch.lengths))] if self.pairs else None

    def loss(self, batch: Batch, rows: list[int], log_probabilities: list[Tensor]) -> Tensor:
        """The part of the batch's loss that comes from these rows. Each has a tensor of the shape (targets,).

        It may be called again for the same rows, and on several ranks each sees only its own. So it must keep nothing.
        """
        raise NotImplementedError

    def metrics(self, batch: Batch, log_probabilities: list[Tensor]) -> dict[str, float]:
        """What to report beside the loss, given the log-probabilities of all the batch's rows."""
        return {}

    def step(self, batch: Batch, lr: float) -> StepResult:
        grouped = Batch(batch.input_ids, batch.labels, groups=self.groups(batch))
        result = self.engine.step(grouped, lr, loss=partial(self.loss, batch))
        assert result.log_probabilities is not None
        return replace(result, metrics=self.metrics(batch, result.log_probabilities))

    def evaluate(self, batch: Batch) -> dict[str, float]:
        """The batch's metrics, and its loss under "loss", without training."""
        scored = self.engine.log_probabilities(batch)
        loss = self.loss(batch, list(range(len(scored))), scored)
        return {**self.metrics(batch, scored), "loss": float(loss)}

    def weight(self, batch: Batch) -> int:
        """How much the batch counts in an evaluation's means: by default its pairs, or else its targets."""
        return len(batch.lengths) // 2 if self.pairs else batch.targets

    def saved(self) -> dict[str, Tensor]:
        """What a checkpoint must hold besides the engine's state."""
        return {}
