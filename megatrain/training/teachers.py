"""From `train.teacher` to a model, and whether it can teach this student."""

from contextlib import suppress
from importlib.resources import files
from pathlib import Path
from typing import Any

import torch
from omegaconf import OmegaConf
from transformers import AutoConfig, PreTrainedConfig

from megatrain.config.schema import Config
from megatrain.data.encoding import Encoder
from megatrain.data.vocabularies import Vocabulary, check_same_tokens
from megatrain.errors import InputError
from megatrain.model.decoder import Decoder
from megatrain.model.skeleton import with_depth
from megatrain.programs.teacher import Teacher
from megatrain.settings import Settings

_SHAPES = files("megatrain.conf") / "model"


def teacher_model(config: Config) -> str | PreTrainedConfig | None:
    """What the engine takes as its teacher. A folder goes before a shape of the same name."""
    name = config.train.teacher
    if name is None:
        return None
    if Path(name).expanduser().exists() or "/" in name or not (_SHAPES / f"{name}.yaml").is_file():
        return str(Path(name).expanduser()) if name.startswith("~") else name
    if config.model.path and config.data.path:
        raise InputError(
            f"train.teacher={name} is a shape with random weights, which would ruin model.path. Name a folder or a "
            "hub model."
        )
    keys = _shape_keys(name)
    model = AutoConfig.for_model(**keys["shape"])
    return with_depth(model, keys["layers"]) if keys.get("layers") else model


def open_teacher(
    config: Config, student: Decoder, encoder: Encoder, settings: Settings, device: torch.device
) -> Teacher | None:
    """It reads no weights."""
    if (model := teacher_model(config)) is None:
        return None
    teacher = Teacher(model, student, settings, device)
    own = Vocabulary(student.vocabulary, None)
    with suppress(InputError):  # a model that trains on ready ids need not have one
        own = own._replace(tokenizer=encoder.tokenizer if config.data.tokenizer or config.model.path else None)
    check_same_tokens(own, teacher.vocabulary())
    return teacher


def _shape_keys(name: str) -> dict[str, Any]:
    keys: Any = OmegaConf.to_container(OmegaConf.create((_SHAPES / f"{name}.yaml").read_text()))
    inherited = [_shape_keys(other) for other in keys.get("defaults", ()) if other != "_self_"]
    return {key: value for each in (*inherited, keys) for key, value in each.items()}
