"""Refuses impossible values of a run's keys, and keys that do not go together. Settings has the engine's own."""

import re
from typing import Any

from megatrain.errors import InputError, require_choice, require_range

Values = dict[str, Any]  # by dotted key

_CHOICES = {
    "task": ("train", "score", "rows", "plan", "report", "export"),
    "data.lengths": ("full", "chat"),
    "optim.schedule": ("constant", "linear", "cosine"),
}
_TRACKERS = ("wandb", "mlflow")
_RANGES: dict[str, tuple[float, ...]] = {
    "model.layers": (1, 4096),
    "model.width": (0.125, 64),
    "model.router_loss": (0,),
    "model.rope_factor": (1, 2**20),
    "model.rope_theta": (2,),
    "system.offload_ratio": (0, 1),
    "data.eval_rows": (1,),
    "data.holdout": (0.000001, 0.99),
    "train.steps": (1,),
    "train.epochs": (0.000001, 10**6),
    "train.eval_every": (1,),
    "train.dpo_beta": (0.000001,),
    "optim.warmup_steps": (0,),
    "optim.warmup_ratio": (0, 1),
    "checkpoint.every": (1,),
    "checkpoint.keep": (1,),
    "measure.timeout_seconds": (0,),
    "measure.warmup_steps": (0,),
    "measure.repeats": (1, 100),
    "measure.warmup_tokens": (2,),
    "measure.answer_tokens": (1, 2**20),
    **{f"rates.{name}": (0.001,) for name in ("tflops", "link_gb", "update_billions", "peer_gb", "network_gb")},
    "parallel.ranks": (1, 64),
    "parallel.machines": (1, 4096),
    "parallel.timeout_seconds": (1, 10**6),
}
_COLUMNS = ("data.text_column", "data.messages_column", "data.prompt_column")
_EVALUATION = ("data.eval_path", "data.holdout")
_OF_CHECKPOINTS = ("checkpoint.every", "checkpoint.keep", "checkpoint.keep_best")

# A condition is a key that is set, or a key with a value. The first of a line needs one of the others.
_NEEDS = (
    *((key, "checkpoint.dir", "save") for key in _OF_CHECKPOINTS),
    ("checkpoint.step", "task=export"),
    ("task=export", "checkpoint.dir"),
    ("task=export", "export_dir"),
    ("data.holdout", "data.path", "task=plan"),
    ("train.loss=dpo", "data.path", "task=plan"),
    ("export_mxfp4", "export_dir", "save"),
    ("trackers", "metrics_dir"),
    ("rows_path", "task=rows"),
    ("data.prompt_column", "data.response_column"),
    ("data.response_column", "data.prompt_column"),
    *((key, *_EVALUATION) for key in ("train.eval_every", "data.eval_rows", "measure.exact_match", "task=score")),
    ("checkpoint.keep_best", *_EVALUATION),
)
_ONLY_ONE = (
    _EVALUATION,
    _COLUMNS,
    ("data.path", "data.lengths=chat"),
    ("train.epochs", "data.lengths=chat"),
    ("train.steps", "train.epochs"),
    ("parallel.ranks", "task=score"),
    ("optim.warmup_steps", "optim.warmup_ratio"),
    ("data.template", "data.chat_template=false"),
    *(("train.loss=dpo", key) for key in (*_COLUMNS, "measure.exact_match", "task=score")),
)


def check_values(values: Values) -> None:
    for key, value in values.items():
        if value == "" or (isinstance(value, list) and "" in value):
            raise InputError(f"{key} is empty. Give it a value, or leave it out.")
    for key, choices in _CHOICES.items():
        require_choice(key, values[key], choices)
    if (loss := values["train.loss"]) not in ("sft", "dpo") and not re.fullmatch(r".+\.py:\w+", loss):
        raise InputError(f"train.loss must be sft, dpo, or FILE.py:NAME, not {loss!r}.")
    for name in values["trackers"] or []:
        require_choice("trackers", name, _TRACKERS)
    for key, limits in _RANGES.items():
        require_range(key, values[key], *limits)
    if (step := values["checkpoint.step"]) not in (None, "best") and (type(step) is not int or step < 1):
        raise InputError(f"checkpoint.step must be the number of a step, or best, not {step!r}.")
    for condition, *needed in _NEEDS:
        if _holds(values, condition) and not any(_holds(values, other) for other in needed):
            raise InputError(f"{condition} needs {' or '.join(other for other in needed if other != 'task=plan')}.")
    for *others, last in _ONLY_ONE:
        if sum(_holds(values, condition) for condition in (*others, last)) > 1:
            raise InputError(f"Set only one of {', '.join(others)} and {last}.")
    _check_the_rest(values)


def _holds(values: Values, condition: str) -> bool:
    key, _, wanted = condition.partition("=")
    return str(values[key]).lower() == wanted if wanted else bool(values[key])


def _check_the_rest(values: Values) -> None:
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
    for key in ("export_dir", "save"):
        if values[key] and values["model.path"] and not values["data.path"] and values["task"] == "train":
            raise InputError(
                f"{key} needs data.path. Without it, model.path would be tuned on built-in text or random tokens."
            )
