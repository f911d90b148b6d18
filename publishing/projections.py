"""What the plan would have said of the published runs."""

import math
from dataclasses import replace
from statistics import median
from tempfile import TemporaryDirectory
from typing import NamedTuple

import numpy as np
import pandas as pd
import torch
import yaml

from megatrain.bench.forecasts.peers import PEERS
from megatrain.bench.forecasts.projection import project
from megatrain.config.parsing import parse_config
from megatrain.config.schema import Config, RatesConfig
from megatrain.model.decoder import Decoder
from megatrain.optim.formats import layout_for
from megatrain.planning.memory import device_bytes, host_bytes, process_bytes
from megatrain.planning.plan import Plan
from megatrain.planning.timing import Rates, deferred_parameters, step_time
from megatrain.planning.workload import Workload
from megatrain.training.opening import open_model
from publishing.records import ROOT, Record, gpu_of, host_of, records_in, steady_seconds, timed_mean

HOST_RATES = {"faster": Rates(), "slower": Rates(link_bytes=28e9, updates=3.6e9)}  # as in docs/memory.md
_HOST_GB = 125  # that were free on either


class Projected(NamedTuple):
    """Each projection over its measurement."""

    gpu: float
    host: float
    step: float
    host_excess_gb: float
    has_host_state: bool  # enough of it to outweigh the fixed allowance for the process


def engine_runs() -> dict[str, Record]:
    """The engine's one-process runs on full rows, with nothing frozen."""
    return {name: record for name, record in records_in("*").items() if _is_plain(record)}


def _is_plain(record: Record) -> bool:
    """Runs for convergence shared their GPU."""
    if record["config"]["train"].get("epochs"):  # those are on real rows, which are uneven
        return False
    config = parse_config(record["config"])
    if config.task != "train" or config.train.loss != "sft":
        return False
    is_special = config.data.lengths != "full" or config.model.freeze or config.model.lora_rank or config.parallel.ranks
    needs_files = config.model.path or config.data.tokenizer
    if is_special or needs_files or record["eval_losses"] or record["status"] != "ok":
        return False
    settings = config.settings()
    is_full = median(record["step_tokens"][1:]) == settings.batch_size * settings.seq_len
    return is_full and "weights" in record["plan"]


def _decoder(config: Config) -> Decoder:
    return Decoder(open_model(config)[0], torch.bfloat16, config.settings().seq_len)


def project_engine(record: Record) -> Projected:
    config, plan = parse_config(record["config"]), Plan.from_record(record["plan"])
    settings = replace(config.settings(), share_update=plan.shares_update)
    size = _decoder(config).size()
    work, policy = Workload(size, settings, layout_for(settings, "bf16"), has_gpu=True), plan.policy
    # A run with `lend_state` had the GPU update its first units, and with every layer checkpointed it reserved more.
    lent = record["plan"].get("lent_units", 0) * size.largest_layer
    reserved_bytes = 2 * size.largest_layer if lent and not policy.uncheckpointed_layers else 0
    seconds = step_time(work, policy, HOST_RATES[host_of(record)], deferred_parameters(work, policy) + lent).step
    host_gb, measured_gb = host_bytes(work, policy) / 1e9, record["peak_host_gb"]
    gpu = (device_bytes(work, policy) + 1.04 * reserved_bytes) / 1e9 / record["peak_gpu_gb"]
    return Projected(
        gpu,
        host_gb / measured_gb,
        seconds / (timed_mean(record, "step_seconds") if policy.uses_disk else steady_seconds(record)),
        host_gb - measured_gb,
        host_gb > 3 * process_bytes(has_gpu=True) / 1e9,
    )


def project_whole_run(record: Record) -> tuple[float, float]:
    """What `task=plan` says for the record's kind of machine: the seconds of a step, and those of the whole run."""
    config, host = parse_config(record["config"]), HOST_RATES[host_of(record)]
    card = yaml.safe_load((ROOT / f"conf/card/{gpu_of(record).lower()}.yaml").read_text())
    stated = card["rates"] | {"link_gb": host.link_bytes / 1e9, "update_billions": host.updates / 1e9}
    memory = replace(config.memory, gpu_gb=config.memory.gpu_gb or card["memory"]["gpu_gb"], host_gb=_HOST_GB)
    with TemporaryDirectory() as folder:
        if config.train.loss == "sft":  # the hours need rows. Those of the run were full, so any others will do
            settings = config.settings()
            rows = np.random.default_rng(0).integers(1000, size=(settings.batch_size, settings.seq_len))
            pd.DataFrame({"input_ids": list(rows)}).to_parquet(path := f"{folder}/rows.parquet")
            config = replace(config, data=replace(config.data, path=path))
        projection = project(replace(config, memory=memory, rates=RatesConfig(**stated), results_dir=folder))
        whole = projection.whole
        assert whole
        step, seconds = whole.of_mean_step(projection.chosen).step_seconds, whole.seconds(projection.chosen)
    assert step and seconds
    return step, sum(seconds)


def baseline_runs() -> dict[str, Record]:
    """The baselines' headline runs with clipping and all state on the host."""
    return {
        name: record
        for name, record in records_in("headline").items()
        for system in [record["config"]["system"]]
        if system["name"] in ("zero3", "zero3_tuned", "reflow", "fsdp")
        and (system["offload_ratio"], record["config"]["optim"]["clip"]) == (1, 1)
    }


def project_baseline(record: Record) -> float:
    """The projected step over the measured one."""
    config = parse_config(record["config"])
    decoder = _decoder(config)
    uncheckpointed = record["plan"].get("uncheckpointed_layers", 0)
    micro_batches = math.ceil(config.train.batch_size / record["plan"]["micro_batch_size"])
    parts = PEERS[config.system.name].step_seconds(
        decoder, config.settings(), HOST_RATES[host_of(record)], uncheckpointed, micro_batches
    )
    return sum(parts) / timed_mean(record, "step_seconds")
