"""The order of one whole run: resume, then steps with evaluations and saves between them, then the model."""

import math
from collections import defaultdict
from collections.abc import Iterator
from contextlib import ExitStack, suppress
from pathlib import Path
from typing import cast

import torch
from torch import Tensor

from megatrain.engine import Engine
from megatrain.errors import Diverged, notify
from megatrain.hardware.ranks import ALONE, Ranks
from megatrain.programs.generating.untrained import rows_in_a_call
from megatrain.saving.checkpoints import complete
from megatrain.system import System
from megatrain.training.events import Answers, Evaluation, Event, Progress, Saved, plain_metrics
from megatrain.training.job import Job
from megatrain.training.loop import decoded, train
from megatrain.training.objective import Objective, RunContext
from megatrain.training.outputs import Outputs
from megatrain.training.saver import Saver
from megatrain.training.schedules import is_due
from megatrain.training.stops import handling_stop_signals


class _Signalled(Exception):
    pass


class Run:
    """Making one checks the folders and the checkpoint, before any weight is loaded. Close it afterwards.

    A run that saves no model puts it in `keep_in`, if that is given.
    """

    def __init__(self, job: Job, scratch: Path, keep_in: Path | None = None, ranks: Ranks = ALONE) -> None:
        self._job, self._config, self._ranks = job, job.config, ranks
        self.outputs = Outputs(job, ranks)
        with ExitStack() as on_refusal:
            on_refusal.callback(self.close)
            self.outputs.open(scratch, keep_in)
            on_refusal.pop_all()
        self._checkpoints = checkpoints = self.outputs.checkpoints
        self.first_step = checkpoints.step if checkpoints else 0
        self._was_signalled = False
        self.stopped = False  # whether a signal reached any rank, after which the run saves and ends

    @property
    def resumes_from(self) -> Path | None:
        """The folder of checkpoints, while it holds one."""
        return self._checkpoints.folder if self._checkpoints and complete(self._checkpoints.folder) else None

    def close(self) -> None:
        self.outputs.close()

    def events(self, system: System) -> Iterator[Event]:
        job = self._job
        self.outputs.require_room()  # again, since the system may have put state on the same disk
        context = RunContext(
            job.config,
            lambda: job.encoder.tokenizer,
            lambda: decoded(job.each_batch_once(), job.config),
            self._restored,
            job.stop_tokens,
            job.text_of,
            job.rewards,
            self.outputs.keep_samples,
        )
        objective = job.objective(cast(Engine, system), context)  # a baseline gets only an objective that allows one
        objective.step_number = self.first_step
        yield from map(Progress, objective.prepare() or ())
        saver = Saver(job, self.outputs, system, objective, self._ranks)
        with ExitStack() as stack:
            if self._checkpoints:
                assert isinstance(system, Engine)
                self._checkpoints.restore(system)
            if self._checkpoints or self._config.save:
                stack.enter_context(handling_stop_signals(self._stop))
            try:
                yield from self._train(objective, saver)
                if self.stopped:
                    yield from saver.at_stop()
                else:
                    stack.enter_context(handling_stop_signals(self._stop))  # an export that has begun is finished
                    yield from saver.at_end()
            except Exception as error:
                if not isinstance(error, Diverged):
                    yield from saver.at_failure()
                    if folder := self.resumes_from:
                        notify(f"Once the cause is mended, add checkpoint.dir={folder} to go on.")
                raise

    def _train(self, objective: Objective, saver: Saver) -> Iterator[Event]:
        job, eval_every = self._job, self._config.train.eval_every

        def wants_pause(step: int) -> bool:
            return self._is_stopping() or is_due(step, eval_every, job.steps) or saver.wants_pause(step)

        yield from self._evaluate(objective, saver, self.first_step)
        saver.start_clock()
        has_images = bool(job.rows and job.rows.has_images)
        for step in train(objective, job.source, job.config, self.first_step, wants_pause, has_images):
            saver.note(step)
            yield step
            if step.number == self.first_step + 1 and self.outputs.samples_path:
                yield Saved("first samples, to which every step adds", self.outputs.samples_path)
            if not step.pause:
                continue
            if self._is_stopping():
                return
            yield from saver.in_pause()
            if is_due(step.number, eval_every, job.steps):
                yield from self._evaluate(objective, saver, step.number)
            if self.stopped:
                return

    def _evaluate(self, objective: Objective, saver: Saver, step: int) -> Iterator[Event]:
        if self._job.eval_rows is None:
            return
        sums: dict[str, float] = defaultdict(float)
        weights: dict[str, int] = defaultdict(int)  # by name, since a batch may leave a metric out
        for batch in decoded(self._job.evaluation_batches(), self._config):
            if self._is_stopping():
                return
            metrics, weight = dict(objective.evaluate(batch)), objective.weight(batch)
            for name, mean in {"loss": float(metrics.pop("loss")), **plain_metrics(metrics)}.items():
                sums[name] += mean * weight
                weights[name] += weight
        means = {name: sums[name] / weights[name] for name in sums}
        answers = self._answer(objective.engine, step) if math.isfinite(means["loss"]) else None
        if self.stopped:
            return
        if answers and (match := answers.exact_match):
            means["exact_match"] = match["correct"] / match["rows"]
        evaluation = Evaluation(step, means.pop("loss"), means)
        yield evaluation
        if answers:
            yield answers
        yield from saver.keep_if_best(evaluation)

    def _answer(self, system: System, step: int) -> Answers | None:
        """A baseline cannot generate, so its export is scored afterwards."""
        if not (questions := self._job.questions) or not isinstance(system, Engine):
            return None

        def end_if_signalled(*_: int) -> None:
            if self._was_signalled and not self._ranks.is_joined:  # several ranks must agree first
                raise _Signalled

        with suppress(_Signalled):
            for tally in questions.answer(system.generate, rows_in_a_call(system.device), end_if_signalled):
                if tally.rows == questions.count:
                    match = {"correct": tally.correct, "rows": tally.rows}
                    return Answers(step, tally.shown, match if questions.is_scored else None)
                if self._is_stopping():
                    break
        self.stopped = True
        return None

    def _restored(self, key: str, shape: torch.Size, dtype: torch.dtype) -> Tensor | None:
        latest = self._checkpoints.latest if self._checkpoints else None
        return latest.tensor(key, shape, dtype) if latest and key in latest else None

    def _stop(self, *_: object) -> None:
        self._was_signalled = True

    def _is_stopping(self) -> bool:
        self.stopped = bool(self._ranks.most(int(self._was_signalled)))
        return self.stopped
