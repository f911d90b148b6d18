"""The runtime: one device, its streams and slots, and the models that stream through them."""

import math
from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager, nullcontext

import torch
from torch.profiler import record_function

from megatrain.errors import DoesNotFit
from megatrain.hardware.devices import on_device
from megatrain.hardware.lanes import COMPUTE
from megatrain.hardware.ranks import Ranks
from megatrain.kernels.casts import Kept, keeping_casts
from megatrain.model.decoder import Decoder
from megatrain.model.hybrid import suitable_kernels
from megatrain.model.seeds import own_random_state
from megatrain.model.units import Unit
from megatrain.model.weights import Weights
from megatrain.planning.plan import Plan
from megatrain.planning.workload import Workload
from megatrain.runtime.gradients import ignore
from megatrain.runtime.models import StreamedModel, TrainedModel
from megatrain.runtime.prefetch import Prefetcher
from megatrain.runtime.routes import Bound, Group, Visit, unrolled
from megatrain.runtime.streams import Streams


class Runtime:
    """It knows nothing of what a pass computes. A program hands it a route, and it brings each unit in time.

    The two budgets are what the models may still take. Adding a model uses some of them up.
    """

    def __init__(
        self,
        device: torch.device,
        dtype: torch.dtype,
        ranks: Ranks,
        weight_slots: int,
        host_bytes: float = math.inf,
        device_bytes: float = math.inf,
    ) -> None:
        self.device, self.dtype, self.ranks = device, dtype, ranks
        self.host_bytes, self.device_bytes = host_bytes, device_bytes
        self.streams = Streams(device)
        self.prefetcher = Prefetcher(weight_slots, dtype, self.streams, ranks)
        self.models: list[StreamedModel] = []

    def add_trained(self, decoder: Decoder, source: Weights, work: Workload, plan: Plan) -> TrainedModel:
        """The plan must fit the budgets."""
        self.host_bytes -= plan.host_bytes + (0 if work.has_gpu else plan.device_bytes)
        self.device_bytes -= plan.device_bytes
        self.models.append(
            model := TrainedModel(decoder, source, work, plan, self.prefetcher, self.streams, self.ranks)
        )
        return model

    def add_weights_only(self, decoder: Decoder, source: Weights) -> StreamedModel:
        """A model that only goes forward, such as a teacher. All its parameters must be frozen."""
        assert not decoder.trained_parameters and decoder.dtype == self.dtype
        host_bytes = sum(unit.size for unit in decoder.units) * self.dtype.itemsize // self.ranks.count
        device_bytes = self.prefetcher.growth_bytes(max(unit.size for unit in decoder.units))
        if host_bytes > self.host_bytes or device_bytes > self.device_bytes:
            raise DoesNotFit(
                f"A second model needs {host_bytes / 1e9:,.3g} GB more on the host, and {device_bytes / 1e9:,.3g} GB "
                "more on the device."
            )
        self.host_bytes, self.device_bytes = self.host_bytes - host_bytes, self.device_bytes - device_bytes
        self.models.append(model := StreamedModel.load(decoder, source, self.prefetcher, self.streams, self.ranks))
        return model

    @property
    def spare_bytes(self) -> float:
        """What the compute device may hold beyond the models' plans."""
        is_one_memory = self.device.type == "cpu" or torch.cuda.get_device_properties(self.device).is_integrated
        return min(self.device_bytes, self.host_bytes) if is_one_memory else self.device_bytes

    def run(
        self, route: Sequence[Visit], steps: list[list[Group]], watch: Callable[[Visit], None] = lambda _: None
    ) -> None:
        """Send each gradient accumulation step along the route. It is known ahead, so transfers overlap the arithmetic.

        Afterwards, every unit that the route differentiates has the whole batch's gradient.
        """
        stops = [stop for step in steps for stop in unrolled(route, step)]
        gradients = {unit: model.gradients for model in self._trained for unit in model.states}
        contributions = [visit.unit for visit in route if visit.yields_gradient] * len(steps)
        scales: dict[Unit, Kept] = defaultdict(dict)  # no route reads a unit again after updating it
        with self.streaming():
            self.prefetcher.expect([(visit.unit, visit.graph) for visit, _, _ in stops])
            for model in self._trained:
                model.gradients.expect([unit for unit in contributions if unit in model.states])
            for visit, group, continues in stops:
                watch(visit)
                unit, name = visit.unit, f"{visit.run.__name__}: {visit.unit.name}"
                in_one_piece = len(group.micro_batches) == 1 and not visit.in_slices
                with (
                    record_function(name),
                    # A gradient takes the place of the last one, which the update of every row must have read by then.
                    self.prefetcher.bound(unit, whole=visit.yields_gradient) as (parameters, address),
                    self.streams.timeline.working(COMPUTE, name),
                    keeping_casts(scales[unit], with_values=not in_one_piece),
                    gradients[unit].collecting(unit, continues, in_one_piece)
                    if visit.yields_gradient
                    else nullcontext(ignore) as add,
                ):
                    bound = Bound(visit.layer, parameters, add, address)
                    visit.begin(group, bound)
                    for micro in group.micro_batches:
                        visit.run(micro, bound)
                        if visit is route[-1]:
                            micro.release()
            for model in self._trained:
                model.gradients.finish()

    @contextmanager
    def streaming(self) -> Iterator[None]:
        """Around work that books slots. However it ends, they are free afterwards."""
        with ExitStack() as stack:
            stack.callback(self.prefetcher.reset)
            for model in self._trained:
                stack.callback(model.reset)
            stack.callback(self.streams.drain)  # or the update would read gradients that are still on their way
            for model in self._trained:
                stack.enter_context(model.optimizer.queueing())
            yield

    @contextmanager
    def computing(self) -> Iterator[None]:
        """Around any arithmetic of the models. The caller's random state and device are theirs again afterwards."""
        with (
            torch.autograd.set_multithreading_enabled(False),  # handing short graphs to a thread only costs time
            suitable_kernels(self.device, self.dtype),
            on_device(self.device),
            own_random_state(self.device),
            torch.enable_grad(),
        ):
            yield

    def close(self) -> None:
        for model in self._trained:
            model.optimizer.close()
        self.streams.drain()
        self.streams.close()
        self.prefetcher.close()
        while self.models:
            self.models.pop().close()

    @property
    def _trained(self) -> list[TrainedModel]:
        return [model for model in self.models if isinstance(model, TrainedModel)]
