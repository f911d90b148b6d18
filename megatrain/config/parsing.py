"""Turns the values that a user gave into a checked `Config`, with the defaults that depend on the kind of run."""

from dataclasses import replace
from functools import cache
from pathlib import Path
from typing import Any

from omegaconf import DictConfig, OmegaConf
from omegaconf.errors import ConfigKeyError, OmegaConfBaseException

from megatrain.config.adapter_folder import base_of, is_adapter
from megatrain.config.checks import check_values
from megatrain.config.schema import (
    AGENT_OPENING_TOKENS,
    GRPO_SAMPLES,
    OPTIONS,
    SYSTEMS,
    Config,
    SystemConfig,
    dotted,
    reads,
    unknown_key,
    with_values,
)
from megatrain.errors import InputError, first_line, require_choice


def hydra_schema() -> DictConfig:
    """The keys with their types and defaults. OmegaConf makes a frozen class read-only, which would stop overrides."""
    schema: DictConfig = OmegaConf.structured(Config)
    for node in (schema, *schema.values()):
        if OmegaConf.is_config(node):
            OmegaConf.set_readonly(node, None)
    return schema


_schema_to_merge = cache(hydra_schema)  # merging copies it


def parse_config(values: Any) -> Config:
    """Check a nested mapping against the schema, and fill in the defaults that depend on the kind of model."""
    try:
        # A fresh schema also catches the keys that Hydra lets a user add with "+".
        plain: Any = OmegaConf.to_container(values, resolve=True) if OmegaConf.is_config(values) else values
        config = OmegaConf.to_object(OmegaConf.merge(_schema_to_merge(), plain))
    except ConfigKeyError as error:
        raise InputError(f"Bad setting {error.full_key}: {unknown_key(str(error.full_key))}") from error
    except OmegaConfBaseException as error:
        raise InputError(f"Bad setting {error.full_key}: {first_line(error)}") from error
    assert isinstance(config, Config)
    values = dotted(config)
    values |= {key: _names(values[key], key) for key in ("data.path", "data.eval_path")}
    values |= {
        key: _list(values[key], key)
        for key in ("model.freeze", "model.lora_targets", "model.new_tokens", "train.reward", "trackers")
    }
    if config.save is None:
        is_run = config.task == "train" or (config.task == "plan" and bool(values["data.path"]))
        keeps_model = is_run and not (config.experiment or config.model.fold)
        values["save"] = keeps_model and bool(values["data.path"] or config.export_dir)
    for key, declared in OPTIONS.items():
        declared.check(values[key], key)
    if values["model.path"] and is_adapter(path := values["model.path"]):
        source = base_of(path, values["model.adapter"])
        base, _, revision = (source, "", "") if Path(source).exists() else source.partition("@")
        values |= {"model.path": base, "model.adapter": path}
        values["model.revision"] = values["model.revision"] or revision or None
    require_choice("system", config.system.name, SYSTEMS)
    check_values(values)
    return _with_defaults(with_values(config, values))


def _list(value: Any, key: str) -> list[str] | None:
    names = None if value == [] else _names(value, key)
    return [names] if isinstance(names, str) else names


def _names(value: Any, key: str) -> str | list[str] | None:
    """One name or a list of names, as text. Hydra reads a name such as 2024 as a number."""
    names = value if isinstance(value, list) else [value]
    if value is not None and not (names and all(isinstance(name, str | int | float) for name in names)):
        raise InputError(f"{key} must be a name, or a list of names such as [first,second].")
    if isinstance(value, list):
        return list(map(str, value))
    return None if value is None else str(value)


def _with_defaults(config: Config) -> Config:
    model, train = config.model, config.train
    if model.path:
        # The run fills these in once it has read the rows, the model and the objective.
        steps, batch_size, seq_len, lr = 5 if config.has_random_tokens else None, 8, None, None
        model = replace(model, name=Path(model.path).resolve().name, shape={})
    elif config.is_tiny:
        steps, batch_size, seq_len, lr = 40, 8, 256, 2e-3
    else:
        steps, batch_size, seq_len, lr = 5, 96, 1024, 1e-5
    if (model.lora_rank or model.adapter) and not config.is_tiny:  # the run chooses a rate that suits adapters
        lr = None
    if config.data.lengths == "agent":  # what follows the opening may be as long as a row otherwise is
        seq_len = AGENT_OPENING_TOKENS + (seq_len or 1024)
    samples = train.samples or (GRPO_SAMPLES if train.loss == "grpo" else 1 if train.on_policy else None)
    if samples and seq_len and config.task != "generate":  # a prompt may be as long as a row otherwise is
        seq_len += config.generation.max_tokens
        batch_size = max(1, batch_size // samples) if not config.is_tiny else batch_size
    # Adafactor's rate depends on the model's width, which is known only once the run has read its config.
    default_lr = None if config.optim.name == "adafactor" else lr
    # A sweep gives all its systems the same overrides, so reset the keys that this system does not read.
    own = {name: value for name, value in vars(config.system).items() if reads(config.system.name, name)}
    return replace(
        config,
        system=SystemConfig(config.system.name, **own),
        model=replace(model, layers=model.layers or model.shape.get("num_hidden_layers")),
        train=replace(
            train,
            steps=train.steps or (None if train.epochs else steps),
            batch_size=train.batch_size or batch_size,
            seq_len=train.seq_len or seq_len,
            samples=samples,
        ),
        optim=replace(config.optim, lr=default_lr if config.optim.lr is None else config.optim.lr),
    )
