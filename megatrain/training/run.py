"""One whole run: resume, train, evaluate, save and export."""

import math
import time
from collections import defaultdict
from collections.abc import Generator, Iterator
from contextlib import ExitStack
from dataclasses import dataclass, field
from itertools import chain
from pathlib import Path

from megatrain.data.sources import Epochs
from megatrain.engine import Engine
from megatrain.errors import MegaTrainError, notify
from megatrain.hardware.ranks import ALONE, Ranks
from megatrain.saving.checkpoint import Checkpoint, Notes
from megatrain.saving.checkpoints import Best, complete
from megatrain.saving.export import saved_weights
from megatrain.system import System
from megatrain.training.divergence import Start, divergence
from megatrain.training.job import Job
from megatrain.training.loop import Step, train
from megatrain.training.objectives import Figures, Objective, Preferences, Supervised
from megatrain.training.outputs import Outputs
from megatrain.training.resuming import noted_settings
from megatrain.training.stops import handling_stop_signals

SAVE_EVERY_SECONDS = 3600  # without checkpoint.every


@dataclass(frozen=True)
class Evaluation:
    step: int
    loss: float
    figures: Figures = field(default_factory=dict)  # besides the loss


@dataclass(frozen=True)
class Saved:
    what: str
    path: Path


@dataclass(frozen=True)
class Progress:
    line: str


Event = Step | Evaluation | Saved | Progress


class Run:
    """Making one checks the folders and the checkpoint, which is before any weight is loaded. Close it afterwards.

    A run that saves no model puts it in `keep_in`, if that is given.
    """

    def __init__(self, job: Job, scratch: Path, keep_in: Path | None = None, ranks: Ranks = ALONE) -> None:
        self._job, self._config, self._ranks = job, job.config, ranks
        assert job.config.train.steps is not None
        self._steps = job.config.train.steps
        self.outputs = Outputs(job, ranks)
        with ExitStack() as on_refusal:
            on_refusal.callback(self.close)
            self.outputs.open(scratch, keep_in)
            on_refusal.pop_all()
        self._checkpoints = checkpoints = self.outputs.checkpoints
        self.first_step = self._step = checkpoints.step if checkpoints else 0
        start = checkpoints.latest.notes.start if checkpoints and checkpoints.latest else None
        self._start = Start(*start) if start else None
        self._verdicts: dict[int, str | None] = {}  # on divergence, by step
        self._was_signalled = False
        self.stopped = False  # by a signal to any rank, after which the run saves and ends
        self._saved_at = time.monotonic()

    @property
    def resumes_from(self) -> Path | None:
        """The folder of checkpoints, while it holds one."""
        return self._checkpoints.folder if self._checkpoints and complete(self._checkpoints.folder) else None

    def close(self) -> None:
        self.outputs.close()

    def events(self, system: System) -> Iterator[Event]:
        self.outputs.require_room()  # again, since the system may have put state on the same disk
        objective = yield from self._objective(system)
        with ExitStack() as stack:
            if self._checkpoints:
                assert isinstance(system, Engine)
                self._checkpoints.restore(system)
            if self._checkpoints or self._config.save:
                stack.enter_context(handling_stop_signals(self._stop))
            yield from self._train(system, objective)
            if self.stopped:
                yield from self._save_at_stop(system, objective)
            else:
                stack.enter_context(handling_stop_signals(self._stop))  # an export that has begun is finished
                yield from self._finish(system, objective)

    def _objective(self, system: System) -> Generator[Progress, None, Objective]:
        job = self._job
        if job.config.train.loss == "sft":
            return Supervised(system)
        assert isinstance(system, Engine) and isinstance(job.source, Epochs)
        splits = [rows for rows in (job.rows, job.eval_rows) if rows]
        latest = self._checkpoints.latest if self._checkpoints else None
        preferences = Preferences(system, job.config.train.dpo_beta, splits, latest)
        first_epoch = map(job.source.batch, range(min(self._steps, job.source.steps_per_epoch)))
        pairs = 0
        for count in preferences.take_reference(chain(job.evaluation_batches(), first_epoch)):
            pairs += count
            yield Progress(f"Scoring with the reference model: {pairs:,} pairs")
        return preferences

    def _train(self, system: System, objective: Objective) -> Iterator[Event]:
        config = self._config
        yield from self._evaluate(system, objective)
        self._saved_at = time.monotonic()
        for step in train(objective, self._job.source, config, self.first_step, self._wants_pause):
            self._step = step.number
            if self._start is None and math.isfinite(step.result.loss):
                self._start = Start(step.number, step.result.loss)
            yield step
            if not step.pause:
                continue
            if self._is_stopping():
                return
            if self._is_save_due(step.number):
                yield from self._save(system, objective)
            elif self._is_hour_over():
                yield from self._save_if_possible(system, objective)
            if self._is_due(step.number, config.train.eval_every):
                yield from self._evaluate(system, objective)
            if self.stopped:
                return

    def _evaluate(self, system: System, objective: Objective) -> Iterator[Evaluation | Saved]:
        job, checkpoints, step = self._job, self._checkpoints, self._step
        if job.eval_rows is None:
            return
        sums: Figures = defaultdict(float)
        total = 0
        for batch in job.evaluation_batches():
            if self._is_stopping():
                return
            means, count = objective.evaluate(batch)
            total += count
            for name, mean in means.items():
                sums[name] += mean * count
        loss = sums.pop("loss") / total
        yield Evaluation(step, loss, {name: value / total for name, value in sums.items()})
        candidate = Best(step, loss, job.eval_rows.summary.fingerprint)
        is_wanted = job.config.checkpoint.keep_best and step
        if checkpoints and is_wanted and checkpoints.is_better(candidate) and not self._divergence(objective):
            yield from self._save(system, objective)
            checkpoints.keep_as_best(candidate)
            yield Saved("best checkpoint so far", checkpoints.path_of(step))

    def _save(self, system: System, objective: Objective) -> Iterator[Saved]:
        if self._checkpoints and self._checkpoints.step < self._step:
            assert isinstance(system, Engine)
            notes = Notes(noted_settings(self._config), start=self._start, diverged=bool(self._divergence(objective)))
            path = self._checkpoints.save(system, self._step, objective.saved(), notes)
            self._saved_at = time.monotonic()
            yield Saved("checkpoint", path)

    def _save_if_possible(self, system: System, objective: Objective) -> Iterator[Saved]:
        """A checkpoint that nobody asked for must not end the run."""
        self._saved_at = time.monotonic()
        if self.outputs.lack_for_checkpoint():
            notify("A checkpoint was left out, because its disk has no room for it.")
            return
        try:
            yield from self._save(system, objective)
        except MegaTrainError as error:
            if self._ranks.count > 1:  # the others may not know of it, and would wait for this rank
                raise
            notify(str(error))

    def _save_at_stop(self, system: System, objective: Objective) -> Iterator[Saved]:
        checkpoints = self._checkpoints
        if checkpoints and checkpoints.step < self._step:
            yield from (self._save_if_possible if self.outputs.is_automatic else self._save)(system, objective)
        if (checkpoints.step if checkpoints else 0) < self._step:
            folder = self._export(system, self.outputs.unfinished_model_dir(self._step))
            yield Saved(f"weights of step {self._step}, without the optimizer's state", folder)

    def _finish(self, system: System, objective: Objective) -> Iterator[Saved]:
        checkpoints, rows, folder = self._checkpoints, self._job.eval_rows, self.outputs.model_dir
        best = None
        if checkpoints and rows and self._config.checkpoint.keep_best:
            best = checkpoints.best_on(rows.summary.fingerprint)
        if verdict := self._divergence(objective):
            if not (best and folder):
                raise MegaTrainError(f"{verdict} No model was saved or replaced. Try a lower optim.lr.")
            notify(f"{verdict} The best checkpoint is from before that.")
        if folder is None:
            return
        earlier = None
        if checkpoints and best and best.step != self._step:
            earlier = Checkpoint(checkpoints.path_of(best.step))
            earlier.verify(self._ranks)
        try:
            folder = self._export(system, folder, earlier)
        except MegaTrainError:
            if checkpoints and checkpoints.step < self._step:
                yield from self._save_if_possible(system, objective)
            raise
        self.outputs.finish()
        if self._config.exports:
            which = f" of step {best.step}, the best, with an evaluation loss of {best.loss:.4f}" if best else ""
            yield Saved(f"model{which}", folder)

    def _export(self, system: System, folder: Path, earlier: Checkpoint | None = None) -> Path:
        """The weights of the `earlier` checkpoint, or else the system's. Returns where they went."""
        if earlier:
            weights = saved_weights(earlier, self._job.decoder)
        elif isinstance(system, Engine):  # a step has room for a whole tensor's gradient there, and none on the host
            weights = system.named_weights(None, self._job.device)
        else:
            weights = system.named_weights()
        written: list[Path] = []
        gathered = () if earlier else weights
        self._ranks.on_first(lambda: written.append(self.outputs.exporter.write(folder, weights)), gathered)
        return written[0] if written else folder

    def _divergence(self, objective: Objective) -> str | None:
        """A run that only measures, on random tokens or folded, is not judged."""
        job, step = self._job, self._step
        if self._start is None or job.config.model.fold or (job.rows is None and not job.config.exports):
            return None
        if step not in self._verdicts:
            self._verdicts[step] = divergence(objective, job.source, self._start, step)
        return self._verdicts[step]

    def _stop(self, *_: object) -> None:
        self._was_signalled = True

    def _is_stopping(self) -> bool:
        self.stopped = bool(self._ranks.most(int(self._was_signalled)))
        return self.stopped

    def _is_due(self, step: int, every: int | None) -> bool:
        return step == self._steps or (every is not None and step % every == 0)

    def _is_save_due(self, step: int) -> bool:
        """A last checkpoint would be of no use in the run's own folder, unless the user keeps it."""
        asked = self._config.checkpoint
        if step == self._steps and self.outputs.is_automatic:
            return asked.keep is not None
        return self._is_due(step, asked.every)

    def _is_hour_over(self) -> bool:
        if not self._checkpoints or self._config.checkpoint.every or self._step == self._steps:
            return False
        return bool(self._ranks.most(int(time.monotonic() - self._saved_at >= SAVE_EVERY_SECONDS)))

    def _wants_pause(self, step: int) -> bool:
        intervals = (self._config.checkpoint.every, self._config.train.eval_every)
        return self._is_stopping() or any(self._is_due(step, every) for every in intervals) or self._is_hour_over()
