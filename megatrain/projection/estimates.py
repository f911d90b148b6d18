"""Each system's memory, largest batch and step time, for one model and two budgets."""

import bisect
import math
from collections.abc import Iterator
from dataclasses import dataclass, replace
from pathlib import Path

import torch

from megatrain.baselines import sizing
from megatrain.baselines.plain import Setup
from megatrain.config import TUNED_BASELINES, SystemConfig
from megatrain.engine.formats import layout_for
from megatrain.machine import Resources
from megatrain.model.decoder import Decoder
from megatrain.model.size import ModelSize
from megatrain.planning.memory import process_bytes
from megatrain.planning.planner import Planner
from megatrain.planning.search import KERNEL_BYTES, Search
from megatrain.planning.timing import Rates, deferred_parameters, step_time
from megatrain.projection.peers import PEERS
from megatrain.settings import Settings

MOST_ROWS = 4096  # the search for the largest batch ends here

_ANY_HOST_BYTES = 2**62


@dataclass(frozen=True)
class Estimate:
    system: str
    host_bytes: float
    gpu_bytes: float
    lacking: tuple[str, ...]  # the kinds of memory of which there is too little
    largest_batch: int  # in one pass through the model
    step_seconds: float | None  # given the memory that it needs
    limit: str | None


def engine_estimates(size: ModelSize, settings: Settings, resources: Resources, rates: Rates) -> Iterator[Estimate]:
    for weights in ("fp32", "bf16"):
        for placement in ("host",) if settings.fold else ("host", "auto"):
            chosen = replace(settings, weights=weights, placement=placement)
            name = f"megatrain {placement}" + ", weights=bf16" * (weights == "bf16") + ", folded" * bool(settings.fold)
            yield engine_estimate(name, size, chosen, resources, rates)


def engine_estimate(
    name: str, size: ModelSize, settings: Settings, resources: Resources, rates: Rates, finds_largest: bool = True
) -> Estimate:
    planner = Planner(size, resources, layout_for)
    search = planner.search(settings)
    plan = search.best()
    lacking: tuple[str, ...] = () if plan else ("host",)
    plan = plan or Search(search.work, replace(resources, host_bytes=_ANY_HOST_BYTES)).best()
    if plan is None:
        gpu_bytes, host_bytes = search.closest()
        lacking = ("host", "GPU") if host_bytes * resources.ranks > resources.host_bytes else ("GPU",)
        return Estimate(name, host_bytes, gpu_bytes, lacking, 0, None, None)

    same_interval = replace(settings, checkpoint_interval=plan.policy.checkpoint_interval)

    def overflows(rows: int) -> bool:
        return not planner.fits(replace(same_interval, batch_size=rows, accumulation_size=rows, batch_tokens=None))

    largest = 0 if lacking or not finds_largest else bisect.bisect_left(range(1, MOST_ROWS + 1), True, key=overflows)
    times = step_time(search.work, plan.policy, rates, deferred_parameters(search.work, plan.policy))
    return Estimate(name, plan.host_bytes, plan.device_bytes, lacking, largest, times.step, times.limit)


def baseline_estimates(
    decoder: Decoder, settings: Settings, resources: Resources, rates: Rates, offload_ratio: float
) -> Iterator[Estimate]:
    assert resources.gpu_bytes is not None
    gpu_budget = max(1, resources.gpu_bytes - KERNEL_BYTES)
    setup = Setup(decoder.config, None, settings, torch.device("cuda"), decoder.dtype, Path(), None, gpu_budget)
    for name, peer in PEERS.items():
        system = SystemConfig(name, liger=name in TUNED_BASELINES)
        system.offload_ratio = offload_ratio if name == "zero3_tuned" else 1.0
        sized = _size(setup, decoder, system)
        moved = sizing.ZERO_STATE_BYTES * (1 - system.offload_ratio)
        moved += decoder.dtype.itemsize if moved and sized.weights_on_gpu else 0
        host_bytes = process_bytes(has_gpu=True) + (peer.host_bytes - moved) * decoder.parameters
        short = {"host": host_bytes > resources.host_bytes, "GPU": sized.gpu_bytes > gpu_budget}
        lacking = tuple(kind for kind in short if short[kind])
        seconds = limit = None
        if peer.seconds and not short["GPU"]:
            micro_batches = math.ceil(settings.full_rows / sized.rows)
            arithmetic, offloading = peer.step_seconds(
                decoder, settings, rates, sized.uncheckpointed_layers, micro_batches
            )
            offloading *= system.offload_ratio
            seconds = offloading + arithmetic
            limit = "GPU arithmetic" if arithmetic > offloading else "CPU update and transfers"
        if name == "infinity":
            limit = f"disk, of which it needs {sizing.INFINITY_DISK_BYTES * decoder.parameters / 1e9:,.0f} GB"
        largest = 0 if lacking else min(sized.most_rows, MOST_ROWS)
        yield Estimate(name, host_bytes, sized.gpu_bytes, lacking, largest, seconds, limit)


def _size(setup: Setup, decoder: Decoder, system: SystemConfig) -> sizing.Sizing:
    size = {"native": sizing.size_native, "fsdp": sizing.size_fsdp}.get(system.name.removesuffix("_tuned"))
    return (size or sizing.size_zero)(setup, decoder, system)
