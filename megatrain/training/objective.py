"""What a run minimises. The objectives themselves are in objectives/, or in a file of the user's."""

from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass, replace
from functools import partial
from typing import Any, ClassVar

import numpy as np
import torch
from torch import Tensor
from transformers import PreTrainedTokenizerBase

from megatrain.batch import Batch
from megatrain.config.schema import Config
from megatrain.data.prompt_rows import prompts_of
from megatrain.data.rows import Taken
from megatrain.engine import Engine
from megatrain.errors import InputError
from megatrain.system import StepResult
from megatrain.training.rewards import Rewards
from megatrain.training.samples import Samples


@dataclass(frozen=True)
class RunContext:
    """What an objective may know of its run."""

    config: Config  # every key, with the defaults filled in
    tokenizer: Callable[[], PreTrainedTokenizerBase]  # loads it on the first call
    batches: Callable[[], Iterator[Taken]]  # every row of the data that the run will evaluate or train on, once
    # Takes a key of `Objective.saved`, a shape and a type. Returns that tensor from the checkpoint, if it has one.
    restored: Callable[[str, torch.Size, torch.dtype], Tensor | None]
    # These serve a run with `train.samples`.
    stop_tokens: Sequence[int] = ()
    text_of: Callable[[Sequence[int]], str] = str  # tokens as text, without the special ones
    rewards: Rewards | None = None  # those of `train.reward`
    keep_samples: Callable[[dict[str, Any]], None] = lambda _: None  # adds a line to the run's samples.jsonl


class Objective:
    """A subclass defines `loss`. One that does more than score the data's rows defines `step` and `evaluate`."""

    pairs: ClassVar[bool] = False  # whether each row of the data is a pair, whose chosen row precedes its rejected one
    default_lr: ClassVar[float | None] = None  # AdamW's rate for a pretrained model, in place of the usual default
    dropout: ClassVar[bool] = True  # whether the model's dropout is on in a step
    allows_router_loss: ClassVar[bool] = True  # whether a mixture of experts may add its balancing loss
    needs_engine: ClassVar[bool] = True  # if not, `engine` may be a baseline, with only the methods of `System`
    step_number = 0  # of the running step or else the last one, counted from 1. The run sets it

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
        grouped = Batch(batch.input_ids, batch.labels, groups=self.groups(batch), images=batch.images)
        result = self.engine.step(grouped, lr, loss=partial(self.loss, batch))
        assert result.log_probabilities is not None
        return replace(result, metrics=self.metrics(batch, result.log_probabilities))

    def evaluate(self, batch: Batch) -> dict[str, float]:
        """The batch's metrics, and its loss under "loss", without training."""
        scored = self.engine.log_probabilities(batch)
        loss = self.loss(batch, list(range(len(scored))), scored)
        return {**self.metrics(batch, scored), "loss": float(loss)}

    def weight(self, batch: Batch) -> int:
        """How much the batch counts in an evaluation's means: by default its prompts, its pairs or its targets."""
        if self.run.config.train.samples:
            return len(batch.lengths)
        return len(batch.lengths) // 2 if self.pairs else batch.targets

    def sample(self, batch: Batch, evaluating: bool = False) -> Samples:
        """`train.samples` replies to each of the batch's prompts. Every evaluation draws the same random numbers."""
        run, prompts = self.run, prompts_of(batch)
        generation, each = run.config.generation, run.config.train.samples
        if not each:
            raise InputError("An objective that samples needs train.samples, which makes the data's rows prompts.")
        place = (0, batch.indices[0] if isinstance(batch, Taken) else 0) if evaluating else (self.step_number, 0)
        replies = self.engine.generate(
            [prompt.tokens for prompt in prompts],
            generation.max_tokens,
            generation.sampling_temperature,
            generation.top_p,
            each,
            run.stop_tokens,
            seed=int(np.random.default_rng([run.config.train.seed, *place]).integers(2**63)),
        )
        return Samples([prompt for prompt in prompts for _ in range(each)], replies, each, run.text_of)

    def evaluated_loss(self, result: StepResult) -> float:
        """The loss that `evaluate` would have given for a step's batch, before its update."""
        return result.loss

    def tolerance(self, first_loss: float, evaluated: dict[str, float]) -> float:
        """By how much the first batch's loss may have risen, now that it `evaluated` so, in a run that is sound."""
        return abs(first_loss) / 2 + 1  # a loss may be negative

    def saved(self) -> dict[str, Tensor]:
        """What a checkpoint must hold besides the engine's state."""
        return {}
