"""AdamW, as `torch.optim.AdamW` computes it."""

import math

import torch

from megatrain.optim import adamw_cpu, int8
from megatrain.optim.adamw_cpu import Coefficients
from megatrain.optim.rule import Rows, Step
from megatrain.settings import BETAS, EPSILON
from megatrain.state.layout import Array, Role
from megatrain.state.unit_state import UnitState


class AdamW:
    whole_tensors = False

    def __init__(self, moments: str = "fp32", betas: tuple[float, float] = BETAS, eps: float = EPSILON) -> None:
        self._betas, self._eps = betas, eps
        exact = (Array("mean", "fp32", Role.OPTIMIZER), Array("variance", "fp32", Role.OPTIMIZER))
        self.arrays = int8.ARRAYS if moments == "int8" else exact

    def statistics(self, shape: torch.Size) -> dict[str, tuple[int, ...]]:
        return {}

    def update(self, state: UnitState, start: int, stop: int, step: Step, rows: Rows | None = None) -> None:
        beta1, beta2 = self._betas
        coefficients = Coefficients(
            gradient_scale=step.gradient_scale,
            step_size=step.lr / (1 - beta1**step.number),
            variance_scale=1 / math.sqrt(1 - beta2**step.number),
            shrink=1 - step.lr * step.weight_decay,
            beta1=beta1,
            beta2=beta2,
            eps=self._eps,
        )
        if state.on_gpu:
            from megatrain.optim import adamw_gpu  # Triton comes only with CUDA builds of PyTorch

            adamw_gpu.update(state, start, stop, coefficients, step.noise_seed)
        else:
            adamw_cpu.update(state, start, stop, coefficients, step.noise_seed, rows)
