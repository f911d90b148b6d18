"""Tells a model that training has ruined from one that it has tuned."""

import math
from typing import NamedTuple

from megatrain.data.sources import Source
from megatrain.training.objective import Objective


class Start(NamedTuple):
    """A run's first finite loss."""

    step: int
    loss: float


def divergence(objective: Objective, source: Source, start: Start, step: int) -> str | None:
    """What went wrong up to `step`, or None.

    It compares the same training rows before and after, so neither a hard batch nor overfitting counts. A model that
    has forgotten its first batch but does well on its latest has not diverged either.
    """
    evaluated = objective.evaluate(source.batch(start.step - 1))
    loss, most = float(evaluated["loss"]), start.loss + objective.tolerance(start.loss, evaluated)
    if loss <= most or (math.isfinite(loss) and float(objective.evaluate(source.batch(step - 1))["loss"]) < start.loss):
        return None
    return f"The run diverged: by step {step}, the loss of its first batch went from {start.loss:.4g} to {loss:.4g}."
