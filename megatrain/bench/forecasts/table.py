"""`task=plan`: prints what a model needs under each system. It reads no weights, and needs no GPU."""

import textwrap
from dataclasses import replace

import pandas as pd
import torch

from megatrain.bench.forecasts.estimates import MOST_ROWS, Estimate, baseline_estimates, engine_estimates, engine_name
from megatrain.bench.forecasts.whole_run import WholeRun
from megatrain.config.schema import Config, RatesConfig, as_overrides
from megatrain.errors import InputError
from megatrain.hardware.machine import Resources, free_disk_bytes, free_host_bytes
from megatrain.model.families import abilities_of
from megatrain.model.size import ModelSize
from megatrain.optim.formats import layout_for
from megatrain.planning.planner import Planner
from megatrain.planning.search import KERNEL_BYTES
from megatrain.planning.timing import Rates
from megatrain.planning.workload import compute_dtype
from megatrain.settings import Settings
from megatrain.training.batches import read_batches
from megatrain.training.objectives import find_objective
from megatrain.training.opening import open_decoder, open_model, usual_length
from megatrain.training.outputs import checkpoint_bytes
from megatrain.training.teachers import open_teacher
from megatrain.training.write_rows import print_told

_ASSUMED_GPU_GB = 80
_ASSUMED_NETWORK_GB = 25  # a second, which is 200 Gbit


def print_plan(config: Config) -> None:
    objective = find_objective(config.train.loss)
    model, encoder = open_model(config)
    seq_len, dtype = usual_length(config, model), compute_dtype(config.train.dtype, has_gpu=True)
    system = replace(config.system, placement="host")  # every placement gets its row
    settings = replace(config, system=system, train=replace(config.train, seq_len=seq_len, dtype=dtype)).settings()
    settings = replace(settings, gpu_gb=None, host_gb=None, disk_gb=None, dropout=objective.dropout)
    tokens, run, batches = settings.batch_size * seq_len, "", None
    if config.data.path or config.data.lengths != "full" or config.train.samples:
        batches = read_batches(config, model, encoder, print_told)
        can_pack = abilities_of(model).packs_on_kernels and batches.planned.is_uneven
        pack = can_pack if config.data.pack is None else config.data.pack
        settings = batches.fitted(replace(settings, seq_len=max(seq_len, batches.longest), pack=pack))
        tokens = batches.planned.most_tokens(batches.steps if batches.rows else 1)
    elif config.train.epochs:
        raise InputError("train.epochs needs data.path, whose rows decide how many steps an epoch has.")
    elif objective.pairs:
        settings, tokens = replace(settings, batch_size=2 * settings.batch_size), 2 * tokens
    decoder, seq_len = open_decoder(model, settings), settings.seq_len
    resources, budgets = _budgets(config)
    rates = _rates(config.rates, config.parallel.machines)

    sharing = batches.with_sharing(settings, decoder, torch.device("cpu")) if batches else settings
    if teacher := open_teacher(config, decoder, encoder, replace(sharing, pack=False), torch.device("cuda")):
        sharing = teacher.budgeted(sharing)
    estimates = list(engine_estimates(decoder.size(), sharing, resources, rates))
    engine_alone = settings.fold or settings.freeze or settings.has_adapters or settings.ranks or settings.tower
    if settings.optimizer == "adamw" and not (engine_alone or objective.needs_engine):
        estimates += baseline_estimates(decoder, settings, resources, rates, config.system.offload_ratio)
    rows = [_cells(estimate, tokens) for estimate in estimates]
    if batches and (teacher or config.train.samples):
        size_gb = checkpoint_bytes(decoder, settings, config.model.path) / 1e9
        run = f"The run has {batches.steps:,} steps, and a checkpoint takes {size_gb:,.3f} GB. Its hours are unknown.\n"
    elif batches:
        whole = WholeRun.of(config, decoder, sharing, batches, rates)
        for row, estimate in zip(rows, estimates, strict=True):
            row |= _cells(replace(estimate, step_seconds=whole.step_seconds(estimate)), whole.step_tokens)
            row["Hours"] = f"{sum(seconds) / 3600:,.3g}" if (seconds := whole.seconds(estimate)) else "-"
        name = engine_name(config.system.placement, settings.weights, bool(settings.fold))
        chosen = next((estimate for estimate in estimates if estimate.system == name), estimates[0])
        sentences = (
            whole.size(),
            whole.time_and_disk(chosen),
            "In the table, memory is for the largest step, and times are for the mean one.",
        )
        run = textwrap.fill(" ".join(sentences), 110) + "\n"
    note = (
        "Every figure is projected, not measured. A system that lacks host memory is timed as if it had enough. The "
        "largest batch is for one pass through the model; a larger one is split. Times assume "
        f"rates.tflops={rates.flops / 1e12:g}, rates.link_gb={rates.link_bytes / 1e9:g} and "
        f"rates.update_billions={rates.updates / 1e9:g}, and the defaults were measured on Hopper GPUs with 16 cores."
    )
    if teacher or config.train.samples:
        note += " Times are for training alone, without sampling or a teacher's pass. Memory includes a teacher."
    if settings.ranks:
        note += (
            f" Memory is for each of the {settings.ranks} ranks, and a machine's ranks divide its host budget. "
            f"Ranks are assumed to exchange {rates.peer_bytes / 1e9:g} GB a second (rates.peer_gb within a machine, "
            "and rates.network_gb between machines). No run on several GPUs has been measured."
        )
    if not decoder.abilities.known_memory:
        note += " GPU memory is only a guess for this family. A run first measures its layers, and plans from that."
    ladder = "" if settings.fold else _ladder(decoder.size(), sharing, config.system.placement, resources, rates)
    print(
        f"{config.model.name}: {decoder.parameters:,} parameters in {len(decoder.layers):,} layers, "
        f"{settings.batch_size:,} rows of {seq_len:,} tokens a step, {dtype}\n{run}{budgets}\n\n"
        f"{pd.DataFrame(rows).set_index('System').rename_axis(None).to_string()}\n\n{ladder}{textwrap.fill(note, 110)}"
    )


def _ladder(size: ModelSize, settings: Settings, placement: str, resources: Resources, rates: Rates) -> str:
    planner, settings = Planner(size, resources, layout_for), replace(settings, placement=placement)
    found = [each._replace(changes=as_overrides(each.changes)) for each in planner.alternatives(settings, rates)]
    if not found:
        return "" if planner.fits(settings) else "No setting that stores fewer bytes would fit either.\n\n"
    return "\n".join(["These settings store fewer bytes and would fit, exact ones first:", *map(str, found), "", ""])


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
        link_bytes=stated.link_gb * 1e9 if stated.link_gb else Rates.link_bytes,
        updates=stated.update_billions * 1e9 if stated.update_billions else Rates.updates,
    )


def _cells(estimate: Estimate, tokens: float) -> dict[str, str]:
    seconds, batch = estimate.step_seconds, estimate.largest_batch
    return {
        "System": estimate.system,
        "Fits": f"no: {', '.join(estimate.lacking)}" if estimate.lacking else "yes",
        "Host GB": f"{estimate.host_bytes / 1e9:,.1f}",
        "GPU GB": f"{estimate.gpu_bytes / 1e9:,.1f}",
        "Largest batch": f"{batch:,}{'+' if batch >= MOST_ROWS else ''}" if batch else "-",
        "Step seconds": "-" if not seconds else f"{seconds:,.1f}" if seconds >= 10 else f"{seconds:.3g}",
        "Tokens/s": f"{tokens / seconds:,.0f}" if seconds else "-",
        "Limited by": estimate.limit or "-",
    }
