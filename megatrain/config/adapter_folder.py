"""Recognises a folder that PEFT saved, and finds its base model. It imports no library, since keys are read early."""

import json
from pathlib import Path
from typing import Any

from megatrain.errors import InputError, first_line

ADAPTER_CONFIG, ADAPTER_WEIGHTS = "adapter_config.json", "adapter_model.safetensors"


def is_adapter(path: str) -> bool:
    """A folder that has a model's weights too counts as that model."""
    folder = Path(path).expanduser()
    return (folder / ADAPTER_CONFIG).is_file() and not any(folder.glob("model*.safetensors"))


def read_adapter_config(file: Path) -> dict[str, Any]:
    try:
        return dict(json.loads(file.read_bytes()))
    except (OSError, ValueError, TypeError) as error:
        raise InputError(f"Cannot read {file}: {first_line(error)}") from error


def base_of(adapter: str, also_given: str | None = None) -> str:
    """The base model of an adapter that was given in a model's place, with "@" and its revision if it has one.

    No other adapter may be `also_given`.
    """
    if also_given:
        raise InputError(f"{adapter} is an adapter already. Beside model.adapter, model.path names the base model.")
    config = read_adapter_config(Path(adapter).expanduser() / ADAPTER_CONFIG)
    base, revision = config.get("base_model_name_or_path"), config.get("revision")
    remedy = f"Give the base as model.path, with model.adapter={adapter}."
    if not base or not isinstance(base, str):
        raise InputError(f"The adapter {adapter} does not name its base model. {remedy}")
    if base.startswith(("/", ".")) and not Path(base).exists():
        raise InputError(f"The base model of the adapter {adapter} was in {base}, which is gone. {remedy}")
    return f"{base}@{revision}" if revision and not Path(base).exists() else base
