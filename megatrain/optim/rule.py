"""What the optimizer asks of an update rule."""

from typing import NamedTuple, Protocol

import numpy as np
import torch
from numpy.typing import NDArray

from megatrain.state.layout import Array
from megatrain.state.unit_state import UnitState

Rows = NDArray[np.bool_]


class Step(NamedTuple):
    """The numbers of one update that are the same for a whole stretch of parameters."""

    number: int  # counted from 1
    lr: float
    weight_decay: float
    gradient_scale: float  # from clipping
    noise_seed: int  # for stochastic rounding, which depends on this and on a parameter's place alone


class UpdateRule(Protocol):
    @property
    def arrays(self) -> tuple[Array, ...]:
        """What it stores for each parameter besides the weights. All its state starts as zeros."""

    @property
    def whole_tensors(self) -> bool:
        """Whether it must update a whole tensor at once. It then runs on the compute device."""

    def statistics(self, shape: torch.Size) -> dict[str, tuple[int, ...]]:
        """The shapes of the small fp32 tensors that it stores for a whole tensor."""

    def update(self, state: UnitState, start: int, stop: int, step: Step, rows: Rows | None = None) -> None:
        """Update elements `start` to `stop`, on the device that holds `state`.

        On a CPU, `rows` may divide that stretch into equal rows, and choose the ones to update.
        """
