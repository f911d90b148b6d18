"""A run's keys. settings.py declares those that the engine takes, and docs/configuration.md describes them all."""

import difflib
import json
from collections.abc import Mapping
from dataclasses import dataclass, field, is_dataclass, replace
from typing import Any

from megatrain.config.migration import why_gone
from megatrain.config.option import Option, option, options_of, same_option
from megatrain.settings import MemoryOptions, ModelOptions, OptimOptions, Settings, SystemOptions, TrainOptions

# Each system, and the keys under `system` that it reads.
SYSTEMS = {
    "megatrain": tuple(options_of(SystemOptions)),
    "zero3": (),
    "zero3_tuned": ("liger", "offload_ratio"),
    "reflow": ("liger",),
    "infinity": ("disk_dir",),
    "fsdp": (),
    "fsdp_tuned": ("liger", "compile"),
    "native": (),
    "native_tuned": ("liger", "compile"),
    "trl": (),
}
TUNED_BASELINES = ("zero3_tuned", "reflow", "fsdp_tuned", "native_tuned")
DEFAULT_ROWS_FILE = "rows.jsonl"  # under `results_dir`
REPLIES_FOLDER = "replies"  # under `results_dir`
GRPO_SAMPLES = 8
AGENT_OPENING_TOKENS = 3000  # that every row of data.lengths=agent begins with

RECORDED_TASKS = ("train", "score", "generate")  # each runs in a child process, and leaves a record

_TASKS = (*RECORDED_TASKS, "rows", "plan", "report", "export")


@dataclass(frozen=True)
class SystemConfig(SystemOptions):
    name: str = option("megatrain", "the system's name; choose it with system=")
    offload_ratio: float = option(1.0, "the share of its optimizer that zero3_tuned keeps on the host", range=(0, 1))
    liger: bool = option(False, "Liger's kernels, for a tuned baseline")


# A key that takes one name or a list has the type Any, because Hydra's schemas have no such union.
@dataclass(frozen=True)
class ModelConfig(ModelOptions):
    name: str = option("tiny", "the model's name in records")
    path: str | None = option(None, "a Hugging Face folder or hub name, in place of a shape with random weights")
    revision: str | None = option(None, "a hub model's branch, tag or commit")
    new_tokens: Any = option(None, "special tokens to add to the tokenizer, the embedding and the head")
    layers: int | None = option(None, "another depth", range=(1, 4096))
    width: float = option(1.0, "multiplies a shape's width", range=(0.125, 64))
    shape: dict[str, Any] = field(
        default_factory=dict,
        metadata={"option": Option("fields of a transformers config, such as model.shape.hidden_size")},
    )
    router_loss: float | None = option(None, "the coefficient of a mixture's balancing loss", range=(0,))
    rope_type: str | None = option(None, "yarn, linear or default")
    rope_factor: float | None = option(None, "how many times its original context the model covers", range=(1, 2**20))
    rope_theta: float | None = option(None, "the base of RoPE", range=(2,))
    freeze: Any = same_option(Settings, "freeze", None)
    lora_targets: Any = same_option(Settings, "lora_targets", None)

    @property
    def source(self) -> str | None:
        """`path` with its revision, as everything that reads the model's files takes it."""
        return f"{self.path}@{self.revision}" if self.revision else self.path


@dataclass(frozen=True)
class DataConfig:
    path: Any = option(None, "a file, folder, glob or hub data set, or a list of them")
    weights: Any = option(None, "a number for each entry of data.path: its share of the rows that are drawn")
    eval_path: Any = option(None, "the same, for evaluation")
    holdout: float | None = option(
        None, "the share of data.path that is evaluated and not trained on", range=(0.000001, 0.99)
    )
    eval_rows: int | None = option(None, "how many rows to evaluate", range=(1,))
    subset: str | None = option(None, "a hub data set's configuration")
    tokenizer: str | None = option(None, "a folder or hub name, in place of the model's tokenizer")
    template: str | None = option(None, "a Jinja file, or chatml for our own, in place of the chat template")
    chat_template: bool = option(True, "false writes prompts and replies as plain text")
    text_column: str | None = option(None, "the column of plain text")
    messages_column: str | None = option(None, "the column of conversations")
    prompt_column: str | None = option(None, "the column of prompts")
    response_column: str | None = option(None, "the column of replies")
    lines: bool = option(False, "each line of a .txt file is a document; by default the file is one")
    image_tokens: int | None = option(None, "shrinks each image to about this many tokens at most", range=(1, 2**20))
    fetch_images: bool = option(False, "download the images that rows name by an http or https address")
    shuffle: bool = option(True, "a new seeded order each epoch")
    pack: bool | None = same_option(Settings, "pack", None)
    share_prefixes: bool | None = same_option(Settings, "share_prefixes", None)
    lengths: str = option(
        "full",
        "of random rows: full, chat for uneven ones, or agent for those with one opening",
        choices=("full", "chat", "agent"),
    )

    @property
    def paths(self) -> list[str]:
        return [self.path] if isinstance(self.path, str) else list(self.path or [])


@dataclass(frozen=True)
class TrainConfig(TrainOptions):
    steps: int | None = option(None, "optimizer steps in all", range=(1,))
    epochs: float | None = option(None, "passes over the data, in place of train.steps", range=(0.000001, 10**6))
    batch_size: int | None = same_option(Settings, "batch_size", None)
    seq_len: int | None = same_option(Settings, "seq_len", None)
    loss: str = option("sft", "sft, dpo, grpo, distil, or FILE.py:NAME for an objective of your own")
    dpo_beta: float = option(0.1, "how strongly DPO holds the model to the starting one", range=(0.000001,))
    reward: Any = option(None, "for GRPO: exact_match, FILE.py:FUNCTION, or a list of them, which is summed")
    samples: int | None = option(None, "replies to each prompt: 8 with GRPO, and else 1", range=(1, 4096))
    teacher: str | None = option(None, "for distillation: a folder or hub name, or for measuring a shape such as 32b")
    on_policy: bool = option(False, "distil on the student's own samples, with the reverse KL")
    eval_every: int | None = option(None, "steps between evaluations", range=(1,))


@dataclass(frozen=True)
class OptimConfig(OptimOptions):
    name: str = same_option(Settings, "optimizer", Settings.optimizer)
    schedule: str = option("constant", "constant, linear or cosine", choices=("constant", "linear", "cosine"))
    warmup_steps: int = option(0, "steps of linear warm-up", range=(0,))
    warmup_ratio: float | None = option(None, "the same, as a share of all steps", range=(0, 1))


@dataclass(frozen=True)
class CheckpointConfig:
    dir: str | None = option(None, "saves there, and resumes from there")
    every: int | None = option(None, "steps between checkpoints; by default there is one about every hour", range=(1,))
    keep: int | None = option(
        None, "how many of the latest to keep: 2, and those that an earlier run chose to keep", range=(1,)
    )
    keep_best: bool = option(False, "also keep the one with the lowest evaluation loss, and export that one")
    step: Any = option(None, "the one that task=export takes: a step, or best")


@dataclass(frozen=True)
class MeasureConfig:
    warmup_steps: int = option(1, "first steps left out of the rates", range=(0,))
    warmup_tokens: int | None = option(None, "cuts those steps to this many tokens", range=(2,))
    timeout_seconds: float | None = option(None, "stop a run after this long", range=(0,))
    repeats: int = option(
        1, "run each job of a sweep this often, with the systems taking turns", range=(1, 100), changes_result=False
    )
    repeat: int = option(0, "which of those a run is; the sweep sets it")
    timeline: bool = option(False, "keep a timeline of the last two steps")
    exact_match: bool = option(False, "also score generated answers")
    answer_tokens: int | None = option(
        None, "the longest such answer; by default generation.max_tokens", range=(1, 2**20)
    )
    replies: int | None = option(
        None, "replies to show at each evaluation; 3 with exact_match", range=(0, 1000), changes_result=False
    )


@dataclass(frozen=True)
class GenerationConfig:
    max_tokens: int = option(512, "the longest generated reply", range=(1, 2**20))
    temperature: float | None = option(None, "0 is greedy; by default 1, and 0 for measure.exact_match", range=(0, 100))
    top_p: float = option(1.0, "sample among the likeliest tokens that hold this much probability", range=(0.000001, 1))

    @property
    def sampling_temperature(self) -> float:
        return 1.0 if self.temperature is None else self.temperature


def _rate(help: str) -> float | None:
    return option(None, f"for task=plan: {help}", range=(0.001,), changes_result=False)


@dataclass(frozen=True)
class RatesConfig:
    tflops: float | None = _rate("the rate of large matrix products")
    bandwidth_gb: float | None = _rate("GB a second within the GPU's memory")
    link_gb: float | None = _rate("GB a second between host and GPU")
    update_billions: float | None = _rate("parameters that the host updates in a second")
    peer_gb: float | None = _rate("GB a second between a machine's GPUs")
    network_gb: float | None = _rate("GB a second between machines")


@dataclass(frozen=True)
class ParallelConfig:
    ranks: int | None = option(None, "processes on this machine, one for each GPU", range=(1, 64))
    machines: int = option(1, "for task=plan; a launcher sets it by itself", range=(1, 4096))
    timeout_seconds: float = option(600, "how long a rank waits for another", range=(1, 10**6), changes_result=False)

    @property
    def world_size(self) -> int | None:
        """None for a process that trains alone."""
        return (self.ranks or 1) * self.machines if self.ranks or self.machines > 1 else None


@dataclass(frozen=True)
class Config:
    task: str = option("train", f"one of {', '.join(_TASKS)}", choices=_TASKS)
    model: ModelConfig = field(default_factory=ModelConfig)
    data: DataConfig = field(default_factory=DataConfig)
    train: TrainConfig = field(default_factory=TrainConfig)
    optim: OptimConfig = field(default_factory=OptimConfig)
    generation: GenerationConfig = field(default_factory=GenerationConfig)
    checkpoint: CheckpointConfig = field(default_factory=CheckpointConfig)
    save: bool | None = option(
        None,
        "what export_dir and checkpoint.dir do not place goes into results_dir/runs; on with data.path",
        changes_result=False,
    )
    export_dir: str | None = option(None, "gets the trained model as a Hugging Face folder")
    export_adapter: bool = same_option(Settings, "export_adapter", False)
    export_mxfp4: bool = option(False, "round gpt-oss's experts to MXFP4 in the export")
    metrics_dir: str | None = option(None, "gets each step's figures, as JSON Lines and for TensorBoard")
    trackers: Any = option(None, "wandb, mlflow, or a list of both", choices=("wandb", "mlflow"), changes_result=False)
    results_dir: str = option("results", "holds saved runs, records, reports, logs and the cache of tokenized rows")
    rows_path: str | None = option(None, "the file that task=rows or task=generate writes", changes_result=False)
    memory: MemoryOptions = field(default_factory=MemoryOptions)
    system: SystemConfig = field(default_factory=SystemConfig)
    parallel: ParallelConfig = field(default_factory=ParallelConfig)
    measure: MeasureConfig = field(default_factory=MeasureConfig)
    rates: RatesConfig = field(default_factory=RatesConfig)
    experiment: str | None = option(None, "a ready sweep, and the label of its records")
    skip_done: bool = option(False, "skip a run that already has a record")

    @property
    def exports(self) -> bool:
        """Whether a finished run leaves a model."""
        return bool(self.export_dir or self.save)

    @property
    def scores_answers(self) -> bool:
        return self.measure.exact_match or self.task == "score"

    @property
    def scores_export(self) -> bool:
        """Whether exact match needs a second process. The engine's last evaluation serves, if that step is exported."""
        is_evaluated = self.system.name == "megatrain" and not self.checkpoint.keep_best
        return self.task == "train" and self.measure.exact_match and not is_evaluated

    @property
    def is_tiny(self) -> bool:
        return self.model.path is None and self.model.name == "tiny"

    @property
    def has_random_tokens(self) -> bool:
        has_built_in_text = self.model.path or (self.is_tiny and not self.train.samples)  # which holds no prompts
        return not self.data.path and (self.data.lengths != "full" or not has_built_in_text)

    def settings(self) -> Settings:
        values = dotted(self)
        chosen = {name: values[key] for name, key in SETTING_KEYS.items()}
        chosen |= {"freeze": self.model.freeze or (), "pack": bool(self.data.pack)}
        chosen["lora_targets"] = self.model.lora_targets or ()
        return Settings(**chosen, ranks=self.parallel.world_size)


def _options_by_key() -> dict[str, Option]:
    options: dict[str, Option] = {}
    for name, value in vars(Config()).items():
        if is_dataclass(value):
            options |= {f"{name}.{key}": each for key, each in options_of(type(value)).items()}
        else:
            options[name] = options_of(Config)[name]
    return options


OPTIONS = _options_by_key()
# The key of each of the engine's settings that has one.
SETTING_KEYS = {name: key for name, own in options_of(Settings).items() for key in OPTIONS if OPTIONS[key] is own}


def reads(system: str, key: str) -> bool:
    """Whether a system reads this key of the `system` group."""
    return key in SYSTEMS[system]


def as_overrides(changes: Mapping[str, object]) -> dict[str, object]:
    """Changes to the engine's settings, or to the count of layers, as a user types them."""
    keys = {**SETTING_KEYS, "layers": "model.layers"}
    return {
        keys[name]: json.dumps(value) if value is None or isinstance(value, bool) else value
        for name, value in changes.items()
    }


def unknown_key(key: str) -> str:
    if reason := why_gone(key):
        return reason
    keys, word = list(OPTIONS), key[:200].lower()
    by_last_part = [known for known in keys if known.endswith(f".{word.rpartition('.')[2]}")]
    close = difflib.get_close_matches(word, by_last_part or keys, n=1, cutoff=0 if by_last_part else 0.6)
    return f"There is no setting {key[:200]}. " + (f"Did you mean {close[0]}?" if close else "--help lists them.")


def dotted(config: Config) -> dict[str, Any]:
    """Every setting, by the key that a user types."""
    values: dict[str, Any] = {}
    for name, value in vars(config).items():
        values |= {f"{name}.{key}": item for key, item in vars(value).items()} if is_dataclass(value) else {name: value}
    return values


def with_values(config: Config, values: Mapping[str, Any]) -> Config:
    """A copy with these values, which are given by dotted key."""
    for key, value in values.items():
        group, _, name = key.partition(".")
        config = replace(config, **{group: replace(getattr(config, group), **{name: value}) if name else value})
    return config
