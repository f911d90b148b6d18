"""The training loop."""

import time
from collections.abc import Iterator
from dataclasses import dataclass

from megatrain.batch import Batch
from megatrain.config import Config
from megatrain.data.sources import Source
from megatrain.errors import MegaTrainError
from megatrain.system import StepResult, System
from megatrain.training.rates import learning_rate

MOST_SKIPPED_IN_A_ROW = 3


@dataclass(frozen=True)
class Step:
    batch: Batch
    result: StepResult
    seconds: float
    timed: bool  # whether it comes after the warm-up


def train(system: System, source: Source, config: Config) -> Iterator[Step]:
    """Run every step. Their times leave no gaps, and the timed ones hold exactly their own updates."""
    steps = config.train.steps
    assert steps is not None
    warmup = min(config.measure.warmup_steps, steps - 1)
    skipped = 0
    last = time.perf_counter()
    for step in range(steps):
        batch = source.batch(step)
        result = system.step(batch, learning_rate(config.optim, step, steps))
        if step + 1 in (warmup, steps):
            system.flush()
        now = time.perf_counter()
        yield Step(batch, result, now - last, timed=step >= warmup)
        last = now
        skipped = skipped + 1 if result.skipped else 0
        if skipped == min(MOST_SKIPPED_IN_A_ROW, steps):
            raise MegaTrainError(
                f"The gradient was not finite in {skipped} steps in a row, up to step {step + 1}. "
                "Try a lower optim.lr, and check the weights."
            )
