"""AdamW, as `torch.optim.AdamW` computes it."""

import math

import torch

from megatrain.kernels.optimizers import adamw_cpu, int8
from megatrain.kernels.optimizers.adamw_cpu import Coefficients
from megatrain.kernels.optimizers.arguments import Rows, Step
from megatrain.settings import BETAS, EPSILON
from megatrain.state.layout import Array, Role
from megatrain.state.unit_state import UnitState

_FP32_MOMENTS = (Array("mean", "fp32", Role.OPTIMIZER), Array("variance", "fp32", Role.OPTIMIZER))
_INT8_MOMENTS = (
    *(Array(name, "uint8", Role.OPTIMIZER) for name in int8.CODES),
    *(Array(name, "int16", Role.OPTIMIZER, int8.GROUP) for name in int8.BASES),
)


class AdamW:
    whole_tensors = False

    def __init__(self, moments: str = "fp32", betas: tuple[float, float] = BETAS, eps: float = EPSILON) -> None:
        self._betas, self._eps = betas, eps
        self.arrays = _INT8_MOMENTS if moments == "int8" else _FP32_MOMENTS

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
            from megatrain.kernels.optimizers import adamw_gpu  # Triton comes only with CUDA builds of PyTorch

            adamw_gpu.update(state, start, stop, coefficients, step.noise_seed)
        else:
            adamw_cpu.update(state, start, stop, coefficients, step.noise_seed, rows)
