"""The engine as a library."""

import math
import os
import time
from collections import defaultdict
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, nullcontext
from dataclasses import asdict
from functools import partial
from typing import Any, Self

import numpy as np
import torch
from torch import Tensor
from transformers import PreTrainedConfig

from megatrain.batch import PADDING, Batch, check_vocabulary, split_for
from megatrain.engine.decoder import Decoder
from megatrain.engine.experts import group_experts
from megatrain.engine.gradients import Gradients
from megatrain.engine.kernels import Kernels
from megatrain.engine.loan_plan import EMBEDDING, LENDING_RATES, Loan, plan_loans
from megatrain.engine.optimizer import Optimizer
from megatrain.engine.passes import Flow, Passes
from megatrain.engine.plan import Resources, compute_dtype, make_plan, workload
from megatrain.engine.routers import RouterLoss, loss_coefficient
from megatrain.engine.schedule import Visit, counting_visits, evaluation_visits, in_groups, run_step, visits
from megatrain.engine.seeds import own_random_state
from megatrain.engine.shelf import Shelf
from megatrain.engine.skeleton import load_config, move_buffers
from megatrain.engine.sliced_passes import SlicedPasses
from megatrain.engine.slots import WeightSlots
from megatrain.engine.state import UnitState
from megatrain.engine.streams import Streams
from megatrain.engine.timeline import Span
from megatrain.engine.units import Unit
from megatrain.engine.weights import Weights, open_weights
from megatrain.errors import InputError, MegaTrainError, Unsupported, require_range
from megatrain.lanes import UPDATE_WAIT
from megatrain.machine import free_host_bytes, usable_cores
from megatrain.settings import Settings
from megatrain.system import StepResult

DTYPES = {"bf16": torch.bfloat16, "fp32": torch.float32}


def choose_device(name: str | None = None) -> torch.device:
    device = torch.device(name or ("cuda" if torch.cuda.is_available() else "cpu"))
    if device.type == "cpu":
        return device
    if device.type != "cuda" or not torch.cuda.is_available():
        raise Unsupported(f"The device {name!r} is not available. The engine runs on a CUDA GPU or on the CPU.")
    return torch.device("cuda", torch.cuda.current_device() if device.index is None else device.index)


def free_resources(device: torch.device) -> Resources:
    if device.type == "cpu":
        return Resources(free_host_bytes(), None)
    torch.cuda.empty_cache()
    return Resources(free_host_bytes(), torch.cuda.mem_get_info(device)[0])


class Engine:
    """Trains every parameter of a transformers decoder with AdamW, streaming it through one GPU.

    `model` is a Hugging Face folder or hub name, or a configuration. A configuration starts from seeded random
    weights, unless `weights` names a folder or hub repository to read them from.
    """

    def __init__(
        self,
        model: str | os.PathLike[str] | PreTrainedConfig,
        settings: Settings,
        *,
        weights: str | os.PathLike[str] | None = None,
    ) -> None:
        if isinstance(model, str | os.PathLike):
            model, weights = load_config(model), weights or model
        self.settings = settings
        self.device = device = choose_device(settings.device)
        has_gpu = device.type == "cuda"
        dtype = DTYPES[compute_dtype(settings.dtype, has_gpu)]
        self._decoder = decoder = Decoder(model, dtype, settings.seq_len, settings.pack, bool(settings.slice_tokens))
        decoder.check_length(settings.seq_len)
        self._work = workload(decoder.size(), settings, has_gpu)
        self.plan = make_plan(self._work.size, settings, free_resources(device))
        source = open_weights(decoder, weights, settings.seed)

        with self._on_device():
            self._states = self._load(source)
            move_buffers(decoder.model, device)
            self._streams = Streams(device)
            threads = max(1, usable_cores() - has_gpu)  # one core stays free to feed the GPU
            helper = device if self.plan.shares_update else None
            self._optimizer = Optimizer(self._states, settings, threads, self._streams.timeline, helper)
            self._streams.drain()  # or a helper's stream could use its buffer before this one has zeroed it
            self._slots = WeightSlots(settings.weight_slots, self._states, self._optimizer, self._streams)
            self._gradients = Gradients(settings.gradient_slots, self._states, self._streams)
            self._shelf = Shelf(self.plan.shelf_bytes // decoder.dtype.itemsize, decoder.dtype, self._streams)
        if decoder.has_experts:
            group_experts(decoder.model)
        self._router_loss = RouterLoss(decoder.model, device) if loss_coefficient(decoder.config) else None
        policy = self.plan.policy
        planned_shape = (policy.micro_batch_size, policy.slice_tokens or settings.seq_len)
        has_shape = policy.slice_tokens or not settings.pack
        self._kernels = Kernels(self.plan.compiled, planned_shape if has_shape else None, policy.lean)
        self.watch: Callable[[str], None] | None = None  # is told of each layer as a step comes to it
        self._batches_seen = 0
        self._pending: StepResult | None = None

    def step(self, batch: Batch, lr: float | None = None) -> StepResult:
        """Train on one batch. The update goes on in the background, and the next step starts behind it."""
        result = self.backward(batch)
        self.update(lr)
        return result

    def backward(self, batch: Batch) -> StepResult:
        """The first half of `step`: compute the batch's gradient, in place of any earlier one."""
        loss = self._run(batch, training=True)
        grad_norm = self._gradients.norm()
        self._batches_seen += 1
        self._pending = StepResult(loss, grad_norm, skipped=not math.isfinite(grad_norm))
        return self._pending

    def update(self, lr: float | None = None) -> None:
        """The second half of `step`: clip and apply the gradient, unless it is not finite."""
        require_range("lr", lr, 0)
        result, self._pending = self._require_gradient(), None
        if not result.skipped:
            with self._on_device():
                lr = self.settings.lr if lr is None else lr
                self._slots.loans.update(0 if self.settings.fold else lr, result.grad_norm)
        if not self.settings.overlap_update:
            self.flush()

    def evaluate(self, batch: Batch) -> float:
        """The mean loss over the batch's targets, without dropout or a router loss. It drops a waiting gradient."""
        self._decoder.model.eval()
        try:
            return self._run(batch, training=False)
        finally:
            self._decoder.model.train()

    def flush(self) -> None:
        """Return once every update has been applied."""
        self._require_open()
        start = time.perf_counter()
        self._optimizer.flush()
        self._streams.timeline.add(UPDATE_WAIT, "flush", start, time.perf_counter())
        self._slots.loans.end()
        self._streams.drain()

    def timeline(self) -> list[Span]:
        """What each stream and the update did, and what the arithmetic waited for, since the last batch came in."""
        return self._streams.timeline.spans()

    def named_weights(self) -> Iterator[tuple[str, Tensor]]:
        """fp32 copies of the weights on the CPU, made one unit at a time. A tied weight comes once."""
        self.flush()
        for unit, state in self._states.items():
            yield from ((name, view.clone()) for name, view in unit.named_views(state.master()))

    def named_gradients(self) -> Iterator[tuple[str, Tensor]]:
        """fp32 copies of the gradients before clipping. They exist between `backward` and `update`."""
        self._require_gradient()
        for unit, state in {**self._states, **self._slots.loans.arriving}.items():
            assert state.gradient is not None
            for name, view in unit.named_views(state.gradient):
                yield name, view.to("cpu", torch.float32, copy=True)

    @property
    def updates(self) -> int:
        """How many updates have been made. A skipped step makes none."""
        return self._optimizer.steps

    def state_parts(self) -> Iterator[dict[str, Tensor]]:
        """The training state in fp32, a third of a unit at a time, by "master/", "mean/" or "variance/" and a name.

        The tensors may be the engine's own, so they are valid only until the next step.
        """
        self.flush()
        for unit, state in self._states.items():
            for kind, flat in (("master", state.master), ("mean", state.mean.cpu), ("variance", state.variance.cpu)):
                yield {f"{kind}/{name}": view for name, view in unit.named_views(flat())}

    def load_state(self, read: Callable[[str], Tensor], *, steps: int, updates: int) -> None:
        """Take over a state that was saved under any plan. `read` gives the tensor for a key of `state_parts`."""
        self.flush()
        for unit, state in self._states.items():
            master = torch.zeros(unit.size, dtype=torch.float32)
            for kind, flat in (("master", master), ("mean", state.mean), ("variance", state.variance)):
                for name, view in unit.named_views(flat):
                    view.copy_(read(f"{kind}/{name}"))
            state.set_master(master)
        self._batches_seen, self._optimizer.steps, self._pending = steps, updates, None

    def describe(self) -> dict[str, Any]:
        """The plan, as it appears in a record."""
        return {
            **asdict(self.plan.policy),
            "units": len(self._decoder.units),
            "weights": self.settings.weights,
            "compiled": self.plan.compiled,
            "shares_update": self.plan.shares_update,
            "lent_units": len(self._plan_loans(self._work.batch_size * self._work.seq_len)),
            "attention": self._decoder.config._attn_implementation,
            "planned_device_gb": self.plan.device_bytes / 1e9,
            "planned_host_gb": self.plan.host_bytes / 1e9,
        }

    def close(self) -> None:
        """Stop the update threads and free the state."""
        if self._states:
            self._optimizer.close()
            self._streams.drain()
            self._states.clear()
            self._pending = None
            del self._optimizer, self._slots, self._gradients, self._shelf

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def _load(self, source: Weights) -> dict[Unit, UnitState]:
        decoder = self._decoder
        by_residence = list(dict.fromkeys([decoder.embedding, decoder.head, *decoder.layers]))
        resident = by_residence[: self.plan.policy.resident_units]
        scratch = torch.empty(max(unit.size for unit in decoder.units), dtype=torch.float32, device=self.device)
        states: dict[Unit, UnitState] = {}
        fold, rounded = self.settings.fold, self.settings.weights == "bf16"
        alike: dict[int, list[Unit]] = defaultdict(list)  # layers by their size
        for unit in decoder.units:
            if fold and unit in decoder.layers:
                alike[unit.size].append(unit)
                if len(alike[unit.size]) > fold:
                    states[unit] = states[alike[unit.size][-1 - fold]]
                    continue
            master = scratch[: unit.size].zero_()
            source.fill(unit, master)
            states[unit] = UnitState(unit.size, decoder.dtype, self.device, unit in resident, rounded)
            states[unit].set_master(master)
        return states

    def _run(self, batch: Batch, training: bool) -> float:
        """Send the batch through the model, and return its loss."""
        self._check(batch)
        self._pending = None
        self._streams.timeline.clear()
        self._hurry_rows(batch)
        decoder, policy, router_loss = self._decoder, self.plan.policy, self._router_loss
        one_thread = torch.autograd.set_multithreading_enabled(False)  # handing over short graphs only costs time
        with one_thread, self._on_device(), own_random_state(self.device), torch.enable_grad():
            scale = torch.tensor(1 / batch.targets, dtype=torch.float32, device=self.device)
            seed = (self.settings.seed, self._batches_seen)
            sliced = partial(SlicedPasses, slice_tokens=policy.slice_tokens, seq_len=self.settings.seq_len)
            passes = (sliced if policy.slice_tokens else Passes)(
                decoder, self._kernels, policy.loss_slice, seed, scale, self._shelf, router_loss
            )
            route = visits(decoder, policy, passes) if training else evaluation_visits(decoder, passes)
            waves, trip_tokens = self._waves(batch), policy.trip_size * self.settings.seq_len
            loans = self._plan_loans(sum(batch.lengths)) if training and len(waves) == 1 else []
            self._slots.loans.expect(
                {decoder.embedding if unit == EMBEDDING else decoder.layers[unit]: layer for unit, layer in loans}
            )
            try:
                if router_loss:
                    router_loss.reset(counting=training)
                    if training and (len(waves) > 1 or trip_tokens):
                        run_step(waves, list(counting_visits(decoder, passes)), self._slots, self._gradients)
                        router_loss.counting = False
                run_step(waves, list(route), self._slots, self._gradients, self._tell, trip_tokens)
            finally:
                self._streams.drain()  # or the update would read gradients that are still on their way
                self._shelf.clear()
            return passes.loss_sum.item() / batch.targets + (router_loss.value() if router_loss else 0)

    def _plan_loans(self, tokens: int) -> list[Loan]:
        return plan_loans(self._work, self.plan.policy, tokens, LENDING_RATES) if self.settings.lend_state else []

    def _hurry_rows(self, batch: Batch) -> None:
        looked_up = np.zeros(self._decoder.vocabulary, dtype=bool)
        looked_up[np.concatenate([[PADDING], *batch.input_ids]).astype(int)] = True
        self._optimizer.hurry(self._decoder.embedding, looked_up)

    def _tell(self, visit: Visit) -> None:
        if self.watch and visit.layer >= 0:
            direction = "backward" if visit.yields_gradient else "forward"
            self.watch(f"{direction}, layer {visit.layer + 1} of {len(self._decoder.layers)}")

    def _waves(self, batch: Batch) -> list[list[Flow]]:
        settings, policy = self.settings, self.plan.policy
        has_gpu = self.device.type == "cuda"
        micro_batches = split_for(batch, settings, policy.micro_batch_size, has_gpu, policy.slice_tokens)
        flows = [Flow.start(number, part, self.device, settings.seq_len) for number, part in enumerate(micro_batches)]
        return in_groups(flows, policy.wave_size * settings.seq_len)

    def _check(self, batch: Batch) -> None:
        self._require_open()
        settings = self.settings
        if not batch.targets:
            raise InputError("The batch has no target to learn from.")
        if len(batch.lengths) > settings.batch_size or max(batch.lengths) > settings.seq_len:
            raise InputError(
                f"The batch has {len(batch.lengths)} rows of up to {max(batch.lengths)} tokens, but the engine was "
                f"planned for batch_size={settings.batch_size} and seq_len={settings.seq_len}."
            )
        for input_ids, labels in zip(batch.input_ids, batch.labels, strict=True):
            check_vocabulary(input_ids, labels, self._decoder.vocabulary)

    def _require_open(self) -> None:
        if not self._states:
            raise MegaTrainError("The engine is closed.")

    def _require_gradient(self) -> StepResult:
        if self._pending is None:
            raise MegaTrainError("There is no gradient: call backward first.")
        return self._pending

    def _on_device(self) -> AbstractContextManager[Any]:
        return torch.cuda.device(self.device) if self.device.type == "cuda" else nullcontext()
