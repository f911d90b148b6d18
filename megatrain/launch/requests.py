"""Tells whether a run asks for the same thing as an earlier one."""

import hashlib
import json
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path
from typing import Any

from megatrain.config.schema import OPTIONS, Config, dotted
from megatrain.data.locations import EVALUATION, TRAINING, content_digest, locate, template_file
from megatrain.errors import InputError
from megatrain.launch.record import RESULTS

# Stored ids must go on matching, so these two never change. The first release's keys are always hashed, under the
# names that they were stored with. Any other key is hashed only when it is not at its default.
_FIRST_KEYS = {
    "": "task experiment export_dir metrics_dir results_dir skip_done",
    "system": "name placement accumulation_size checkpoint_interval uncheckpointed_layers compile weight_slots "
    "gradient_slots overlap_update offload_ratio liger disk_dir",
    "model": "name path layers width shape",
    "data": "path eval_path subset tokenizer shuffle chat_template text_column messages_column prompt_column "
    "response_column eval_rows",
    "train": "steps batch_size seq_len micro_batch_size seed dtype eval_every",
    "optim": "lr weight_decay clip schedule warmup_steps",
    "memory": "gpu_gb host_gb",
    "checkpoint": "dir every keep",
    "measure": "warmup_steps timeout_seconds",
}
_HASHED_AS = {
    "system.accumulation_size": "wave_size",
    "system.uncheckpointed_layers": "kept_layers",
    "system.depth_first_size": "trip_size",
}


def request_id(config: Config) -> str:
    """The same for runs with the same settings, whose local files are the same too."""
    defaults, asked = dotted(Config()), dict[str, Any]()
    for key, value in _hashed_values(config).items():
        group, _, name = key.rpartition(".")
        if name in _FIRST_KEYS.get(group, "").split() or (OPTIONS[key].changes_result and value != defaults[key]):
            (asked.setdefault(group, {}) if group else asked)[_HASHED_AS.get(key, name)] = value
    if "parallel" in asked:  # stored ids hold both of these keys or neither
        asked["parallel"] |= {"ranks": config.parallel.ranks, "machines": config.parallel.machines}
    with suppress(InputError, OSError):  # the run will report a file that it cannot read
        if inputs := list(_local_inputs(config)):
            asked["inputs"] = inputs
    return hashlib.sha256(json.dumps(asked, sort_keys=True).encode()).hexdigest()[:16]


def _hashed_values(config: Config) -> dict[str, Any]:
    """The run's values, with those that stored ids hold in another form."""
    values = dotted(config) | {"results_dir": "", "skip_done": False, "checkpoint.keep": config.checkpoint.keep or 2}
    if config.experiment and config.memory.disk_gb == 0 and not config.system.disk_dir:
        values["memory.disk_gb"] = None  # an experiment's stored runs used no disk either
    if config.optim.lr is None and config.optim.name == "adamw":  # stored ids hold the rate that the run then chose
        values["optim.lr"] = {"sft": 1e-5, "dpo": 1e-6}.get(config.train.loss)
    if config.measure.answer_tokens == config.generation.max_tokens:  # stored ids left out that default
        values["measure.answer_tokens"] = None
    return values


def find_result(folder: Path, request: str) -> tuple[str, Path] | None:
    """The status and the file of the latest record that answers `request`."""
    for path in sorted(folder.glob("*.json"), reverse=True):
        with suppress(OSError, ValueError, KeyError, TypeError, RecursionError):  # a damaged file is not a result
            stored = json.loads(path.read_bytes())
            if stored["request_id"] == request and stored["status"] in RESULTS:
                return stored["status"], path
    return None


def _local_inputs(config: Config) -> Iterator[object]:
    """Data counts by its content. A model's files are too large for that, and count by their size and time."""
    data = config.data
    for paths, splits in ((data.path, TRAINING), (data.eval_path, EVALUATION)):
        yield from (content_digest(part) for part in locate(paths or [], splits).parts if isinstance(part, Path))
    if data.template:
        yield content_digest(template_file(data.template))
    for named in (config.train.loss, *(config.train.reward or ())):
        if ":" in named:
            yield content_digest(Path(named.rpartition(":")[0]).expanduser())
    for folder in map(
        Path, filter(None, (config.model.path, config.model.adapter, data.tokenizer, config.train.teacher))
    ):
        for file in filter(Path.is_file, sorted(folder.glob("[!.]*"))):
            yield file.name, file.stat().st_size, file.stat().st_mtime_ns
