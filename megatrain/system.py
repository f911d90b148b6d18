"""What the training loop asks of a system. The engine and every baseline implement it."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any, NamedTuple, Protocol, TypedDict, runtime_checkable

from megatrain.batch import Batch

if TYPE_CHECKING:
    from torch import Tensor

    from megatrain.hardware.timeline import Span


class Shared(NamedTuple):
    """What a step did not compute, because an earlier row had it too."""

    prefixes: tuple[int, ...]  # for each row, in no order, that many first tokens
    targets: int


class Sampled(NamedTuple):
    """What a step that generates has computed."""

    rows: Batch  # every reply after its prompt. The targets are the new tokens
    shared: Shared  # each prompt is computed once for all its replies
    trained: Batch


@dataclass(frozen=True)
class KL:
    """As a step's `loss`: the mean over the targets of KL(teacher || student), or of the `reverse`."""

    reverse: bool = False


@dataclass(frozen=True)
class StepResult:
    loss: float  # the mean over all the step's targets
    grad_norm: float  # before clipping
    skipped: bool = False  # the gradient was not finite, so the step changed nothing
    # After a step with `loss=`: each row's log-probabilities, (targets,), without gradients.
    log_probabilities: "list[Tensor] | None" = field(default=None, compare=False, repr=False)
    metrics: dict[str, float] = field(default_factory=dict, compare=False, repr=False)  # an objective's, by name
    shared: Shared | None = field(default=None, compare=False, repr=False)  # if the rows were computed as a tree
    sampled: Sampled | None = field(default=None, compare=False, repr=False)  # if an objective drew the rows


@dataclass(frozen=True)
class Reply:
    """One sample of one prompt."""

    tokens: list[int]  # with the stop token, if one ended it
    # (tokens,) in fp32: at the sampling temperature, before top_p cuts. At temperature 0, the model's own.
    log_probabilities: "Tensor" = field(compare=False)
    stopped: bool  # if not, max_tokens cut it


class Limits(TypedDict):
    """What a baseline keeps to when it starts again after running out of GPU memory."""

    rows: int  # in a micro-batch
    layers: int  # how many keep their activations, and so are not recomputed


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


class WholeGrpo(Protocol):
    """A baseline that samples, weighs and trains by itself."""

    def step_on_prompts(
        self, prompts: list[list[int]], reward: Callable[[list[list[int]]], list[float]], lr: float
    ) -> StepResult:
        """`reward` is called once, with the replies of one prompt after another."""


@runtime_checkable
class Profiled(Protocol):
    """A system whose records hold the split of each step."""

    def timeline(self) -> list["Span"]:
        """The spans of the last step, and of any flush since."""
