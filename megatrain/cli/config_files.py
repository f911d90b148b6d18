"""Turns a file on the command line into Hydra's overrides: a user's own YAML, or a record to run again."""

import glob
import json
import sys
import types
import typing
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import yaml
from hydra.core.override_parser.types import Quote, QuotedString
from omegaconf import OmegaConf
from omegaconf.errors import OmegaConfBaseException

from megatrain.cli.overrides import GROUPS, options
from megatrain.config.migration import migrated
from megatrain.config.schema import OPTIONS, SYSTEMS, Config, dotted, reads, unknown_key
from megatrain.errors import InputError, listed

MOST_YAML_BYTES = 2**20

_ENDINGS = (".yaml", ".yml", ".json")
_SHAPE = "model.shape"
_HEADINGS = {key.partition(".")[0] for key in OPTIONS if "." in key}
_INPUTS = ("model.path", "model.adapter", "data.path", "data.eval_path", "data.tokenizer", "data.template")
_OUTPUTS = ("checkpoint.dir", "export_dir", "metrics_dir", "results_dir", "rows_path", "system.disk_dir")
# A replay starts afresh, and writes over nothing that the recorded run left.
_NOT_REPLAYED = ("checkpoint.", "export_", "metrics_dir", "trackers")

Values = dict[str, Any]  # by dotted key


def with_file_expanded(arguments: list[str]) -> list[str]:
    """The command line's own overrides win over the file's."""
    named = [
        argument
        for before, argument in zip(["", *arguments], arguments, strict=False)
        if argument.lower().endswith(_ENDINGS)
        and ("=" not in argument or Path(argument).is_file())
        and not argument.startswith("-")
        and before not in ("--config-name", "-cn")
    ]
    if not named:
        return arguments
    if len(named) > 1:
        raise InputError(f"Give one file of settings, not {listed(named)}.")
    path, place = Path(named[0]).expanduser(), arguments.index(named[0])
    typed = {argument.partition("=")[0].lstrip("+~") for argument in arguments}
    content = _read(path)
    overrides = _replay(migrated(content), typed) if "schema_version" in content else _own(content, path)
    for one, other in (("train.steps", "train.epochs"), ("optim.warmup_steps", "optim.warmup_ratio")):
        typed |= {one, other} if typed & {one, other} else set()
    kept = [override for override in overrides if override.partition("=")[0].lstrip("+") not in typed]
    return [*arguments[:place], *kept, *arguments[place + 1 :]]


def _read(path: Path) -> dict[Any, Any]:
    try:
        if path.suffix.lower() == ".json":
            content = json.loads(path.read_bytes())
        elif path.stat().st_size > MOST_YAML_BYTES:
            raise InputError(f"it is larger than {MOST_YAML_BYTES:,} bytes")
        else:
            with path.open("rb") as file:
                content = OmegaConf.to_container(OmegaConf.load(file))
    except (OSError, ValueError, RecursionError, yaml.YAMLError, OmegaConfBaseException) as error:
        cause = getattr(error, "strerror", None) or " ".join(str(error).split())[:300]
        raise InputError(f"Cannot read {path}: {cause}.") from error
    if not isinstance(content, dict) or not content:
        raise InputError(f"{path} holds no settings. Write lines such as train.steps: 100")
    return content


def _own(content: dict[Any, Any], path: Path) -> list[str]:
    known, values = dotted(Config()), Values()
    for key, value in _flattened(content):
        group = key.removesuffix(".name")
        if group in GROUPS and (key == group or value in options(group)):
            key = group
        elif key not in known and not key.startswith((f"{_SHAPE}.", "hydra.")):
            raise InputError(f"{path}: {unknown_key(key)}")
        if value is None and key in known and key not in GROUPS and not _may_be_empty(key):
            raise InputError(f"{path}: {key} is empty. Give it a value, or leave it out.")
        if key in values:
            raise InputError(f"{path} sets {key} twice.")
        values[key] = _placed(key, value, path.parent)
    return [_override(key, value) for key, value in values.items() if not (key in GROUPS and value is None)]


def _may_be_empty(key: str) -> bool:
    group, _, name = key.rpartition(".")
    kind = typing.get_type_hints(type(getattr(Config(), group)) if group else Config)[name]
    return kind is Any or types.NoneType in typing.get_args(kind)


def _placed(key: str, value: Any, folder: Path) -> Any:
    """A relative path starts at the file's folder. An input that is not there stays, as it may be a hub name."""
    if isinstance(value, list):
        return [_placed(key, item, folder) for item in value]
    if key == "train.loss" and isinstance(value, str) and ":" in value:
        file, _, name = value.rpartition(":")
        return f"{_placed(_INPUTS[0], file, folder)}:{name}"
    if key not in _INPUTS + _OUTPUTS or not isinstance(value, str) or not value or value.startswith(("~", "$")):
        return value
    is_there = (folder / value).exists() or next(glob.iglob(value, root_dir=folder, recursive=True), None)  # noqa: PTH207
    return str(folder / value) if key in _OUTPUTS or is_there else value


def _replay(record: dict[Any, Any], typed: set[str]) -> list[str]:
    if not isinstance(record.get("config"), dict):
        raise InputError("The record has no config.")
    defaults, values = dotted(Config()), dict(_flattened(record["config"]))
    if unknown := [key for key in values if key not in defaults and not key.startswith(f"{_SHAPE}.")]:
        raise InputError(f"The record has settings that this release does not know: {listed(unknown)}.")
    if removed := record.get("removed_options"):
        print(f"warning: A replay leaves out {listed(removed)}, which this release no longer has.", file=sys.stderr)
    values.pop("parallel.machines", None)  # a launcher sets it
    if values.get("train.epochs"):
        values.pop("train.steps", None)
    left_out = [key for key in values if key.startswith(_NOT_REPLAYED) and values[key] != defaults[key]]
    left_out = [key for key in left_out if (key, values[key]) != ("checkpoint.keep", 2)]  # 2 is the default
    if unnamed := [key for key in left_out if key not in typed]:
        print(f"warning: A replay starts afresh, and leaves out {listed(unnamed)}.", file=sys.stderr)
    system, label = values.get("system.name"), values.pop("experiment", None)
    unread = [key for key in values if system in SYSTEMS and key.startswith("system.") and not reads(system, key[7:])]
    dropped = {
        *left_out,
        *unread,
        "checkpoint.keep",
        "results_dir",
        "skip_done",
        "measure.repeats",
        "measure.repeat",
        _SHAPE,
    } - {"system.name"}
    overrides = [
        _override(key, value) for key, value in values.items() if key not in dropped and key.split(".")[0] not in typed
    ]
    if label in options("experiment") and not typed & {"experiment", "-m", "--multirun"}:
        overrides += [f"experiment={label}", "hydra.mode=RUN"]
    return overrides if "model" in typed else ["~model", *overrides]


def _flattened(values: dict[Any, Any], prefix: str = "") -> Iterator[tuple[str, Any]]:
    for key, value in values.items():
        if isinstance(value, dict):
            yield from _flattened(value, f"{prefix}{key}.")
        elif value is not None or f"{prefix}{key}" not in _HEADINGS:  # skip a heading with nothing under it
            yield f"{prefix}{key}", value


def _override(key: str, value: Any) -> str:
    if key in GROUPS:
        return f"{key}={','.join(map(str, value)) if isinstance(value, list) else value}"
    prefix = "++" if key.startswith(_SHAPE) else ""  # a shape may not have that field yet
    return f"{prefix}{key}={_as_typed(value)}"


def _as_typed(value: Any) -> str:
    if isinstance(value, list):
        return f"[{','.join(map(_as_typed, value))}]"
    return QuotedString(value, Quote.single).with_quotes() if isinstance(value, str) else json.dumps(value)
