"""The training loop."""

import time
from collections.abc import Callable, Iterable, Iterator
from dataclasses import replace
from typing import TypeVar

from megatrain.batch import Batch
from megatrain.config.schema import Config
from megatrain.data.decoding import decoded_ahead
from megatrain.data.sources import Source
from megatrain.errors import Diverged
from megatrain.hardware.devices import DTYPES
from megatrain.training.events import Step, plain_metrics
from megatrain.training.objective import Objective
from megatrain.training.schedules import learning_rate

MOST_SKIPPED_IN_A_ROW = 3

_Batch = TypeVar("_Batch", bound=Batch)


def train(
    objective: Objective,
    source: Source,
    config: Config,
    done: int = 0,
    wants_pause: Callable[[int], bool] = lambda _: False,
    has_images: bool = False,
) -> Iterator[Step]:
    """Run the steps after the first `done`.

    An update runs into the next step. So the loop waits for it before the first timed step and after the last, and
    stops the clock only in such a pause.
    """
    steps = config.train.steps
    assert steps is not None
    warm = min(done + config.measure.warmup_steps, steps - 1)
    skipped = 0
    last = time.perf_counter()
    batches: Iterator[Batch] = map(source.batch, range(done, steps))
    if has_images:
        batches = decoded(batches, config)
    for number, batch in enumerate(batches, start=done + 1):
        lr = learning_rate(config.optim, number - 1, steps)
        if number <= warm and (tokens := config.measure.warmup_tokens):
            rows = slice(max(1, tokens // max(batch.lengths)))
            input_ids, labels = ([row[:tokens] for row in part[rows]] for part in (batch.input_ids, batch.labels))
            batch = Batch(input_ids, labels)
        objective.step_number = number
        result = objective.step(batch, lr)
        result = replace(result, metrics=plain_metrics(result.metrics))
        pause = number in (warm, steps) or wants_pause(number)
        stepped = time.perf_counter()
        if pause:
            objective.engine.flush()
        now = time.perf_counter()
        yield Step(number, batch, lr, result, now - last, number > warm, pause, now - stepped if pause else None)
        last = time.perf_counter() if pause else now
        skipped = skipped + 1 if result.skipped else 0
        if skipped == min(MOST_SKIPPED_IN_A_ROW, steps):
            raise Diverged(
                f"The gradient was not finite in {skipped} steps in a row, up to step {number}. "
                "The run has diverged, or its weights are damaged. Try a lower optim.lr."
            )


def decoded(batches: Iterable[_Batch], config: Config) -> Iterator[_Batch]:
    """With their images decoded ahead, in the type of the run's arithmetic."""
    assert config.train.dtype is not None
    return decoded_ahead(batches, DTYPES[config.train.dtype])
