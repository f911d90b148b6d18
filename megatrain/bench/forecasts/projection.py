"""What a run would need under each system. It reads no weights, and needs no GPU."""

from dataclasses import dataclass, replace

import torch

from megatrain.bench.forecasts.estimates import Estimate, baseline_estimates, engine_estimates, engine_name
from megatrain.bench.forecasts.whole_run import WholeRun
from megatrain.config.schema import Config, RatesConfig
from megatrain.data.splits import Tell
from megatrain.errors import InputError
from megatrain.hardware.machine import Resources, free_disk_bytes, free_host_bytes
from megatrain.model.decoder import Decoder
from megatrain.model.families import abilities_of
from megatrain.planning.search import KERNEL_BYTES
from megatrain.planning.timing import Rates
from megatrain.planning.workload import compute_dtype
from megatrain.settings import Settings
from megatrain.training.batches import read_batches
from megatrain.training.objectives import find_objective
from megatrain.training.opening import open_decoder, open_model, usual_length
from megatrain.training.teachers import open_teacher

_ASSUMED_GPU_GB = 80
_ASSUMED_NETWORK_GB = 25  # a second, which is 200 Gbit


@dataclass(frozen=True)
class Projection:
    decoder: Decoder
    settings: Settings  # the engine's
    resources: Resources
    budgets: str  # in words, with where each comes from
    rates: Rates
    most_tokens: int  # in a step
    estimates: list[Estimate]
    chosen: Estimate  # that of the run's own settings
    whole: WholeRun | None  # without one, all steps are alike and full


def project(config: Config, tell: Tell = lambda **_: None) -> Projection:
    objective = find_objective(config.train.loss)
    model, encoder = open_model(config)
    seq_len, dtype = usual_length(config, model), compute_dtype(config.train.dtype, has_gpu=True)
    system = replace(config.system, placement="host")  # every placement gets its row
    settings = replace(config, system=system, train=replace(config.train, seq_len=seq_len, dtype=dtype)).settings()
    settings = replace(settings, gpu_gb=None, host_gb=None, disk_gb=None, dropout=objective.dropout)
    could_pack = abilities_of(model).packs_on_kernels
    tokens, batches = settings.batch_size * seq_len, None
    if config.data.path or config.data.lengths != "full" or config.train.samples or config.train.teacher:
        batches = read_batches(config, model, encoder, tell)
        pack = could_pack and batches.planned.is_uneven if config.data.pack is None else config.data.pack
        settings = batches.fitted(replace(settings, seq_len=max(seq_len, batches.longest), pack=pack))
        tokens = batches.planned.most_tokens(batches.steps if batches.rows else 1)
    elif config.train.epochs:
        raise InputError("train.epochs needs data.path, whose rows decide how many steps an epoch has.")
    elif objective.pairs:
        settings, tokens = replace(settings, batch_size=2 * settings.batch_size), 2 * tokens
    decoder = open_decoder(model, settings)
    resources, budgets = _budgets(config)
    rates = _rates(config.rates, config.parallel.machines)

    sharing = batches.with_sharing(settings, decoder, could_pack) if batches else settings
    if teacher := open_teacher(config, decoder, encoder, replace(sharing, pack=False), torch.device("cuda")):
        sharing = teacher.budgeted(sharing)
    estimates = list(engine_estimates(decoder.size(), sharing, resources, rates))
    engine_alone = settings.fold or settings.freeze or settings.has_adapters or settings.ranks or settings.tower
    if settings.optimizer == "adamw" and not (engine_alone or objective.needs_engine):
        estimates += baseline_estimates(decoder, settings, resources, rates, config.system.offload_ratio)
    name = engine_name(config.system.placement, settings.weights, bool(settings.fold))
    chosen = next((estimate for estimate in estimates if estimate.system == name), estimates[0])
    whole = WholeRun.of(config, decoder, sharing, batches, rates, teacher) if batches else None
    return Projection(decoder, sharing, resources, budgets, rates, tokens, estimates, chosen, whole)


def _budgets(config: Config) -> tuple[Resources, str]:
    """A stated budget may exceed this machine, since it may describe another."""
    host_gb, gpu_gb = config.memory.host_gb, config.memory.gpu_gb
    host_source = gpu_source = "stated"
    if host_gb is None:
        host_gb, host_source = free_host_bytes() / 1e9, "free here"
    if gpu_gb is None and torch.cuda.is_available():
        gpu_gb, gpu_source = (torch.cuda.mem_get_info()[0] - KERNEL_BYTES) / 1e9, "free here"
    elif gpu_gb is None:
        gpu_gb, gpu_source = _ASSUMED_GPU_GB, "assumed, since there is none here; set memory.gpu_gb"
    disk_gb, disk_source = config.memory.disk_gb, "stated"
    if disk_gb is None:
        disk_gb, disk_source = free_disk_bytes(config.system.disk_dir) / 1e9, "free here"
    words = (
        f"Budgets: {host_gb:,.1f} GB on the host ({host_source}), {gpu_gb:,.1f} GB on the GPU ({gpu_source}) "
        f"and {disk_gb:,.1f} GB of disk ({disk_source})"
    )
    is_unified = gpu_source == "free here" and bool(torch.cuda.get_device_properties().is_integrated)
    host_bytes, gpu_bytes, disk_bytes = (int(size * 1e9) for size in (host_gb, gpu_gb + KERNEL_BYTES / 1e9, disk_gb))
    return Resources(host_bytes, gpu_bytes, disk_bytes, config.parallel.ranks or 1, is_unified), words


def _rates(stated: RatesConfig, machines: int) -> Rates:
    """The ranks form a ring, which is as fast as its slowest link."""
    peer_bytes = stated.peer_gb * 1e9 if stated.peer_gb else Rates.peer_bytes
    network_bytes = (stated.network_gb or _ASSUMED_NETWORK_GB) * 1e9
    return Rates(
        peer_bytes=min(peer_bytes, network_bytes) if machines > 1 else peer_bytes,
        flops=stated.tflops * 1e12 if stated.tflops else Rates.flops,
        memory_bytes=stated.bandwidth_gb * 1e9 if stated.bandwidth_gb else Rates.memory_bytes,
        link_bytes=stated.link_gb * 1e9 if stated.link_gb else Rates.link_bytes,
        updates=stated.update_billions * 1e9 if stated.update_billions else Rates.updates,
    )
