"""What the optimizer asks of an update rule."""

from typing import Protocol

import torch

from megatrain.kernels.optimizers.arguments import Rows, Step
from megatrain.state.layout import Array
from megatrain.state.unit_state import UnitState


class UpdateRule(Protocol):
    @property
    def arrays(self) -> tuple[Array, ...]:
        """The arrays that the rule stores besides the weights. They start as zeros."""

    @property
    def whole_tensors(self) -> bool:
        """Whether the rule must update a whole tensor at once. Such a rule runs on the compute device."""

    def statistics(self, shape: torch.Size) -> dict[str, tuple[int, ...]]:
        """The shapes of the small fp32 tensors that it stores for a whole tensor."""

    def update(self, state: UnitState, start: int, stop: int, step: Step, rows: Rows | None = None) -> None:
        """Update elements `start` to `stop`, on the device that holds `state`.

        On a CPU, `rows` may divide that stretch into equal rows, and choose the ones to update.
        """
