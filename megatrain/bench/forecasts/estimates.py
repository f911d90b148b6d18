"""Each system's memory, largest batch and step time, for one model and two budgets."""

import bisect
import math
from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from functools import cache
from pathlib import Path

import torch

from megatrain.baselines import sizing
from megatrain.baselines.plain import Setup
from megatrain.bench.forecasts.peers import PEERS
from megatrain.config.schema import TUNED_BASELINES, SystemConfig
from megatrain.hardware.disks import LocalDisk, find_local_disk
from megatrain.hardware.machine import Resources
from megatrain.model.decoder import Decoder
from megatrain.model.size import ModelSize
from megatrain.optim.formats import layout_for
from megatrain.planning.plan import Policy
from megatrain.planning.planner import Planner
from megatrain.planning.search import KERNEL_BYTES, Search
from megatrain.planning.timing import Rates, deferred_parameters, step_time
from megatrain.planning.workload import Workload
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
    step_seconds: float | None  # as if it had all the memory that it needs
    limit: str | None
    disk_bytes: float = 0
    planned: tuple[Workload, Policy] | None = None  # for the engine
    gpu_budget_bytes: float = 0  # that it planned for


def engine_estimates(size: ModelSize, settings: Settings, resources: Resources, rates: Rates) -> Iterator[Estimate]:
    @cache
    def find_disk() -> LocalDisk | None:
        """With the room that the budgets state, since they may describe another machine."""
        disk = find_local_disk()
        return disk and LocalDisk(disk.folder, resources.disk_bytes, cache(disk.measure))

    for weights in ("fp32", "bf16"):
        for placement in ("host",) if settings.fold else ("host", "auto"):
            chosen = replace(settings, weights=weights, placement=placement)
            name = engine_name(placement, weights, bool(settings.fold))
            yield engine_estimate(name, size, chosen, resources, rates, find_disk)


def engine_name(placement: str, weights: str, is_folded: bool) -> str:
    name = f"megatrain {placement}, weights=bf16" if weights == "bf16" else f"megatrain {placement}"
    return f"{name}, folded" if is_folded else name


def engine_estimate(
    name: str,
    size: ModelSize,
    settings: Settings,
    resources: Resources,
    rates: Rates,
    find_disk: Callable[[], LocalDisk | None],
    finds_largest: bool = True,
) -> Estimate:
    planner = Planner(size, resources, layout_for, find_disk)
    plan = planner.best(settings)
    if plan and plan.disk_dir and not settings.disk_dir:  # the plan found a disk by itself
        planner = replace(planner, resources=replace(resources, disk_bytes=plan.disk_bytes))
        settings = replace(settings, disk_dir=plan.disk_dir)
    search = planner.search(settings)
    lacking: tuple[str, ...] = () if plan else ("host",)
    plan = plan or Search(search.work, replace(resources, host_bytes=_ANY_HOST_BYTES)).best()
    if plan is None:
        gpu_bytes, host_bytes = search.closest()
        needed_bytes = host_bytes + gpu_bytes if resources.is_unified else host_bytes
        lacking = ("host", "GPU") if needed_bytes * resources.ranks > resources.host_bytes else ("GPU",)
        return Estimate(name, host_bytes, gpu_bytes, lacking, 0, None, None)

    same_interval = replace(settings, checkpoint_interval=plan.policy.checkpoint_interval)

    def overflows(rows: int) -> bool:
        return not planner.fits(replace(same_interval, batch_size=rows, accumulation_size=rows, batch_tokens=None))

    largest = 0 if lacking or not finds_largest else bisect.bisect_left(range(1, MOST_ROWS + 1), True, key=overflows)
    times = step_time(search.work, plan.policy, rates, deferred_parameters(search.work, plan.policy))
    limit = f"{times.limit}, with {plan.disk_bytes / 1e9:,.3g} GB on disk" if plan.disk_bytes else times.limit
    memory = (plan.host_bytes, plan.device_bytes)
    planned = (search.work, plan.policy)
    return Estimate(name, *memory, lacking, largest, times.step, limit, plan.disk_bytes, planned, search.budgets[1])


def baseline_estimates(
    decoder: Decoder, settings: Settings, resources: Resources, rates: Rates, offload_ratio: float
) -> Iterator[Estimate]:
    assert resources.gpu_bytes is not None
    gpu_budget = max(1, resources.gpu_bytes - KERNEL_BYTES)
    disk_budget = min(resources.disk_bytes, math.inf if settings.disk_gb is None else settings.disk_gb * 1e9)
    setup = Setup(decoder.config, None, settings, torch.device("cuda"), decoder.dtype, Path(), None, gpu_budget)
    for name, peer in PEERS.items():
        ratio = offload_ratio if name == "zero3_tuned" else 1.0
        system = SystemConfig(name, offload_ratio=ratio, liger=name in TUNED_BASELINES)
        sized = sizing.size_baseline(setup, decoder, system, resources)
        host_bytes = sizing.host_bytes(decoder, system, sized.weights_on_gpu)
        disk_bytes = sizing.INFINITY_DISK_BYTES * decoder.parameters if name == "infinity" else 0
        shared_bytes = sized.gpu_bytes * resources.ranks if resources.is_unified else 0
        short = {
            "host": host_bytes + shared_bytes > resources.host_bytes,
            "GPU": sized.gpu_bytes > gpu_budget,
            "disk": disk_bytes > disk_budget,
        }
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
        if disk_bytes:
            limit = f"disk, of which it needs {disk_bytes / 1e9:,.0f} GB"
        largest = 0 if lacking else min(sized.most_rows, MOST_ROWS)
        yield Estimate(name, host_bytes, sized.gpu_bytes, lacking, largest, seconds, limit, disk_bytes)
