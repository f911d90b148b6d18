"""What the training loop asks of a system. The engine and every baseline implement it."""

from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any, Protocol, TypedDict, runtime_checkable

from megatrain.batch import Batch

if TYPE_CHECKING:
    from torch import Tensor

    from megatrain.hardware.timeline import Span


@dataclass(frozen=True)
class StepResult:
    loss: float  # the mean over all the step's targets
    grad_norm: float  # before clipping
    skipped: bool = False  # the gradient was not finite, so the step changed nothing
    # With a loss of the caller's own: what it was given for each row, without gradients.
    log_probabilities: "list[Tensor] | None" = field(default=None, compare=False, repr=False)


class Limits(TypedDict):
    """For a baseline that has run out of GPU memory, and starts again."""

    rows: int  # in a micro-batch
    layers: int  # that are not recomputed


class System(Protocol):
    def step(self, batch: Batch, lr: float) -> StepResult:
        """Train on one batch. The update may still be running when this returns."""

    def evaluate(self, batch: Batch) -> float:
        """The mean loss over the batch's targets, without dropout and without training."""

    def named_weights(self) -> Iterator[tuple[str, "Tensor"]]:
        """The fp32 master weights, a few at a time. A tied weight comes once."""

    def flush(self) -> None:
        """Return once every update has been applied."""

    def describe(self) -> dict[str, Any]:
        """The choices that the system made for this run, for the record."""


@runtime_checkable
class Profiled(Protocol):
    """A system whose records hold the split of each step."""

    def timeline(self) -> list["Span"]:
        """The spans of the last step, and of any flush since."""
