"""Whether each job of a sweep fits this machine, and how long it takes. It is a process of its own, so that the
supervisor holds neither PyTorch nor the GPU. It reads configurations on stdin, and prints a forecast for each.
"""

import json
import sys
from dataclasses import replace
from typing import Any

import torch

from megatrain.bench.forecasts.estimates import baseline_estimates, engine_estimate
from megatrain.config.parsing import parse_config
from megatrain.config.schema import Config
from megatrain.errors import MegaTrainError
from megatrain.hardware.disks import find_local_disk
from megatrain.hardware.machine import Resources, free_disk_bytes, free_host_bytes
from megatrain.model.decoder import Decoder
from megatrain.planning.timing import Rates
from megatrain.training.batches import read_batches
from megatrain.training.opening import open_decoder, open_model, usual_length
from megatrain.training.teachers import open_teacher

_START_SECONDS = 50  # to load, allocate and compile


def forecast(config: Config, free: Resources, decoders: dict[str, Decoder]) -> dict[str, Any]:
    """`obstacle` says why the job cannot run, if it cannot. `seconds` needs a GPU and a known number of steps."""
    if config.system.name == "trl":  # nothing here models its memory or its time
        return {"obstacle": None, "seconds": None}
    model, encoder = open_model(config)
    seq_len, dtype = usual_length(config, model), config.train.dtype or "bf16"
    settings = replace(config, train=replace(config.train, seq_len=seq_len, dtype=dtype)).settings()
    if (key := repr((config.model, seq_len, dtype, settings.pack, settings.ranks))) not in decoders:
        decoders[key] = open_decoder(model, settings)
    decoder = decoders[key]
    if config.data.lengths != "full" or (config.train.samples and config.has_random_tokens):
        batches = read_batches(config, model, encoder, lambda **_: None)
        settings = batches.fitted(replace(settings, pack=True))
        if config.system.name == "megatrain":
            settings = batches.with_sharing(settings, decoder, could_pack=True)
    if teacher := open_teacher(config, decoder, encoder, replace(settings, pack=False), torch.device("cuda")):
        settings = teacher.budgeted(settings)
    # Without a GPU, host memory also holds what the GPU would.
    gpu_bytes = free.gpu_bytes or free.host_bytes
    disk_bytes = free_disk_bytes(settings.disk_dir or config.results_dir)
    budgets = replace(free, gpu_bytes=gpu_bytes, disk_bytes=disk_bytes, ranks=config.parallel.ranks or 1)
    if config.system.name == "megatrain":
        estimate = engine_estimate("", decoder.size(), settings, budgets, Rates(), find_local_disk, finds_largest=False)
    else:
        budgets = replace(budgets, host_bytes=int(min(free.host_bytes, 1e9 * (settings.host_gb or 1e9))))
        estimates = baseline_estimates(decoder, settings, budgets, Rates(), config.system.offload_ratio)
        estimate = next(each for each in estimates if each.system == config.system.name)
    needs = {
        "host": (estimate.host_bytes + (estimate.gpu_bytes if free.is_unified else 0), "host memory"),
        "GPU": (estimate.gpu_bytes, "GPU memory"),
        "disk": (estimate.disk_bytes, "disk"),
    }
    lacking = " and ".join(f"{needs[kind][0] / 1e9:,.0f} GB of {needs[kind][1]}" for kind in estimate.lacking)
    is_only_training = not (teacher or config.train.samples)  # the cost model knows nothing else
    steps, step_seconds = config.train.steps, free.gpu_bytes and config.has_random_tokens and estimate.step_seconds
    seconds = _START_SECONDS + steps * step_seconds if steps and step_seconds and is_only_training else None
    return {"obstacle": f"it needs about {lacking}" if lacking else None, "seconds": seconds}


def main() -> None:
    configs, decoders = map(parse_config, json.load(sys.stdin)), dict[str, Decoder]()
    # The whole card counts, since a job waits until it has the GPU to itself.
    gpu = torch.cuda.get_device_properties() if torch.cuda.is_available() else None
    free = Resources(free_host_bytes(), gpu.total_memory if gpu else None, is_unified=bool(gpu and gpu.is_integrated))
    for config in configs:
        try:
            found = forecast(config, free, decoders)
        except MegaTrainError as error:
            found = {"obstacle": str(error).rstrip("."), "seconds": None}
        print(json.dumps(found))


if __name__ == "__main__":
    main()
