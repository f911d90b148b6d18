"""Refuses keys that do not go together, and bad values that an option's range or choices cannot describe."""

import math
import re
from typing import Any

from megatrain.errors import InputError

Values = dict[str, Any]  # by dotted key

_LOSSES = ("sft", "dpo", "grpo", "distil")
_IN_A_FILE = r".+\.py:\w+"
_COLUMNS = ("data.text_column", "data.messages_column", "data.prompt_column")
_EVALUATION = ("data.eval_path", "data.holdout")
_OF_CHECKPOINTS = ("checkpoint.every", "checkpoint.keep", "checkpoint.keep_best")

# A condition is "key", which holds if the key is set, or "key=value".
# If the first condition of an entry holds, one of the others must hold too.
_NEEDS = (
    *((key, "checkpoint.dir", "save") for key in _OF_CHECKPOINTS),
    ("checkpoint.step", "task=export"),
    ("task=export", "checkpoint.dir"),
    ("task=export", "export_dir"),
    ("data.holdout", "data.path", "task=plan"),
    ("train.loss=dpo", "data.path", "task=plan"),
    ("train.loss=grpo", "train.reward", "task=rows", "task=export", "task=plan"),
    ("train.loss=distil", "train.teacher", "task=rows", "task=export"),
    ("export_mxfp4", "export_dir", "save"),
    ("model.revision", "model.path"),
    ("data.weights", "data.path"),
    ("export_adapter", "export_dir", "save"),
    ("export_adapter", "model.lora_rank", "model.adapter", "task=export"),
    *((key, "model.lora_rank", "model.adapter") for key in ("model.lora_alpha", "model.lora_targets")),
    ("model.adapter", "model.path"),
    ("trackers", "metrics_dir"),
    ("rows_path", "task=rows", "task=generate"),
    (
        "data.prompt_column",
        "data.response_column",
        "task=generate",
        "train.loss=grpo",
        "train.on_policy",
        "train.samples",
    ),
    ("data.response_column", "data.prompt_column"),
    *((key, *_EVALUATION) for key in ("train.eval_every", "data.eval_rows", "measure.exact_match", "task=score")),
    ("measure.replies", *_EVALUATION),
    ("measure.replies", "system.name=megatrain", "measure.exact_match"),
    ("checkpoint.keep_best", *_EVALUATION),
)
# At most one condition of an entry may hold.
_ONLY_ONE = (
    _EVALUATION,
    _COLUMNS,
    *((key, f"data.lengths={kind}") for key in ("data.path", "train.epochs") for kind in ("chat", "agent")),
    ("export_adapter", "export_mxfp4"),
    ("train.steps", "train.epochs"),
    ("parallel.ranks", "task=score"),
    *((key, "task=generate") for key in ("parallel.ranks", "model.fold", "data.lengths=agent", "train.loss=dpo")),
    ("train.loss=dpo", "measure.replies"),
    ("optim.warmup_steps", "optim.warmup_ratio"),
    ("data.template", "data.chat_template=false"),
    *(("train.loss=dpo", key) for key in (*_COLUMNS, "measure.exact_match", "task=score")),
)


def check_values(values: Values) -> None:
    for key, value in values.items():
        if value == "" or (isinstance(value, list) and "" in value):
            raise InputError(f"{key} is empty. Give it a value, or leave it out.")
    if (loss := values["train.loss"]) not in _LOSSES and not re.fullmatch(_IN_A_FILE, loss):
        raise InputError(f"train.loss must be {', '.join(_LOSSES)}, or FILE.py:NAME, not {loss!r}.")
    if (step := values["checkpoint.step"]) not in (None, "best") and (type(step) is not int or step < 1):
        raise InputError(f"checkpoint.step must be the number of a step, or best, not {step!r}.")
    for condition, *needed in _NEEDS:
        if _holds(values, condition) and not any(_holds(values, other) for other in needed):
            raise InputError(f"{condition} needs {' or '.join(other for other in needed if other != 'task=plan')}.")
    for *others, last in _ONLY_ONE:
        if sum(_holds(values, condition) for condition in (*others, last)) > 1:
            raise InputError(f"Set only one of {', '.join(others)} and {last}.")
    if values["data.weights"] is not None:
        _check_weights(values["data.weights"], values["data.path"])
    _check_sampling(values)
    _check_other_combinations(values)


def _check_weights(weights: Any, paths: str | list[str] | None) -> None:
    if not isinstance(weights, list) or not all(type(each) in (int, float) and 0 < each < math.inf for each in weights):
        raise InputError("data.weights must be a list of numbers above 0, such as [3,1].")
    if len(weights) != (count := len(paths) if isinstance(paths, list) else 1):
        raise InputError(
            f"data.weights needs one number for each entry of data.path, which has {count}, and not {len(weights)}. "
            "A folder or a glob is one entry."
        )


def _holds(values: Values, condition: str) -> bool:
    key, _, wanted = condition.partition("=")
    return str(values[key]).lower() == wanted if wanted else bool(values[key])


def _check_sampling(values: Values) -> None:
    """An objective of the user's may read any of these keys."""
    loss, samples = values["train.loss"], values["train.samples"]
    for reward in values["train.reward"] or ():
        if reward not in ("exact_match", "random") and not re.fullmatch(_IN_A_FILE, reward):
            raise InputError(f"train.reward must be exact_match or FILE.py:FUNCTION, not {reward!r}.")
    for key, needed in (("train.reward", "grpo"), ("train.teacher", "distil"), ("train.on_policy", "distil")):
        if values[key] and loss in _LOSSES and loss != needed:
            raise InputError(f"{key} needs train.loss={needed}.")
    if values["task"] == "generate":
        return
    generates = loss == "grpo" or values["train.on_policy"]
    if samples and loss in _LOSSES and not generates:
        raise InputError("train.samples needs train.loss=grpo, train.on_policy or task=generate.")
    if loss == "grpo" and samples == 1:
        raise InputError("GRPO compares a prompt's replies, so train.samples must be 2 or more.")
    if loss == "grpo" and values["generation.temperature"] == 0:
        raise InputError("GRPO needs replies that differ, so generation.temperature must be above 0.")
    is_built_in_text = values["model.path"] and not values["data.path"] and values["data.lengths"] == "full"
    if (generates or samples) and is_built_in_text and values["task"] in ("train", "rows"):
        raise InputError(f"train.loss={loss} needs data.path, with prompts.")


def _check_other_combinations(values: Values) -> None:
    is_random = not (values["data.path"] or values["model.path"])
    if values["model.path"] and values["model.width"] != 1:
        raise InputError("model.width scales a shape, so it cannot be used with model.path.")
    if values["measure.warmup_tokens"] and not is_random:
        raise InputError("measure.warmup_tokens would leave out rows of your data. It is for runs on random tokens.")
    if values["train.epochs"] and is_random and values["model.name"] != "tiny" and values["task"] == "train":
        raise InputError("Random tokens have no epochs. Give data.path, or train.steps.")
    for key in ("export_dir", "checkpoint.dir", "measure.exact_match", "save"):
        if values["model.fold"] and values[key]:
            raise InputError(f"A folded run learns nothing, so it cannot be used with {key}.")
    for key in ("checkpoint.dir", *_OF_CHECKPOINTS):
        if values[key] and (system := values["system.name"]) != "megatrain":
            raise InputError(f"Only system=megatrain keeps checkpoints. Leave out {key} for {system}.")
    if values["task"] == "generate":
        if values["system.name"] != "megatrain":
            raise InputError("Only system=megatrain has task=generate.")
        for key in ("model.path", "rows_path"):
            if values[key] and not (values["data.path"] or values["data.eval_path"]):
                raise InputError(f"With {key}, task=generate needs prompts in data.path.")
    for key in ("export_dir", "save"):
        if values[key] and values["model.path"] and not values["data.path"] and values["task"] == "train":
            raise InputError(
                f"{key} needs data.path. Without it, model.path would be tuned on built-in text or random tokens."
            )
