"""A model whose units stream through the runtime: its weights alone, or with all that trains them."""

from collections.abc import Iterator
from contextlib import contextmanager
from enum import Enum, auto

import torch

from megatrain.errors import MegaTrainError
from megatrain.hardware.ranks import Ranks
from megatrain.model.decoder import Decoder
from megatrain.model.skeleton import move_buffers
from megatrain.model.weights import Weights
from megatrain.optim.formats import rule_for, weights_only_layout
from megatrain.optim.optimizer import Optimizer
from megatrain.planning.plan import Plan
from megatrain.planning.workload import Workload
from megatrain.runtime.activations import OffloadedInputs
from megatrain.runtime.device_update import DeviceUpdate
from megatrain.runtime.expert_groups import ExpertGroups
from megatrain.runtime.gradients import Gradients
from megatrain.runtime.in_backward import AppliedGradients
from megatrain.runtime.model_state import build_states
from megatrain.runtime.places import Place, places
from megatrain.runtime.prefetch import Prefetcher
from megatrain.runtime.streams import Streams
from megatrain.state.buffers import STAGING_BUFFERS
from megatrain.state.disk import Disk
from megatrain.state.unit_state import States


class Condition(Enum):
    WHOLE = auto()
    TORN = auto()  # an update reached only some of the units
    CLOSED = auto()


class StreamedModel:
    def __init__(self, decoder: Decoder, states: States) -> None:
        self.decoder, self.states = decoder, states
        self.condition = Condition.WHOLE

    @staticmethod
    def load(
        decoder: Decoder, source: Weights, prefetcher: Prefetcher, streams: Streams, ranks: Ranks
    ) -> "StreamedModel":
        """With nothing but its weights, in host memory."""
        move_buffers(decoder.model.eval(), streams.device)
        on_host = dict.fromkeys(decoder.units, Place(resident=False, on_disk=()))
        states = build_states(decoder, source, weights_only_layout(decoder.dtype), on_host, streams.device, ranks)
        prefetcher.add(states, ExpertGroups(1, states, streams))
        return StreamedModel(decoder, states)

    def require_whole(self) -> None:
        if self.condition is Condition.CLOSED:
            raise MegaTrainError("The engine is closed.")
        if self.condition is Condition.TORN:
            raise MegaTrainError("An update failed partway, so the state is of no use. Load a saved one.")

    def close(self) -> None:
        self.states.clear()
        self.condition = Condition.CLOSED


class TrainedModel(StreamedModel):
    """Allocates the state as the plan says, and connects everything that moves it or updates it."""

    def __init__(
        self,
        decoder: Decoder,
        source: Weights,
        work: Workload,
        plan: Plan,
        prefetcher: Prefetcher,
        streams: Streams,
        ranks: Ranks,
    ) -> None:
        settings, rule, device = work.settings, rule_for(work.settings), streams.device
        folder = settings.disk_dir or plan.disk_dir
        self.disk = disk = Disk(folder) if folder and plan.disk_bytes else None
        placed = places(decoder, work, plan.policy)
        states = build_states(decoder, source, work.layout, placed, device, ranks, disk, rule.statistics, settings.fold)
        super().__init__(decoder, states)
        self.threads = threads = update_threads(ranks.own_cores(), device, plan.shares_update)
        sharing = device if plan.shares_update else None
        self.optimizer = optimizer = Optimizer(states, rule, settings, threads, streams.timeline, sharing, device)
        cached = [*decoder.layers[-count:], decoder.head] if (count := plan.policy.cached_layers) else []
        self.groups = ExpertGroups(plan.policy.expert_groups, states, streams)
        prefetcher.add(states, self.groups, optimizer, cached)
        self.on_device = DeviceUpdate(states, optimizer, prefetcher, streams) if rule.whole_tensors else None
        summing = (settings.gradient_slots, states, streams, ranks, self.groups, plan.compiled)
        self.gradients = (
            AppliedGradients(*summing, optimizer, self.on_device)
            if settings.update_in_backward
            else Gradients(*summing)
        )
        self.offloaded = OffloadedInputs(plan.offloaded_bytes, streams)

    @contextmanager
    def updating(self) -> Iterator[None]:
        """Around work that changes one unit after another."""
        self.condition = Condition.TORN
        yield
        self.condition = Condition.WHOLE

    @contextmanager
    def updating_in_backward(self, lr: float) -> Iterator[None]:
        """Around a step that stores no gradient. Until its first unit is updated, an error leaves the state whole."""
        self.gradients.has_updated = False
        self.optimizer.begin(lr, grad_norm=0)
        try:
            with self.updating():
                yield
        finally:
            if not self.gradients.has_updated:
                self.optimizer.steps -= 1
                self.condition = Condition.WHOLE

    def reset(self) -> None:
        """Forget the transfers of a pass. No stream may have work left."""
        self.gradients.reset()
        self.groups.reset()
        self.offloaded.reset()
        if self.on_device:
            self.on_device.reset()

    def close(self) -> None:
        super().close()
        if self.disk:
            self.disk.close()
        del self.optimizer, self.gradients, self.groups, self.offloaded, self.on_device


def update_threads(cores: int, device: torch.device, shares_update: bool) -> int:
    """One core stays free to feed a GPU. The threads of its share get their own too, up to a quarter of the cores."""
    spared = min(1 + STAGING_BUFFERS, cores // 4) if shares_update else 0
    return max(1, cores - max(spared, device.type == "cuda"))
