"""Scoring: one forward pass, for the targets' log-probabilities. It needs no more memory than training does."""

from collections.abc import Iterator

from torch import Tensor

from megatrain.batch import Batch
from megatrain.model.decoder import Decoder
from megatrain.programs.executor import Executor
from megatrain.programs.head import Head
from megatrain.programs.micro_batches import Division
from megatrain.programs.passes import Passes
from megatrain.runtime.routes import Visit


def mean_loss(executor: Executor, batch: Batch) -> float:
    return executor.whole_loss(_score(executor, batch), batch)


def log_probabilities(executor: Executor, batch: Batch) -> list[Tensor]:
    return executor.every_row(_score(executor, batch).log_probabilities() if batch.targets else {}, batch)


def forward_route(decoder: Decoder, passes: Passes) -> Iterator[Visit]:
    """Up to the last layer's output, saving nothing."""
    yield from passes.before_embedding(saves=False)
    yield Visit(decoder.embedding, passes.embed)
    for layer, unit in enumerate(decoder.layers):
        yield Visit(unit, passes.forward_dropping_input, layer)


def score_with(head: Head, executor: Executor, division: Division) -> Head:
    decoder = executor.model.decoder
    route = [*forward_route(decoder, executor.passes(division.batch, step=0)), Visit(decoder.head, head.score)]
    executor.runtime.run(route, division.steps(), executor.watch)
    return head


def _score(executor: Executor, batch: Batch) -> Head:
    return executor.execute(lambda division: score_with(executor.head(batch, step=0), executor, division), batch)
