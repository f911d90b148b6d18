"""Adafactor, as `torch.optim.Adafactor` computes it with its default constants.

It keeps the mean square of the gradient for each row and each column of a matrix, and no momentum. The learning rate is
relative to a tensor's own size. Every tensor is taken as a stack of matrices, and a vector as one matrix of one row.
"""

import math
from functools import partial

import torch

from megatrain.hardware.devices import has_triton
from megatrain.kernels.optimizers.adafactor_blocks import LEAST_VARIANCE, BlockPasses, Passes
from megatrain.kernels.optimizers.arguments import Rows, Step
from megatrain.model.seeds import seed_at
from megatrain.state.buffers import WHOLE_TENSOR_BLOCK
from megatrain.state.unit_state import UnitState

_DECAY_POWER = -0.8
_LEAST_SCALE = 1e-3  # a tensor counts as at least this large, so that one which starts at zero can move


class Adafactor:
    arrays = ()
    whole_tensors = True

    def statistics(self, shape: torch.Size) -> dict[str, tuple[int, ...]]:
        if len(shape) < 2:
            return {"variance": (shape.numel(),)}
        return {"row_variance": (*shape[:-1], 1), "column_variance": (*shape[:-2], 1, shape[-1])}

    def update(self, state: UnitState, start: int, stop: int, step: Step, rows: Rows | None = None) -> None:
        statistics, forgetting = state.statistics[start], step.number**_DECAY_POWER
        is_vector = "variance" in statistics
        columns = statistics["variance" if is_vector else "column_variance"]
        columns = columns.view(-1, 1, columns.shape[-1])
        count, _, width = columns.shape
        height = (stop - start) // columns.numel()
        passes = _passes_for(state, start, (count, height, width), step)

        row_squares, column_squares, weight_squares = passes.square_sums()
        columns.lerp_(column_squares / height, forgetting)
        if is_vector:
            shares = torch.ones_like(row_squares)
        else:
            variances = statistics["row_variance"].view(count, height, 1).lerp_(row_squares / width, forgetting)
            shares = variances / variances.mean(dim=1, keepdim=True).clamp(min=LEAST_VARIANCE)
        squares = torch.stack([weight_squares, passes.direction_square_sum(shares, columns)])
        scale, length = squares.sqrt().float() / math.sqrt(stop - start)
        rate = scale.clamp(min=_LEAST_SCALE) * min(step.lr, step.number**-0.5) / length.clamp(min=1)
        passes.descend(shares, columns, rate)


def _passes_for(state: UnitState, start: int, shape: tuple[int, int, int], step: Step) -> Passes:
    if not (state.on_gpu and has_triton()):
        return BlockPasses(state, start, shape, step, WHOLE_TENSOR_BLOCK, partial(seed_at, step.noise_seed))
    from megatrain.kernels.optimizers.adafactor_gpu import FusedPasses  # Triton comes only with CUDA builds

    return FusedPasses(state, start, shape, step)
