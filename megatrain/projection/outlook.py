"""Each system's memory, largest batch and step time, for one model and two budgets."""

import bisect
from collections.abc import Iterator
from dataclasses import dataclass, replace
from pathlib import Path

import torch

from megatrain.baselines import sizing
from megatrain.baselines.plain import Setup
from megatrain.config import TUNED_BASELINES, SystemConfig
from megatrain.engine.decoder import Decoder
from megatrain.engine.footprint import ModelSize, Rates, forward_flops, pace, process_bytes
from megatrain.engine.loan_plan import LENDING_RATES, spared_parameters
from megatrain.engine.plan import KERNEL_BYTES, Resources, fits, fitting_plan, least_needs, workload
from megatrain.projection.peers import PEERS
from megatrain.settings import Settings

MOST_ROWS = 4096  # the search for the largest batch ends here

_ANY_HOST_BYTES = 2**62


@dataclass(frozen=True)
class Outlook:
    system: str
    host_bytes: float
    gpu_bytes: float
    lacking: tuple[str, ...]  # the kinds of memory of which there is too little
    largest_batch: int  # in one pass through the model
    step_seconds: float | None  # given the memory that it needs
    limit: str | None


def engine_outlooks(size: ModelSize, settings: Settings, resources: Resources, rates: Rates) -> Iterator[Outlook]:
    for weights in ("fp32", "bf16"):
        for placement in ("host",) if settings.fold else ("host", "auto"):
            chosen = replace(settings, weights=weights, placement=placement)
            name = f"megatrain {placement}" + ", weights=bf16" * (weights == "bf16") + ", folded" * bool(settings.fold)
            yield _engine(name, size, chosen, resources, rates)


def _engine(name: str, size: ModelSize, settings: Settings, resources: Resources, rates: Rates) -> Outlook:
    plan = fitting_plan(size, settings, resources)
    lacking: tuple[str, ...] = () if plan else ("host",)
    plan = plan or fitting_plan(size, settings, replace(resources, host_bytes=_ANY_HOST_BYTES))
    if plan is None:
        gpu_bytes, host_bytes = least_needs(size, settings, resources)
        lacking = ("host", "GPU") if host_bytes > resources.host_bytes else ("GPU",)
        return Outlook(name, host_bytes, gpu_bytes, lacking, 0, None, None)

    same_interval = replace(settings, checkpoint_interval=plan.policy.checkpoint_interval)

    def overflows(rows: int) -> bool:
        return not fits(size, replace(same_interval, batch_size=rows, wave_size=rows), resources)

    largest = 0 if lacking else bisect.bisect_left(range(1, MOST_ROWS + 1), True, key=overflows)
    work = workload(size, settings, has_gpu=True)
    times = pace(work, plan.policy, rates, spared_parameters(work, plan.policy, LENDING_RATES, settings.lend_state))
    return Outlook(name, plan.host_bytes, plan.device_bytes, lacking, largest, times.step, times.limit)


def baseline_outlooks(
    decoder: Decoder, settings: Settings, resources: Resources, rates: Rates, offload_ratio: float
) -> Iterator[Outlook]:
    assert resources.gpu_bytes is not None
    gpu_budget = max(1, resources.gpu_bytes - KERNEL_BYTES)
    setup = Setup(decoder.config, None, settings, torch.device("cuda"), decoder.dtype, Path(), None, gpu_budget)
    size, usual = decoder.size(), Rates()
    token_flops = 4 * forward_flops(size, settings.seq_len) + 6 * size.hidden * size.vocabulary
    flops = settings.batch_size * settings.seq_len * token_flops
    slowdown = (usual.updates / rates.updates) ** 0.5  # fitted: two hosts differ less for the peers than for the engine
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
        if peer.seconds and peer.flops and not short["GPU"]:
            offloading = peer.seconds * system.offload_ratio * decoder.parameters * slowdown
            arithmetic = flops / peer.flops * usual.flops / rates.flops
            seconds = offloading + arithmetic
            limit = "GPU arithmetic" if arithmetic > offloading else "CPU update and transfers"
        if name == "infinity":
            limit = f"disk, of which it needs {sizing.INFINITY_DISK_BYTES * decoder.parameters / 1e9:,.0f} GB"
        largest = 0 if lacking else min(sized.most_rows, MOST_ROWS)
        yield Outlook(name, host_bytes, sized.gpu_bytes, lacking, largest, seconds, limit)


def _size(setup: Setup, decoder: Decoder, system: SystemConfig) -> sizing.Sizing:
    if system.name == "native":
        return sizing.size_native(setup, decoder)
    return sizing.size_fsdp(setup, decoder) if system.name == "fsdp" else sizing.size_zero(setup, decoder, system)
