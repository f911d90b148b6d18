"""Distillation: the teacher's pass, and then the student's, whose head compares the two whole distributions."""

from collections.abc import Iterator
from contextlib import contextmanager

import torch
from torch import Tensor

from megatrain.batch import Batch, count_targets
from megatrain.programs import score, train
from megatrain.programs.executor import Executor
from megatrain.programs.head import Head
from megatrain.programs.micro_batches import Division, InFlight
from megatrain.programs.teacher import Teacher
from megatrain.system import KL, StepResult


def backward(executor: Executor, teacher: Teacher, batch: Batch, step: int, loss: KL) -> StepResult:
    def program(division: Division) -> StepResult:
        with _taught(executor, teacher, division, step, loss) as head:
            return train.backward_through(head, executor, division, step)

    return executor.execute(program, batch, executor.settings.dropout)


def mean_loss(executor: Executor, teacher: Teacher, batch: Batch, loss: KL) -> float:
    def program(division: Division) -> float:
        with _taught(executor, teacher, division, 0, loss) as head:
            return executor.whole_loss(score.score_with(head, executor, division), batch)

    return executor.execute(program, batch)


@contextmanager
def _taught(executor: Executor, teacher: Teacher, division: Division, step: int, loss: KL) -> Iterator[Head]:
    states = teacher.last_states(executor, division)
    with teacher.head_on_device(executor.runtime):
        yield _TaughtHead(executor, division.batch, step, teacher, states, loss)


class _TaughtHead(Head):
    """A target's label is its place among the teacher's `states`, from which the teacher's logits are made."""

    def __init__(self, executor: Executor, batch: Batch, step: int, teacher: Teacher, states: Tensor, loss: KL) -> None:
        loss_slice = max(1, executor.policy.loss_slice // 2)  # two models' logits take the room of one's
        seed = (executor.settings.seed, step)
        super().__init__(
            executor.model.decoder, executor.fitting.kernels, batch, loss_slice, seed, executor.runtime.device
        )
        self._teacher, self._states, self._reverse = teacher.decoder, states, loss.reverse
        self._places = torch.arange(batch.targets).split([*map(count_targets, batch.labels)])

    def _labels(self, micro: InFlight) -> Tensor:
        places = torch.cat([self._places[row] for row in micro.rows])
        if micro.line is None:
            return places
        # Targets that were merged follow the same tokens, so any one of them stands for all.
        distinct = places.new_empty(len(micro.targets))
        distinct[torch.from_numpy(micro.line.merged)] = places
        return distinct

    def _criterion(self, logits: Tensor, labels: Tensor, scale: Tensor) -> tuple[Tensor, Tensor]:
        with torch.no_grad():
            taught = self._teacher.logits(self._states[labels].to(logits.device))
        return self._kernels.kl_divergence(logits, taught, scale, self._temperature, self._reverse)
