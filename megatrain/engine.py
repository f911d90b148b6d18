"""The engine as a library."""

import os
import time
import warnings
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import replace
from functools import cached_property, partial
from pathlib import Path
from typing import Any, Self

import torch
from torch import Tensor
from transformers import PreTrainedConfig

from megatrain.batch import Batch
from megatrain.data.vocabularies import Vocabulary, check_same_tokens
from megatrain.errors import InputError, MegaTrainError, SettingWarning, SpeedWarning, require_range
from megatrain.hardware.devices import DTYPES, check_gpu, check_triton, choose_device, on_device
from megatrain.hardware.lanes import UPDATE_WAIT
from megatrain.hardware.ranks import Ranks
from megatrain.hardware.timeline import Span
from megatrain.model.adapters import own_tokenizer
from megatrain.model.decoder import Decoder
from megatrain.model.skeleton import move_buffers
from megatrain.model.weights import open_weights
from megatrain.planning import choices
from megatrain.planning.plan import Plan
from megatrain.planning.summary import sharing_words, summarise
from megatrain.planning.workload import Workload, compute_dtype
from megatrain.programs import distil, score, train
from megatrain.programs.arguments import check_batch, check_loss, resolved
from megatrain.programs.executor import Executor
from megatrain.programs.fitting import Fitting
from megatrain.programs.generating.request import Progress, checked_request, generating_words
from megatrain.programs.head import Loss
from megatrain.programs.teacher import Teacher
from megatrain.runtime import fp8_products
from megatrain.runtime.models import Condition
from megatrain.runtime.preparing import prepare
from megatrain.runtime.routes import Visit, visit_words
from megatrain.runtime.runtime import Runtime
from megatrain.saving.checkpoints import Checkpoints
from megatrain.saving.export import Origin, export_model, saves_frozen
from megatrain.saving.folders import claimed
from megatrain.saving.identity import Identity, identify
from megatrain.settings import Settings
from megatrain.state import parts
from megatrain.system import KL, Reply, StepResult

Folder = str | os.PathLike[str]


class Engine:
    """Trains a transformers decoder, streaming it through one GPU.

    `model` is a Hugging Face folder or hub name, or a configuration. A configuration starts from seeded random
    weights, unless `weights` names a folder or hub repository to read them from. A given `plan` is run as it is.
    A `teacher` is given as `model` is, and is what `loss=KL()` compares with.
    With `settings.ranks`, every rank must make the same calls, with the same whole batch.
    """

    def __init__(
        self,
        model: Folder | PreTrainedConfig,
        settings: Settings,
        *,
        weights: Folder | None = None,
        plan: Plan | None = None,
        teacher: Folder | PreTrainedConfig | None = None,
    ) -> None:
        model, self._source, settings = resolved(model, weights, settings)
        self.device = device = choose_device(settings.device)
        has_gpu = device.type == "cuda"
        dtype = DTYPES[compute_dtype(settings.dtype, has_gpu)]
        check_gpu(device, dtype)
        if settings.fp8:
            fp8_products.check_available(device)
        self._decoder = decoder = Decoder.of(model, dtype, settings, sliced=bool(plan and plan.policy.slice_tokens))
        self._saves_frozen = saves_frozen(decoder, self._source)
        self._teacher = None if teacher is None else Teacher(teacher, decoder, settings, device)
        if self._teacher:
            check_same_tokens(Vocabulary.of(decoder.vocabulary, self._source), self._teacher.vocabulary())
            settings = self._teacher.budgeted(settings)
        self.settings = settings = replace(settings, lr=settings.rate(decoder.structure.hidden_size))
        self._ranks = ranks = Ranks(settings.ranks)
        with on_device(device):
            self._fitting = Fitting(decoder, settings, device, plan, ranks)
            if has_gpu and choices.uses_triton(self._work, self.plan):
                check_triton()
        if slow_path := decoder.structure.kernels.slow_path(device, dtype):
            warnings.warn(slow_path, SpeedWarning, stacklevel=2)
        router_loss = prepare(decoder, settings.fp8, self.plan.compiled, device, ranks)
        self._runtime = runtime = Runtime(device, dtype, ranks, settings.weight_slots, *self._fitting.budgets)
        with on_device(device):
            source = open_weights(decoder, self._source, settings.seed)
            move_buffers(decoder.model, device)
            with runtime.computing():
                self._fitting.measure(router_loss)
            for notice in choices.notices(self._work, self.plan, is_replayed=plan is not None):
                warnings.warn(notice, SettingWarning, stacklevel=2)
            if self._teacher:
                self._teacher.load(runtime, self.plan.compiled)
            self._model = runtime.add_trained(decoder, source, self._work, self.plan)
        self._executor = Executor(runtime, self._model, self._fitting, settings, router_loss, self._tell)
        self._states = self._model.states
        if settings.share_prefixes and (obstacle := self._executor.sharing_obstacle(settings.dropout)):
            warnings.warn(f"share_prefixes=True does not take effect: {obstacle}.", SettingWarning, stacklevel=2)
        self.watch: Callable[[str], None] | None = None  # is told of each layer as a step comes to it
        self._batches_seen = 0
        self._pending: StepResult | None = None
        self._saved_as: Path | None = None  # the checkpoint that was last written or read

    @property
    def plan(self) -> Plan:
        """It changes only if the GPU runs out of memory."""
        return self._fitting.plan

    @property
    def _work(self) -> Workload:
        return self._fitting.work

    def step(self, batch: Batch, lr: float | None = None, *, loss: Loss | KL | None = None) -> StepResult:
        """Train on one batch. The update goes on in the background, and the next step starts behind it.

        `loss` replaces the mean over the targets. It is called with the numbers of some of the batch's rows and, for
        each, its targets' log-probabilities on the CPU. It returns those rows' part of the loss. `KL()` distils.
        """
        lr = self._rate(lr)
        if not self.settings.update_in_backward:
            result = self.backward(batch, loss=loss)
            self.update(lr)
            return result
        self._check(batch, loss=loss)
        with self._model.updating_in_backward(lr):
            result = self._backward(batch, loss)
        self._finish_update()
        return result

    def backward(self, batch: Batch, *, loss: Loss | KL | None = None) -> StepResult:
        """The first half of `step`: compute the batch's gradient, in place of any earlier one."""
        if self.settings.update_in_backward:
            raise MegaTrainError("With update_in_backward, a step has no halves. Call step.")
        self._check(batch, loss=loss)
        self._pending = None
        self._pending = self._backward(batch, loss)
        return self._pending

    def update(self, lr: float | None = None) -> None:
        """The second half of `step`: clip and apply the gradient, unless it is not finite."""
        lr = self._rate(lr)
        result, self._pending = self._require_gradient(), None
        if not result.skipped:
            with on_device(self.device):
                train.update(self._executor, lr, result.grad_norm)
        self._finish_update()

    def evaluate(self, batch: Batch, *, loss: KL | None = None) -> float:
        """The batch's loss, without dropout or a router loss. It drops a waiting gradient."""
        if not isinstance(loss, KL | None):
            raise InputError("evaluate takes only loss=KL(). Give a function of your own the log_probabilities.")
        self._check(batch, loss=loss)
        self._pending = None
        if loss and self._teacher:
            return distil.mean_loss(self._executor, self._teacher, batch, loss)
        return score.mean_loss(self._executor, batch)

    def log_probabilities(self, batch: Batch) -> list[Tensor]:
        """For each row, one fp32 value for each of its targets, without dropout. It drops a waiting gradient."""
        self._check(batch, needs_target=False)
        self._pending = None
        return score.log_probabilities(self._executor, batch)

    def generate(
        self,
        prompts: Iterable[Sequence[int]],
        max_tokens: int | Sequence[int],
        temperature: float = 1,
        top_p: float = 1,
        samples: int = 1,
        stop_tokens: Iterable[int] = (),
        seed: int | None = None,
        *,
        progress: Progress | None = None,
    ) -> list[Reply]:
        """`samples` replies to each prompt in turn, from the latest weights. It drops a waiting gradient.

        Temperature 0 is greedy. `progress` is told how many replies are finished, and how many tokens are drawn.
        """
        request = checked_request(self._decoder, prompts, max_tokens, temperature, top_p, samples, stop_tokens, seed)
        self.flush()
        self._pending = None
        return self._executor.generate(request, partial(self._tell_generating, progress))

    def flush(self) -> None:
        """Return once every update has been applied."""
        self._model.require_whole()
        start = time.perf_counter()
        self._model.optimizer.flush()
        self._runtime.streams.timeline.add(UPDATE_WAIT, "flush", start, time.perf_counter())
        self._runtime.streams.drain()

    def timeline(self) -> list[Span]:
        """What each stream and the update did, and what the arithmetic waited for, since the last batch came in."""
        return self._runtime.streams.timeline.spans()

    def named_weights(
        self, dtype: torch.dtype | None = torch.float32, device: torch.device | str = "cpu", frozen: bool = True
    ) -> Iterator[tuple[str, Tensor]]:
        """Copies of the weights, made one at a time. A tied weight comes once.

        With `dtype=None`, each has the type that the model computes it in, or fp32 for an adapter. Adapters come
        beside their base, and `frozen=False` leaves out whatever does not train.
        """
        self.flush()
        yield from parts.named_masters(self._states, dtype, device, self._ranks, frozen)

    def named_gradients(self) -> Iterator[tuple[str, Tensor]]:
        """fp32 copies of the gradients before clipping. They exist between `backward` and `update`."""
        self._require_gradient()
        yield from parts.named_gradients(self._states, self._ranks)

    @property
    def updates(self) -> int:
        """How many updates have been made. A skipped step makes none."""
        return self._model.optimizer.steps

    @property
    def update_threads(self) -> int:
        return self._model.threads

    @property
    def state_bytes(self) -> int:
        """Of this rank's arrays, wherever they lie."""
        return sum(state.size_bytes for state in set(self._states.values()))

    def state_parts(self, most_elements: int | None = None, on_host: bool = True) -> Iterator[dict[str, Tensor]]:
        """The training state, one kind of one unit at a time, under keys such as "master/" or "mean/" and a name.

        `most_elements` bounds a part's size, by dividing larger tensors into pieces. A rank gives only its own.
        The tensors may be the engine's own, so they are valid only until the next step. Without `on_host`, state that
        is on the GPU stays there.
        """
        self.flush()
        yield from parts.state_parts(self._states, most_elements, on_host, self._saves_frozen)

    def load_state(self, read: Callable[[str], Tensor | parts.Pieces], *, steps: int, updates: int) -> None:
        """Take over a state that was saved under any plan. `read` gives the tensor for a key of `state_parts`."""
        if self._model.condition is Condition.TORN:
            self._model.condition = Condition.WHOLE
        self._model.require_whole()
        self._model.optimizer.abandon()
        self.flush()
        self._runtime.prefetcher.forget()
        with self._model.updating():
            parts.load_parts(self._states, read, self._saves_frozen)
        self._batches_seen, self._model.optimizer.steps, self._pending = steps, updates, None

    def export(
        self,
        folder: Folder,
        *,
        tokenizer: Folder | None = None,
        stop_tokens: Iterable[int] = (),
        adapter: bool | None = None,
    ) -> None:
        """Write a Hugging Face folder with the source's other files, or with those of another `tokenizer`.

        Generating from it also stops at `stop_tokens`. Adapters are merged in, unless `adapter` or else
        `settings.export_adapter` asks for PEFT's folder.
        """
        self._model.require_whole()
        origin = replace(
            self._origin,
            tokenizer=os.fspath(tokenizer) if tokenizer else self._origin.tokenizer,
            stop_tokens=[*map(int, stop_tokens)],
        )
        as_adapter = self.settings.export_adapter if adapter is None else adapter
        weights = self.named_weights(None, self.device, frozen=not as_adapter)
        self._ranks.on_first(
            lambda: export_model(os.fspath(folder), self._decoder, origin, weights, as_adapter=as_adapter), weights
        )

    def save(self, folder: Folder, keep: int | None = None) -> Path:
        """Add a checkpoint to the folder and return its path. Only the last `keep` stay.

        By default that is 2, beside any that an earlier call chose to keep.
        """
        require_range("keep", keep, 1)
        if self._pending:
            raise MegaTrainError("A checkpoint cannot hold a waiting gradient. Call update first.")
        with self._checkpoints(folder, keep) as checkpoints:
            path = checkpoints.path_of(self._batches_seen).resolve()
            if checkpoints.latest and checkpoints.step >= self._batches_seen:
                if path != self._saved_as or not path.exists():
                    raise InputError(f"{folder} is at step {checkpoints.step}. Resume from it, or save to another.")
            else:
                checkpoints.save(self, self._batches_seen)
        self._saved_as = path
        return path

    def resume(self, folder: Folder) -> int:
        """Go on from the folder's latest checkpoint. Returns the steps that it had taken, or 0 if there is none."""
        with self._checkpoints(folder, None) as checkpoints:
            if checkpoints.latest:
                checkpoints.latest.verify(self._ranks)
                checkpoints.restore(self)
                self._saved_as = checkpoints.latest.path.resolve()
        return checkpoints.step

    def describe(self) -> dict[str, Any]:
        """The plan, as it appears in a record."""
        return self.plan.for_record() | {
            "units": len(self._decoder.units),
            **{
                name: getattr(self.settings, name)
                for name in ("weights", "moments", "optimizer", "update_in_backward", "fp8")
            },
            "retreats": self._fitting.retreats,
            "attention": self._decoder.config._attn_implementation,
        }

    def summary(self) -> str:
        """The plan, in words."""
        sharing = sharing_words(self.settings.share_prefixes, self._executor.sharing_obstacle(self.settings.dropout))
        return f"{summarise(self._work, self.plan)}\n  Prefixes: {sharing}."

    def close(self) -> None:
        """Stop the update threads and free the state."""
        if self._model.condition is not Condition.CLOSED:
            self._runtime.close()
            self._pending = None

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    @cached_property
    def _origin(self) -> Origin:
        origin = Origin(self._work.layout.dtype, self._source, own_tokenizer(self.settings.adapter))
        adapters, vision = self._decoder.adapter_fields, self.settings.tower
        return replace(origin, has_tokenizer=self._source is not None, adapters=adapters, vision=vision)

    @cached_property
    def _identity(self) -> Identity:
        """Kept, since making it reads a layer of the source."""
        return identify(self._decoder, self._source, self.settings)

    @contextmanager
    def _checkpoints(self, folder: Folder, keep: int | None) -> Iterator[Checkpoints]:
        with claimed(os.fspath(folder), f"the folder {folder}", self._ranks) as path:
            yield Checkpoints(path, keep, self._identity, self._origin, self._ranks)

    def _backward(self, batch: Batch, loss: Loss | KL | None) -> StepResult:
        if isinstance(loss, KL):
            assert self._teacher is not None
            result = distil.backward(self._executor, self._teacher, batch, self._batches_seen, loss)
        else:
            result = train.backward(self._executor, batch, self._batches_seen, loss)
        self._batches_seen += 1
        return result

    def _rate(self, lr: float | None) -> float:
        require_range("lr", lr, 0)
        assert self.settings.lr is not None
        return 0 if self.settings.fold else self.settings.lr if lr is None else lr

    def _finish_update(self) -> None:
        if not self.settings.overlap_update:
            self.flush()

    def _tell(self, visit: Visit) -> None:
        teacher = self._teacher.decoder if self._teacher else None
        if self.watch and (words := visit_words(visit, self._decoder, teacher)):
            self.watch(words)

    def _tell_generating(self, progress: Progress | None, done: int, tokens: int) -> None:
        if self.watch:
            self.watch(generating_words(done, tokens))
        if progress:
            progress(done, tokens)

    def _check(self, batch: Batch, needs_target: bool = True, loss: Loss | KL | None = None) -> None:
        self._model.require_whole()
        check_loss(loss, batch, has_teacher=self._teacher is not None)
        check_batch(batch, self.settings, self._decoder, needs_target)

    def _require_gradient(self) -> StepResult:
        if self._pending is None:
            raise MegaTrainError("There is no gradient: call backward first.")
        return self._pending
