"""Finds the settings that a run was given and has no use for."""

from collections.abc import Collection, Iterable

from megatrain.config.schema import OPTIONS, Config, dotted, reads
from megatrain.errors import InputError

_OF_FILES = ("subset", "text_column", "messages_column", "prompt_column", "response_column", "lines")
_OF_IMAGES = ("data.image_tokens", "data.fetch_images")  # the engine warns of model.vision
_OF_ROWS = ("shuffle", "chat_template", "template")
_OUTPUTS = ("save", "export_dir", "export_adapter", "export_mxfp4", "metrics_dir", "trackers", "checkpoint.")
_OF_TRAINING = (
    "train.",
    "optim.",
    "system.",
    "measure.",
    "model.freeze",
    "model.lora",
    "model.router_loss",
    "data.pack",
)
_OF_GENERATING = (
    *("train.seq_len", "train.seed", "train.dtype", "train.samples", "system.compile", "system.weight_slots"),
    *("measure.timeout_seconds", "measure.repeats", "measure.repeat"),
)
_OF_RANDOM_PROMPTS = ("train.steps", "train.batch_size", "measure.warmup_steps")
# The output keys that each task uses.
_WRITTEN = {
    "train": _OUTPUTS,
    "score": ("metrics_dir", "trackers"),
    "export": ("export_dir", "export_adapter", "export_mxfp4", "checkpoint.dir", "checkpoint.step"),
    "rows": ("checkpoint.dir",),  # a checkpoint holds the date that its run gave the chat template
}


def unread_overrides(overrides: Iterable[str], systems: Collection[str]) -> list[str]:
    """A notice for each override under `system` that none of these systems reads."""
    keys = (override.partition("=")[0].lstrip("+").partition(".") for override in overrides)
    return [
        f"system.{key} does not take effect: it is no setting of {' or '.join(sorted(systems))}."
        for group, _, key in keys
        if group == "system" and key not in ("", "name") and not any(reads(system, key) for system in systems)
    ]


def replaced_by_path(overrides: Iterable[str], config: Config) -> list[str]:
    """`model.path` brings its own shape and name. Refuses a change to the shape, and returns a notice for a name."""
    notices = []
    for override in overrides if config.model.path else ():
        key, _, value = override.lstrip("+").partition("=")
        if key.startswith("model.shape"):
            raise InputError(
                f"{key} changes a shape with random weights, so it cannot be used with model.path, whose config.json "
                "gives the shape."
            )
        if key in ("model", "model.name") and value.strip("'\"") != config.model.name:
            notices.append(f"{key}={value} does not take effect: model.path gives the model and its name.")
    return notices


def unread_keys(config: Config, overrides: Iterable[str] = ()) -> list[str]:
    """A notice for each key outside `system` that this run has no use for."""
    values, defaults = dotted(config), dotted(Config(save=False))
    needs = {"train.dpo_beta": "train.loss=dpo"} if config.train.loss != "dpo" else {}
    if not config.parallel.world_size:
        needs["parallel.timeout_seconds"] = "parallel.ranks"
    if config.task != "plan":
        needs |= {key: "task=plan" for key in values if key.startswith("rates.")}
    if not (config.scores_answers or config.measure.replies):
        needs["measure.answer_tokens"] = "measure.exact_match"
    if not (config.scores_answers or config.measure.replies or config.train.samples or config.task == "generate"):
        needs |= {key: "a run that generates" for key in values if key.startswith("generation.")}
    if config.task == "generate":
        needs |= dict.fromkeys(_unread_in_generating(config, overrides), "task=train")
    if not (config.data.path or config.data.eval_path or config.task == "export"):
        unread = (*_OF_FILES, *_OF_ROWS) if config.has_random_tokens and not config.exports else _OF_FILES
        needs |= {f"data.{name}": "data.path" for name in unread}
    written = _WRITTEN.get(config.task, ())
    if config.task == "plan" and config.data.path:  # it gives their time and their disk
        written = ("save", "export_dir", "checkpoint.")
    needs |= {key: "task=train" for key in values if key.startswith(_OUTPUTS) and not key.startswith(written)}
    return [
        f"{key} does not take effect: it needs {need}."
        for key, need in needs.items()
        if values[key] not in (defaults[key], None)
    ]


def unread_without_images(config: Config) -> list[str]:
    values, defaults = dotted(config), dotted(Config())
    return [f"{key} does not take effect: no row has an image." for key in _OF_IMAGES if values[key] != defaults[key]]


def _unread_in_generating(config: Config, overrides: Iterable[str]) -> list[str]:
    """Only typed keys count, since the defaults of others are filled in by now."""
    read = _OF_GENERATING if config.data.path or config.data.eval_path else (*_OF_GENERATING, *_OF_RANDOM_PROMPTS)
    typed = (override.partition("=")[0].lstrip("+") for override in overrides)
    return [key for key in typed if key in OPTIONS and key.startswith(_OF_TRAINING) and key not in read]
