"""A run's configuration. docs/configuration.md describes every key."""

import difflib
import json
from collections.abc import Mapping
from dataclasses import dataclass, field, is_dataclass, replace
from pathlib import Path
from typing import Any

from omegaconf import OmegaConf
from omegaconf.errors import ConfigKeyError, OmegaConfBaseException

from megatrain.config.checks import check_values
from megatrain.config.former_names import FORMER_NAMES
from megatrain.errors import InputError, first_line, require_choice
from megatrain.settings import Settings, check_setting

# Each system, and the keys under `system` that it reads.
SYSTEMS = {
    "megatrain": (
        "placement",
        "accumulation_size",
        "checkpoint_interval",
        "uncheckpointed_layers",
        "compile",
        "weight_slots",
        "gradient_slots",
        "overlap_update",
        "weights",
        "offloaded_layers",
        "slice_tokens",
        "share_update",
        "lend_state",
        "depth_first_size",
        "selective_checkpointing",
        "moments",
        "update_in_backward",
        "disk_dir",
        "fp8",
    ),
    "zero3": (),
    "zero3_tuned": ("liger", "offload_ratio"),
    "reflow": ("liger",),
    "infinity": ("disk_dir",),
    "fsdp": (),
    "fsdp_tuned": ("liger", "compile"),
    "native": (),
    "native_tuned": ("liger", "compile"),
}
TUNED_BASELINES = ("zero3_tuned", "reflow", "fsdp_tuned", "native_tuned")
DEFAULT_ROWS_FILE = "rows.jsonl"  # under `results_dir`


@dataclass
class SystemConfig:
    name: str = "megatrain"
    placement: str = Settings.placement
    accumulation_size: int | None = None
    checkpoint_interval: int | None = None
    uncheckpointed_layers: int | None = None
    compile: bool | None = None
    weight_slots: int = Settings.weight_slots
    gradient_slots: int = Settings.gradient_slots
    overlap_update: bool = Settings.overlap_update
    offload_ratio: float = 1.0
    liger: bool = False
    disk_dir: str | None = None
    weights: str = Settings.weights
    offloaded_layers: int | None = None
    slice_tokens: int | None = None
    share_update: bool | None = None
    depth_first_size: int | None = None
    selective_checkpointing: bool | None = None
    moments: str = Settings.moments
    update_in_backward: bool = Settings.update_in_backward
    fp8: bool = Settings.fp8
    # Keys of earlier releases: the former names of three keys above, and one that has no effect any more.
    wave_size: int | None = None
    kept_layers: int | None = None
    trip_size: int | None = None
    lend_state: bool | None = None


@dataclass
class ModelConfig:
    name: str = "tiny"
    path: str | None = None
    layers: int | None = None
    width: float = 1.0
    shape: dict[str, Any] = field(default_factory=dict)
    fold: int | None = None
    router_loss: float | None = None
    rope_type: str | None = None
    rope_factor: float | None = None
    rope_theta: float | None = None
    freeze: Any = None  # one glob or a list


@dataclass
class DataConfig:
    path: Any = None  # one name or a list, which Hydra's schemas cannot say
    eval_path: Any = None
    subset: str | None = None
    tokenizer: str | None = None
    shuffle: bool = True
    chat_template: bool = True
    text_column: str | None = None
    messages_column: str | None = None
    prompt_column: str | None = None
    response_column: str | None = None
    eval_rows: int | None = None
    holdout: float | None = None
    pack: bool | None = None
    template: str | None = None
    lengths: str = "full"
    lines: bool = False


@dataclass
class TrainConfig:
    steps: int | None = None
    batch_size: int | None = None
    seq_len: int | None = None
    micro_batch_size: int | None = None
    seed: int = Settings.seed
    dtype: str | None = None
    eval_every: int | None = None
    epochs: float | None = None
    loss: str = "sft"
    dpo_beta: float = 0.1


@dataclass
class OptimConfig:
    lr: float | None = None
    weight_decay: float = Settings.weight_decay
    clip: float = Settings.clip
    schedule: str = "constant"
    warmup_steps: int = 0
    name: str = Settings.optimizer
    beta1: float = Settings.beta1
    beta2: float = Settings.beta2
    eps: float = Settings.eps
    warmup_ratio: float | None = None


@dataclass
class MemoryConfig:
    gpu_gb: float | None = None
    host_gb: float | None = None
    disk_gb: float | None = None


@dataclass
class CheckpointConfig:
    dir: str | None = None
    every: int | None = None
    keep: int | None = None
    keep_best: bool = False
    step: Any = None  # a number, or "best"


@dataclass
class MeasureConfig:
    warmup_steps: int = 1
    timeout_seconds: float | None = None
    exact_match: bool = False
    answer_tokens: int = 512
    warmup_tokens: int | None = None
    timeline: bool = False
    repeats: int = 1
    repeat: int = 0  # which of them this run is. A sweep sets it


@dataclass
class RatesConfig:
    tflops: float | None = None
    link_gb: float | None = None
    update_billions: float | None = None
    peer_gb: float | None = None
    network_gb: float | None = None


@dataclass
class ParallelConfig:
    ranks: int | None = None  # on each machine
    machines: int = 1
    timeout_seconds: float = 600

    @property
    def world_size(self) -> int | None:
        """None for a process that trains alone."""
        return (self.ranks or 1) * self.machines if self.ranks or self.machines > 1 else None


@dataclass
class Config:
    task: str = "train"
    experiment: str | None = None
    system: SystemConfig = field(default_factory=SystemConfig)
    model: ModelConfig = field(default_factory=ModelConfig)
    data: DataConfig = field(default_factory=DataConfig)
    train: TrainConfig = field(default_factory=TrainConfig)
    optim: OptimConfig = field(default_factory=OptimConfig)
    memory: MemoryConfig = field(default_factory=MemoryConfig)
    checkpoint: CheckpointConfig = field(default_factory=CheckpointConfig)
    measure: MeasureConfig = field(default_factory=MeasureConfig)
    export_dir: str | None = None
    metrics_dir: str | None = None
    results_dir: str = "results"
    skip_done: bool = False
    export_mxfp4: bool = False
    rates: RatesConfig = field(default_factory=RatesConfig)
    rows_path: str | None = None
    trackers: Any = None  # one name or a list
    parallel: ParallelConfig = field(default_factory=ParallelConfig)
    save: bool | None = None

    @property
    def exports(self) -> bool:
        """Whether a finished run leaves a model."""
        return bool(self.export_dir or self.save)

    @property
    def is_tiny(self) -> bool:
        return self.model.path is None and self.model.name == "tiny"

    @property
    def has_random_tokens(self) -> bool:
        return not self.data.path and (self.data.lengths == "chat" or not (self.model.path or self.is_tiny))

    def settings(self) -> Settings:
        values = dotted(self)
        chosen = {name: values[key] for name, key in SETTING_KEYS.items()}
        chosen |= {"freeze": self.model.freeze or (), "pack": bool(self.data.pack)}
        return Settings(**chosen, ranks=self.parallel.world_size)


FORMER_KEYS = {former: name for former, name in FORMER_NAMES.items() if former in vars(SystemConfig())}

# The group that holds each of the engine's settings, under the same name.
SETTING_GROUPS = {
    name: group
    for group in ("system", "model", "data", "train", "optim", "memory")
    for name in vars(getattr(Config(), group))
    if name in Settings.__dataclass_fields__
}
SETTING_KEYS = {name: f"{group}.{name}" for name, group in SETTING_GROUPS.items()} | {"optimizer": "optim.name"}


def reads(system: str, key: str) -> bool:
    """Whether a system reads this key of the `system` group."""
    return FORMER_KEYS.get(key, key) in SYSTEMS[system]


def as_overrides(changes: Mapping[str, object]) -> dict[str, object]:
    """Changes to the engine's settings, or to the count of layers, as a user types them."""
    keys = {**SETTING_KEYS, "layers": "model.layers"}
    return {
        keys[name]: json.dumps(value) if value is None or isinstance(value, bool) else value
        for name, value in changes.items()
    }


def unknown_key(key: str) -> str:
    keys, word = list(dotted(Config())), key[:200].lower()
    by_last_part = [known for known in keys if known.endswith(f".{word.rpartition('.')[2]}")]
    close = difflib.get_close_matches(word, by_last_part or keys, n=1, cutoff=0 if by_last_part else 0.6)
    return f"There is no setting {key[:200]}. " + (f"Did you mean {close[0]}?" if close else "--help lists them.")


def dotted(config: Config) -> dict[str, Any]:
    """Every setting, by the key that a user types."""
    values: dict[str, Any] = {}
    for name, value in vars(config).items():
        values |= {f"{name}.{key}": item for key, item in vars(value).items()} if is_dataclass(value) else {name: value}
    return values


def parse_config(values: Any) -> Config:
    """Check a nested mapping against the schema, and fill in the defaults that depend on the kind of model."""
    try:
        # A fresh schema also catches the keys that Hydra lets a user add with "+".
        plain: Any = OmegaConf.to_container(values, resolve=True) if OmegaConf.is_config(values) else values
        config = OmegaConf.to_object(OmegaConf.merge(OmegaConf.structured(Config), plain))
    except ConfigKeyError as error:
        raise InputError(f"Bad setting {error.full_key}: {unknown_key(str(error.full_key))}") from error
    except OmegaConfBaseException as error:
        raise InputError(f"Bad setting {error.full_key}: {first_line(error)}") from error
    assert isinstance(config, Config)
    data = config.data
    data.path, data.eval_path = _names(data.path, "data.path"), _names(data.eval_path, "data.eval_path")
    config.model.freeze, config.trackers = (
        _list(config.model.freeze, "model.freeze"),
        _list(config.trackers, "trackers"),
    )
    _rename_former_keys(config.system)
    if "save" not in plain and not config.checkpoint.dir and config.checkpoint.keep == 2:
        config.checkpoint.keep = None  # a record from before `save` states that number although nobody chose it
    if config.save is None:
        is_for_use = config.task == "train" and not (config.experiment or config.model.fold)
        config.save = is_for_use and bool(data.path or config.export_dir)
    _check(config)
    return _with_defaults(config)


def _rename_former_keys(system: SystemConfig) -> None:
    """Afterwards both names hold the value."""
    for former, name in FORMER_KEYS.items():
        given = {getattr(system, former), getattr(system, name)} - {None}
        if len(given) > 1:
            raise InputError(f"system.{former} is the former name of system.{name}. Set only one of them.")
        for value in given:
            check_setting(name, value, f"system.{name if getattr(system, former) is None else former}")
            vars(system).update({former: value, name: value})


def _list(value: Any, key: str) -> list[str] | None:
    names = None if value == [] else _names(value, key)
    return [names] if isinstance(names, str) else names


def _names(value: Any, key: str) -> str | list[str] | None:
    """Hydra reads a name such as 2024 as a number."""
    names = value if isinstance(value, list) else [value]
    if value is not None and not (names and all(isinstance(name, str | int | float) for name in names)):
        raise InputError(f"{key} must be a name, or a list of names such as [first,second].")
    return value if value is None else list(map(str, value)) if isinstance(value, list) else str(value)


def _check(config: Config) -> None:
    values = dotted(config)
    for name, key in SETTING_KEYS.items():
        if values[key] is not None:  # else the model decides
            check_setting(name, values[key], key)
    require_choice("system", config.system.name, SYSTEMS)
    check_values(values)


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
    # Adafactor's rate depends on the model's width, which is known only once the run has read its config.
    default_lr = None if config.optim.name == "adafactor" else lr
    # A sweep gives one set of overrides to all its systems. Each takes only its own, and its record shows no other.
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
        ),
        optim=replace(config.optim, lr=default_lr if config.optim.lr is None else config.optim.lr),
    )
