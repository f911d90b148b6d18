"""What a run tells its caller as it goes."""

from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from megatrain.batch import Batch
from megatrain.errors import InputError
from megatrain.system import StepResult

_TAKEN_NAMES = ("step", "loss", "grad_norm", "lr", "tokens_per_second")  # in metrics.jsonl


@dataclass(frozen=True)
class Step:
    number: int  # counted from 1, including the steps before a resume
    batch: Batch
    lr: float
    result: StepResult
    seconds: float
    timed: bool  # whether it comes after the warm-up
    pause: bool  # whether its update is done, so that the caller may evaluate or save
    update_seconds: float | None = None  # in a pause, the part of `seconds` spent waiting for the step's own update


@dataclass(frozen=True)
class Evaluation:
    step: int
    loss: float
    metrics: dict[str, float]


@dataclass(frozen=True)
class Answers:
    """Follows the evaluation of the same step."""

    step: int
    shown: list[str]  # some prompts with their replies. They hold the user's text, so no record gets them
    exact_match: dict[str, int] | None


@dataclass(frozen=True)
class Saved:
    what: str
    path: Path
    seconds: float | None = None  # that a checkpoint took, until it was safe on the disk


@dataclass(frozen=True)
class Progress:
    line: str


Event = Step | Evaluation | Answers | Saved | Progress


def plain_metrics(metrics: Mapping[str, Any]) -> dict[str, float]:
    """An objective's metrics as Python floats. It may have given tensors or NumPy's numbers."""
    plain = {}
    for name, value in metrics.items():
        if not isinstance(name, str) or name in _TAKEN_NAMES or name.startswith("eval_"):
            taken = ", ".join(_TAKEN_NAMES)
            raise InputError(f"A metric cannot be called {name!r}. Use text, but not {taken} or eval_ in front.")
        try:
            plain[name] = float(value)
        except (TypeError, ValueError, RuntimeError) as error:
            raise InputError(f"The metric {name} must be one number.") from error
    return plain
