"""What the training loop asks of a system. The engine and every baseline implement it."""

from dataclasses import dataclass
from typing import Any, Protocol

from megatrain.batch import Batch


@dataclass(frozen=True)
class StepResult:
    loss: float  # the mean over all the step's targets
    grad_norm: float  # before clipping
    skipped: bool = False  # the gradient was not finite, so the step changed nothing


class System(Protocol):
    def step(self, batch: Batch, lr: float) -> StepResult:
        """Train on one batch. The update may still be running when this returns."""

    def flush(self) -> None:
        """Return once every update has been applied."""

    def describe(self) -> dict[str, Any]:
        """The choices that the system made for this run, for the record."""
