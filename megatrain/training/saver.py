"""When a run writes its checkpoints and its model, and which weights it writes."""

import math
import time
from collections.abc import Iterator
from pathlib import Path

from megatrain.engine import Engine
from megatrain.errors import Diverged, MegaTrainError, first_line, notify
from megatrain.hardware.ranks import Ranks
from megatrain.saving.checkpoint import Checkpoint, Notes
from megatrain.saving.checkpoints import Best
from megatrain.saving.export import saved_weights
from megatrain.system import System
from megatrain.training.divergence import Start, divergence
from megatrain.training.events import Evaluation, Saved, Step
from megatrain.training.job import Job
from megatrain.training.objective import Objective
from megatrain.training.outputs import Outputs
from megatrain.training.resuming import noted_settings
from megatrain.training.schedules import is_due

SAVE_EVERY_SECONDS = 3600  # without checkpoint.every


class Saver:
    """It must be told of every step, through `note`."""

    def __init__(self, job: Job, outputs: Outputs, system: System, objective: Objective, ranks: Ranks) -> None:
        self._job, self._config, self._outputs = job, job.config, outputs
        self._system, self._objective, self._ranks = system, objective, ranks
        self._checkpoints = checkpoints = outputs.checkpoints
        self._step = checkpoints.step if checkpoints else 0
        start = checkpoints.latest.notes.start if checkpoints and checkpoints.latest else None
        self._start = Start(*start) if start else None
        self._verdicts: dict[int, str | None] = {}  # what `divergence` said, by step
        self._updates: int | None = None  # the engine's, when the last step ended
        self.start_clock()

    def start_clock(self) -> None:
        """The hour until the next automatic checkpoint begins now."""
        self._saved_at = time.monotonic()

    def note(self, step: Step) -> None:
        self._step = step.number
        self._updates = self._system.updates if isinstance(self._system, Engine) else None
        if self._start is None and math.isfinite(step.result.loss):
            self._start = Start(step.number, self._objective.evaluated_loss(step.result))

    def wants_pause(self, step: int) -> bool:
        return is_due(step, self._config.checkpoint.every, self._job.steps) or self._is_hour_over()

    def in_pause(self) -> Iterator[Saved]:
        if self._is_save_due():
            yield from self._save()
        elif self._is_hour_over():
            yield from self._save_if_possible()

    def keep_if_best(self, evaluation: Evaluation) -> Iterator[Saved]:
        checkpoints, rows, step = self._checkpoints, self._job.eval_rows, evaluation.step
        if not (checkpoints and rows and self._config.checkpoint.keep_best and step):
            return
        candidate = Best(step, evaluation.loss, rows.summary.fingerprint)
        if checkpoints.is_better(candidate) and not self._divergence():
            yield from self._save()
            checkpoints.keep_as_best(candidate)
            yield Saved("best checkpoint so far", checkpoints.path_of(step))

    def at_stop(self, judges: bool = True) -> Iterator[Saved]:
        """A checkpoint, or only the weights if there can be none."""
        checkpoints = self._checkpoints
        if checkpoints and checkpoints.step < self._step:
            yield from self._save_if_possible(judges) if self._outputs.is_automatic else self._save(judges)
        if (checkpoints.step if checkpoints else 0) < self._step:
            folder = self._export(self._outputs.unfinished_model_dir(self._step))
            yield Saved(f"weights of step {self._step}, without the optimizer's state", folder)

    def at_failure(self) -> Iterator[Saved]:
        """As at a stop, if the state is still that of the last whole step. Judging the run might fail again.

        Several ranks save nothing, since the others may not know of the failure.
        """
        system, saves = self._system, self._checkpoints or self._config.exports
        if saves and self._ranks.count == 1 and isinstance(system, Engine) and system.updates == self._updates:
            try:
                yield from self.at_stop(judges=False)
            except Exception as error:  # the failure may have taken the GPU or the disk with it
                notify(f"The latest steps could not be saved: {first_line(error)}")

    def at_end(self) -> Iterator[Saved]:
        """The model: the best one with `checkpoint.keep_best`, and never one that diverged."""
        checkpoints, rows, folder = self._checkpoints, self._job.eval_rows, self._outputs.model_dir
        best = None
        if checkpoints and rows and self._config.checkpoint.keep_best:
            best = checkpoints.best_on(rows.summary.fingerprint)
        if verdict := self._divergence():
            if not (best and folder):
                raise Diverged(f"{verdict} No model was saved or replaced. Try a lower optim.lr.")
            notify(f"{verdict} The best checkpoint is from before that.")
        if folder is None:
            return
        earlier = None
        if checkpoints and best and best.step != self._step:
            earlier = Checkpoint(checkpoints.path_of(best.step))
            earlier.verify(self._ranks)
        try:
            folder = self._export(folder, earlier)
        except MegaTrainError:
            if checkpoints and checkpoints.step < self._step:
                yield from self._save_if_possible()
            raise
        self._outputs.finish()
        if self._config.exports:
            which = f" of step {best.step}, the best, with an evaluation loss of {best.loss:.4f}" if best else ""
            yield Saved(f"model{which}", folder)

    def _save(self, judges: bool = True) -> Iterator[Saved]:
        if self._checkpoints and self._checkpoints.step < self._step:
            assert isinstance(self._system, Engine)
            diverged = bool(self._divergence()) if judges else None
            notes = Notes(noted_settings(self._config), start=self._start, diverged=diverged)
            began = time.monotonic()
            path = self._checkpoints.save(self._system, self._step, self._objective.saved(), notes)
            self.start_clock()
            yield Saved("checkpoint", path, self._saved_at - began)

    def _save_if_possible(self, judges: bool = True) -> Iterator[Saved]:
        """A checkpoint that nobody asked for must not end the run when it fails."""
        self.start_clock()
        if self._outputs.lack_for_checkpoint():
            notify("A checkpoint was left out, because its disk has no room for it.")
            return
        try:
            yield from self._save(judges)
        except MegaTrainError as error:
            if self._ranks.count > 1:  # the other ranks may not know of the error, and would wait for this one
                raise
            notify(str(error))

    def _export(self, folder: Path, earlier: Checkpoint | None = None) -> Path:
        """Write the weights of the `earlier` checkpoint, or else the system's. Returns where they went."""
        system, frozen = self._system, not self._config.export_adapter
        if earlier:
            weights = saved_weights(earlier, self._job.decoder, self._job.origin.weights, frozen)
        elif isinstance(system, Engine):
            # The plan leaves room for one whole tensor on the GPU, but not on the host.
            weights = system.named_weights(None, self._job.device, frozen)
        else:
            weights = system.named_weights()
        written: list[Path] = []
        gathered = () if earlier else weights
        self._ranks.on_first(lambda: written.append(self._outputs.exporter.write(folder, weights)), gathered)
        return written[0] if written else folder

    def _divergence(self) -> str | None:
        """A run that only measures, on random tokens or folded, is not judged."""
        job, step = self._job, self._step
        if self._start is None or job.config.model.fold or (job.rows is None and not job.config.exports):
            return None
        if step not in self._verdicts:
            self._verdicts[step] = divergence(self._objective, job.source, self._start, step)
        return self._verdicts[step]

    def _is_save_due(self) -> bool:
        """A finished run removes its automatic checkpoints, so it writes a last one only with `checkpoint.keep`."""
        asked = self._config.checkpoint
        if self._step == self._job.steps and self._outputs.is_automatic:
            return asked.keep is not None
        return is_due(self._step, asked.every, self._job.steps)

    def _is_hour_over(self) -> bool:
        if not self._checkpoints or self._config.checkpoint.every or self._step == self._job.steps:
            return False
        return bool(self._ranks.most(int(time.monotonic() - self._saved_at >= SAVE_EVERY_SECONDS)))
