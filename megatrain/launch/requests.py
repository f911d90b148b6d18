"""Tells whether a run asks for the same thing as an earlier one."""

import hashlib
import json
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import asdict, replace
from pathlib import Path

from megatrain.config.schema import FORMER_KEYS, Config
from megatrain.data.locations import EVALUATION, TRAINING, content_digest, locate
from megatrain.errors import InputError
from megatrain.launch.record import RESULTS

# Stored request ids were hashed without these keys, and must still match.
_UNNAMED_AT_DEFAULT = {
    "system": (
        "weights",
        "offloaded_layers",
        "slice_tokens",
        "share_update",
        "lend_state",
        "trip_size",
        "selective_checkpointing",
        "moments",
        "update_in_backward",
        "fp8",
    ),
    "optim": ("name", "beta1", "beta2", "eps", "warmup_ratio"),
    "train": ("epochs", "loss", "dpo_beta"),
    "checkpoint": ("keep_best", "step"),
    "memory": ("disk_gb",),
    "model": ("fold", "router_loss", "rope_type", "rope_factor", "rope_theta", "freeze"),
    "data": ("holdout", "pack", "template", "lengths", "lines"),
    "measure": ("exact_match", "answer_tokens", "warmup_tokens", "timeline", "repeat"),
}


def request_id(config: Config) -> str:
    """The same for runs with the same settings, whose local files are the same too."""
    asked = asdict(replace(config, results_dir="", skip_done=False))
    defaults = asdict(Config())
    if config.experiment and config.memory.disk_gb == 0 and not config.system.disk_dir:
        asked["memory"]["disk_gb"] = None  # an experiment's stored runs used no disk either
    if config.optim.lr is None and config.optim.name == "adamw":  # stored ids hold the rate that the run then chose
        asked["optim"]["lr"] = {"sft": 1e-5, "dpo": 1e-6}.get(config.train.loss)
    for name in FORMER_KEYS.values():  # its value stands under the former name too
        del asked["system"][name]
    for group, names in _UNNAMED_AT_DEFAULT.items():
        asked[group] = {
            key: value for key, value in asked[group].items() if key not in names or value != defaults[group][key]
        }
    del asked["rates"], asked["rows_path"], asked["trackers"], asked["save"]  # they change no result
    asked["checkpoint"]["keep"] = config.checkpoint.keep or 2  # as stored ids have it
    del asked["parallel"]["timeout_seconds"], asked["measure"]["repeats"]
    if not config.parallel.world_size:
        del asked["parallel"]
    if not config.export_mxfp4:
        del asked["export_mxfp4"]
    with suppress(InputError, OSError):  # the run will report a file that it cannot read
        if inputs := list(_local_inputs(config)):
            asked["inputs"] = inputs
    return hashlib.sha256(json.dumps(asked, sort_keys=True).encode()).hexdigest()[:16]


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
    for paths, splits in ((data.path, TRAINING), (data.eval_path, EVALUATION), (data.template, TRAINING)):
        yield from (content_digest(part) for part in locate(paths or [], splits).parts if isinstance(part, Path))
    if ":" in config.train.loss:
        yield content_digest(Path(config.train.loss.rpartition(":")[0]).expanduser())
    for folder in map(Path, filter(None, (config.model.path, data.tokenizer))):
        for file in filter(Path.is_file, sorted(folder.glob("[!.]*"))):
            yield file.name, file.stat().st_size, file.stat().st_mtime_ns
