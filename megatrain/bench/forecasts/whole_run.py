"""How long a whole run on given rows takes, and the disk that it saves to."""

import math
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

import numpy as np

from megatrain.batch import Tokens
from megatrain.bench.forecasts.estimates import Estimate
from megatrain.config.schema import Config
from megatrain.model.decoder import Decoder
from megatrain.model.size import ModelSize
from megatrain.planning.plan import Policy
from megatrain.planning.sampling import Call, sampling_seconds
from megatrain.planning.timing import Rates, deferred_parameters, scoring_seconds, step_time
from megatrain.planning.workload import Workload
from megatrain.programs.prefixes import Tree
from megatrain.programs.teacher import Teacher
from megatrain.saving.checkpoints import DEFAULT_KEEP
from megatrain.saving.export import weights_bytes
from megatrain.settings import Settings
from megatrain.training.batches import Batches
from megatrain.training.objectives import find_objective
from megatrain.training.outputs import checkpoint_bytes
from megatrain.training.saver import SAVE_EVERY_SECONDS

_COMPILING_SECONDS = 30  # with the rest of a start that does not grow with the model
_ALLOCATED_BYTES = 20e9  # of host memory that are zeroed and pinned in a second
_SAVING_SHARE = 0.7  # of the disk's rate


class Load(NamedTuple):
    """The work of one pass over some rows."""

    tokens: float  # that are computed
    span: float  # the length of equal rows whose attention would cost as much for each token

    @classmethod
    def of(cls, tokens: float, lengths: Tokens, shared: Tokens | int = 0) -> "Load":
        """`lengths` are those of typical rows, and `shared` counts the first tokens of each that are not computed."""
        squares = np.square(lengths, dtype=float) - np.square(shared, dtype=float)
        return cls(tokens, float(squares.sum() / (lengths - shared).sum()))


class Seconds(NamedTuple):
    start: float
    steps: float
    sampling: float
    teacher: float
    reference: float  # for an objective that first scores its pairs with the starting model
    evaluation: float
    saving: float


@dataclass(frozen=True)
class WholeRun:
    config: Config
    decoder: Decoder
    settings: Settings
    batches: Batches
    rates: Rates
    teacher: ModelSize | None
    step_tokens: float  # of the mean step's rows
    mean_step: Load

    @classmethod
    def of(
        cls,
        config: Config,
        decoder: Decoder,
        settings: Settings,
        batches: Batches,
        rates: Rates,
        teacher: Teacher | None,
    ) -> "WholeRun":
        tokens = float(batches.planned.step_tokens(batches.steps)[: batches.steps].mean())
        sampled = batches.sampled(settings)
        lengths = np.concatenate([batch.lengths for batch in sampled])
        mean_step = Load.of(tokens, lengths)
        if settings.share_prefixes:
            trees = [Tree.of(batch) for batch in sampled]
            lengths = np.array([tree.batch.lengths[row] for tree in trees for row in tree.rows])
            shared = np.concatenate([tree.shared for tree in trees])
            mean_step = Load.of(tokens * (1 - shared.sum() / lengths.sum()), lengths, shared)
        return cls(config, decoder, settings, batches, rates, teacher.size if teacher else None, tokens, mean_step)

    @property
    def counted_tokens(self) -> float:
        """Those of the mean step that a rate counts: the new ones, if the run samples."""
        replies = self.batches.replies
        return replies.batch_size * replies.samples * replies.reply_tokens if replies else self.step_tokens

    def of_mean_step(self, estimate: Estimate) -> Estimate:
        """With the time of that step, which includes its sampling and its teacher's pass."""
        if (training := self._training_seconds(estimate)) is None:
            return estimate
        parts = {
            estimate.limit: training,
            "sampling": self._sampling_seconds(estimate),
            "the teacher": self._teacher_seconds(estimate),
        }
        return replace(estimate, step_seconds=sum(parts.values()), limit=max(parts, key=parts.__getitem__))

    def _training_seconds(self, estimate: Estimate) -> float | None:
        """A baseline's is known for the largest step only, and is scaled by the tokens."""
        if not estimate.planned:
            most_tokens = self.batches.source.most_tokens(self.batches.steps)
            return estimate.step_seconds and estimate.step_seconds * self.step_tokens / most_tokens
        work, policy = _resized(*estimate.planned, self.mean_step)
        if self.batches.replies:  # sampling waits for the whole update
            work = replace(work, settings=replace(work.settings, overlap_update=False))
        return step_time(work, policy, self.rates, deferred_parameters(work, policy)).step

    def _sampling_seconds(self, estimate: Estimate) -> float:
        if not (estimate.planned and (replies := self.batches.replies)):
            return 0
        prompt_tokens = (self.step_tokens - self.counted_tokens) / (replies.batch_size * replies.samples)
        is_paged = self.decoder.abilities.replaceable_attention
        call = Call(replies.batch_size, prompt_tokens, replies.samples, replies.reply_tokens, is_paged)
        return sampling_seconds(*estimate.planned, self.rates, estimate.gpu_budget_bytes, call)

    def _teacher_seconds(self, estimate: Estimate) -> float:
        if not (estimate.planned and self.teacher):
            return 0
        work, policy = _resized(*estimate.planned, self.mean_step)
        work = replace(work, size=self.teacher, settings=replace(work.settings, fp8=False))
        return scoring_seconds(work, replace(policy, resident_units=0), self.rates)

    def seconds(self, estimate: Estimate) -> Seconds | None:
        if (step := self._training_seconds(estimate)) is None:
            return None
        steps, batches, rates = self.batches.steps, self.batches, self.rates
        sampling, teacher = self._sampling_seconds(estimate), self._teacher_seconds(estimate)
        # A third of a baseline's step is the forward pass.
        scoring = scoring_seconds(*_resized(*estimate.planned, self.mean_step), rates) if estimate.planned else step / 3

        evaluations = 1 + math.ceil(steps / (self.config.train.eval_every or steps))
        referred = 0.0
        if find_objective(self.config.train.loss).pairs:
            referred = self._evaluated_steps + min(steps, batches.source.steps_per_epoch)
        evaluated = sampling + teacher + (0 if self.config.train.reward else scoring)
        start = _COMPILING_SECONDS + estimate.host_bytes / _ALLOCATED_BYTES
        if self.config.model.path:
            of_teacher = self.decoder.dtype.itemsize * self.teacher.streamed(0)[0] if self.teacher else 0
            start += (weights_bytes(self.decoder) + of_teacher) / rates.disk_bytes
        evaluation = evaluations * self._evaluated_steps * evaluated
        seconds = Seconds(start, steps * step, steps * sampling, steps * teacher, referred * scoring, evaluation, 0)
        written_bytes = self._export_bytes if self.config.exports else 0
        if estimate.planned:
            written_bytes += self._saves(sum(seconds)) * checkpoint_bytes(
                self.decoder, self.settings, self.config.model.path
            )
        return seconds._replace(saving=written_bytes / (_SAVING_SHARE * rates.disk_bytes))

    def size(self) -> str:
        steps, computed = self.batches.steps, self.mean_step.tokens / self.step_tokens
        words = f"The run has {steps:,} step{'' if steps == 1 else 's'} and "
        if self.batches.replies:
            return (
                f"{words}up to {round(steps * self.counted_tokens):,} new tokens. Times assume that every reply "
                f"reaches generation.max_tokens={self.batches.replies.reply_tokens}, and leave out any rewards."
            )
        words += f"{round(steps * self.step_tokens):,} tokens"
        if computed < 1:
            return f"{words}. Rows share prefixes, so the engine computes about {computed:.0%} of them."
        return f"{words}, which are all computed."

    def time_and_disk(self, estimate: Estimate) -> str:
        """For one of the engine's estimates."""
        if not (seconds := self.seconds(estimate)):
            return f"{estimate.system} does not fit the GPU."
        names = ("starting", "steps", "sampling", "the teacher", "reference scores", "evaluation", "saving")
        parts = ", ".join(f"{name} {_duration(part)}" for name, part in zip(names, seconds, strict=True) if part)
        words = f"As {estimate.system}, it takes about {_duration(sum(seconds))}: {parts}."
        if estimate.lacking:
            words += " That needs more host memory than there is."
        if self._keeps_checkpoints:
            checkpoint, one_bytes = (
                self.config.checkpoint,
                checkpoint_bytes(self.decoder, self.settings, self.config.model.path),
            )
            kept = (checkpoint.keep or (DEFAULT_KEEP if checkpoint.dir else 1)) + checkpoint.keep_best
            copies = max(1, min(kept + 1, self._saves(sum(seconds))))  # an old one goes only after the new one is whole
            words += (
                f" A checkpoint takes {_size(one_bytes)} of disk, and those kept up to {_size(copies * one_bytes)}."
            )
        if self.config.exports:
            words += f" The export takes {_size(self._export_bytes)}."
        return words

    @property
    def _evaluated_steps(self) -> float:
        """How many steps' worth one evaluation has. Few prompts take nearly as long to answer as a step's."""
        rows, replies = self.batches.eval_rows, self.batches.replies
        if not rows:
            return 0
        return math.ceil(len(rows) / replies.batch_size) if replies else rows.lengths().sum() / self.step_tokens

    @property
    def _export_bytes(self) -> int:
        return weights_bytes(self.decoder, self.config.export_adapter)

    @property
    def _keeps_checkpoints(self) -> bool:
        return bool(self.config.save or self.config.checkpoint.dir)

    def _saves(self, run_seconds: float) -> int:
        checkpoint, steps = self.config.checkpoint, self.batches.steps
        if not self._keeps_checkpoints:
            return 0
        best = math.ceil(steps / (self.config.train.eval_every or steps)) if checkpoint.keep_best else 0
        if checkpoint.every:
            return max(best, math.ceil(steps / checkpoint.every))
        return max(best, int(run_seconds // SAVE_EVERY_SECONDS) + (1 if checkpoint.dir else 0))


def _resized(work: Workload, policy: Policy, load: Load) -> tuple[Workload, Policy]:
    """The plan is for the largest step in full rows. This is the same plan for a step of equal rows with that load."""
    rows = max(1, round(load.tokens / work.ranks / load.span))
    seq_len = max(2, round(load.tokens / work.ranks / rows))
    if prefix := work.settings.prefix_tokens:  # each further micro-batch computes it again
        lines = math.ceil(rows * seq_len / max(1, policy.micro_batch_size * work.seq_len - prefix))
        seq_len += (lines - 1) * prefix // rows
    sizes: dict[str, Any] = {
        name: min(rows, math.ceil(getattr(policy, name) * work.seq_len / seq_len))
        for name in ("micro_batch_size", "accumulation_size", "depth_first_size")
    }
    if policy.accumulation_size >= work.batch_size:
        sizes["accumulation_size"] = rows
    unset: dict[str, Any] = dict.fromkeys([*sizes, "batch_tokens"])
    settings = replace(work.settings, batch_size=rows * work.ranks, seq_len=seq_len, prefix_tokens=0, **unset)
    return replace(work, settings=settings), replace(policy, **sizes)


def _duration(seconds: float) -> str:
    if seconds < 100:
        return f"{seconds:.2g} s" if seconds < 10 else f"{seconds:.0f} s"
    return f"{seconds / 60:.0f} min" if seconds < 6000 else f"{seconds / 3600:,.1f} h"


def _size(size_bytes: float) -> str:
    return f"{size_bytes / 1e9:,.0f} GB" if size_bytes >= 1e11 else f"{size_bytes / 1e9:.3g} GB"
