"""Allocates the state, and connects everything that moves it or updates it."""

from collections.abc import Iterator
from contextlib import contextmanager

import torch

from megatrain.hardware.ranks import Ranks
from megatrain.model.decoder import Decoder
from megatrain.model.weights import Weights
from megatrain.optim.formats import rule_for
from megatrain.optim.optimizer import Optimizer
from megatrain.planning.plan import Plan
from megatrain.planning.workload import Workload
from megatrain.runtime.activations import OffloadedInputs
from megatrain.runtime.device_update import DeviceUpdate
from megatrain.runtime.gradients import Gradients
from megatrain.runtime.in_backward import AppliedGradients
from megatrain.runtime.model_state import build_states
from megatrain.runtime.prefetch import Prefetcher
from megatrain.runtime.streams import Streams
from megatrain.state.buffers import STAGING_BUFFERS
from megatrain.state.disk import Disk


class Pipeline:
    def __init__(
        self, decoder: Decoder, source: Weights, work: Workload, plan: Plan, device: torch.device, ranks: Ranks
    ) -> None:
        settings, rule = work.settings, rule_for(work.settings)
        self.is_torn = False  # an update reached only some of the units
        folder = settings.disk_dir or plan.disk_dir
        self.disk = disk = Disk(folder) if folder and plan.disk_bytes else None
        self.states = states = build_states(decoder, source, work, plan.policy, device, disk, rule.statistics, ranks)
        self.streams = streams = Streams(device, has_disk=disk is not None)
        self.threads = threads = update_threads(ranks.own_cores(), device, plan.shares_update)
        self.optimizer = optimizer = Optimizer(
            states, rule, settings, threads, streams.timeline, device if plan.shares_update else None, device
        )
        streams.drain()  # or another stream could use a buffer before this one has finished with its memory
        cached = [*decoder.layers[-count:], decoder.head] if (count := plan.policy.cached_layers) else []
        self.prefetcher = Prefetcher(settings.weight_slots, states, optimizer, streams, cached, ranks)
        self._on_device = DeviceUpdate(states, optimizer, self.prefetcher, streams) if rule.whole_tensors else None
        self.gradients = (
            AppliedGradients(settings.gradient_slots, states, streams, ranks, optimizer, self._on_device, plan.compiled)
            if settings.update_in_backward
            else Gradients(settings.gradient_slots, states, streams, ranks, plan.compiled)
        )
        self.offloaded = OffloadedInputs(plan.offloaded_bytes, streams)

    def apply_stored_gradients(self, lr: float, grad_norm: float) -> None:
        if self._on_device is None:
            self.optimizer.start(lr, grad_norm)
            return
        self.optimizer.begin(lr, grad_norm)
        with self.updating(), self.streaming():
            self._on_device.apply_stored(self.gradients)

    @contextmanager
    def updating(self) -> Iterator[None]:
        """Around work that changes one unit after another."""
        try:
            yield
        except BaseException:
            self.is_torn = True
            raise

    @contextmanager
    def updating_in_backward(self, lr: float) -> Iterator[None]:
        """Around a step that stores no gradient. Until its first unit is updated, an error leaves the state whole."""
        self.gradients.has_updated = False
        self.optimizer.begin(lr, grad_norm=0)
        try:
            yield
        except BaseException:
            self.is_torn = self.gradients.has_updated
            raise
        finally:
            if not self.gradients.has_updated:
                self.optimizer.steps -= 1

    @contextmanager
    def streaming(self) -> Iterator[None]:
        """Around work that books slots. However it ends, they are free afterwards."""
        try:
            with self.optimizer.queueing():
                yield
        finally:
            try:
                self.streams.drain()  # or the update would read gradients that are still on their way
            finally:
                for transfers in (self.prefetcher, self.gradients, self.offloaded):
                    transfers.reset()
                if self._on_device:
                    self._on_device.reset()

    def close(self) -> None:
        self.optimizer.close()
        self.streams.drain()
        self.streams.close()
        if self.disk:
            self.disk.close()
        self.states.clear()
        del self.optimizer, self.prefetcher, self.gradients, self.offloaded, self._on_device


def update_threads(cores: int, device: torch.device, shares_update: bool) -> int:
    """One core stays free to feed a GPU. The threads of its share get their own too, up to a quarter of the cores."""
    spared = min(1 + STAGING_BUFFERS, cores // 4) if shares_update else 0
    return max(1, cores - max(spared, device.type == "cuda"))
