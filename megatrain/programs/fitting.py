"""Keeps a plan true to the device: by measuring before the first step, and by retreating when memory runs out."""

import gc
import warnings
from dataclasses import replace

import torch
from torch import nn

from megatrain.errors import SpeedWarning
from megatrain.hardware.devices import free_resources
from megatrain.hardware.disks import LocalDisk, find_local_disk
from megatrain.hardware.ranks import Ranks
from megatrain.model.decoder import Decoder
from megatrain.model.routers import RouterLoss
from megatrain.optim.formats import layout_for
from megatrain.planning.plan import Plan
from megatrain.planning.planner import Planner
from megatrain.planning.summary import summarise
from megatrain.programs.measuring import Trial
from megatrain.runtime.compiling import Kernels
from megatrain.settings import Settings

_CPU_TOKENS = 512  # in a trial. On a CPU, taking too much memory ends the process


class Fitting:
    """Holds the plan, and the kernels for its shape. A `given` plan never changes."""

    def __init__(
        self, decoder: Decoder, settings: Settings, device: torch.device, given: Plan | None, ranks: Ranks
    ) -> None:
        self._decoder, self._settings, self._device, self._given = decoder, settings, device, given
        self._ranks = ranks
        self._planner = planner_for(decoder, settings, device, ranks)
        self.retreats = 0
        self._make_plan()

    @property
    def budgets(self) -> tuple[float, float]:
        """The bytes that the plan was made for, on the host and on the device."""
        return self._planner.search(self._settings).budgets

    def measure(self, router_loss: RouterLoss | None) -> None:
        """Plan again from what the layers really take, if their family has no tested formula."""
        if self._decoder.abilities.known_memory or self._given:
            return
        tried = 0
        # A measurement holds for any smaller micro-batch.
        while (rows := self._trial_rows()) * (length := self._trial_length()) > tried:
            if self.plan.policy.expert_groups > 1:  # a trial needs room for a whole layer
                return
            tried = rows * length
            # On a CPU, only eager layers can be followed. They take more than compiled ones.
            is_compiled = self.plan.compiled and self.work.has_gpu
            kernels = self.kernels if is_compiled else Kernels(False, None)
            saves = not is_compiled or self.plan.policy.uncheckpointed_layers > 0
            trial = Trial(self._decoder, kernels, router_loss, self._device, self._settings.pack, saves)
            measured = None
            while measured is None:
                try:
                    measured = trial.measure(rows, length)
                except RuntimeError as error:
                    if not is_out_of_memory(error) or rows * length < 4:
                        raise
                    rows, length = (rows // 2, length) if rows > 1 else (1, length // 2)
                    tried = self._settings.batch_size * self._settings.seq_len  # a larger trial would fail too
                _free(self._device)
            measured, tried = max(self._ranks.gather(measured)), self._ranks.most(tried)
            self._planner = replace(self._planner, size=replace(self._planner.size, measured=measured))
            self._make_plan()

    def retreat(self) -> bool:
        """Take a plan that needs less of the device and leaves the state where it is. False if there is none."""
        # Other ranks would be waiting in the middle of the step.
        plan = (
            None
            if self._given or self._ranks.is_joined
            else self._planner.search(self._settings).more_cautious(self.plan)
        )
        if plan:
            self.retreats += 1
            self._adopt(plan)
            said = f"The GPU ran out of memory, so the step is repeated more cautiously.\n{summarise(self.work, plan)}"
            warnings.warn(said, SpeedWarning, stacklevel=6)
        return plan is not None

    def free(self) -> None:
        """What a failed pass held. Its error must be out of reach by now."""
        _free(self._device)

    def _make_plan(self) -> None:
        planner, settings = self._planner, self._settings
        self.work = planner.workload(settings)
        self._adopt(planner.replay(self._given, settings) if self._given else planner.plan(settings))

    def _adopt(self, plan: Plan) -> None:
        self.plan, policy = plan, plan.policy
        shape = (policy.micro_batch_size, policy.slice_tokens or self._settings.seq_len)
        has_shape = policy.slice_tokens or not self._settings.pack
        convolves = any(isinstance(module, nn.Conv1d) for module in self._decoder.model.modules())
        convolves &= not self._decoder.abilities.packing  # a hybrid that can pack has a fusible convolution already
        self.kernels = Kernels(
            plan.compiled, shape if has_shape else None, policy.selective_checkpointing, convolves, self._settings.fp8
        )

    def _trial_length(self) -> int:
        length = self.plan.policy.slice_tokens or self._settings.seq_len
        return length if self.work.has_gpu else min(length, _CPU_TOKENS)

    def _trial_rows(self) -> int:
        rows = self.plan.policy.micro_batch_size
        return rows if self.work.has_gpu else min(rows, _CPU_TOKENS // self._trial_length())


def planner_for(decoder: Decoder, settings: Settings, device: torch.device, ranks: Ranks) -> Planner:
    """For what every rank can count on, so that all of them make the same plan."""

    def common_disk() -> LocalDisk | None:
        own = find_local_disk()
        free_bytes = min(ranks.gather(own.free_bytes if own else 0))
        if own is None or not free_bytes:
            return None
        # Ranks that share a disk measure it together, so each sees its share of the rate.
        return LocalDisk(own.folder, free_bytes, lambda: min(ranks.gather(own.measure() * len(ranks.neighbours))))

    free = ranks.least(free_resources(device, settings.disk_dir), device)
    return Planner(decoder.size(), free, layout_for, common_disk)


def is_out_of_memory(error: BaseException) -> bool:
    """The compiler wraps the allocator's error in one of its own."""
    return isinstance(error, torch.OutOfMemoryError) or "CUDA out of memory" in str(error)


def _free(device: torch.device) -> None:
    if device.type == "cuda":
        gc.collect()
        torch.cuda.empty_cache()
