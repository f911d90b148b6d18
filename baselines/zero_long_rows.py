"""DeepSpeed's own remedies for rows that would not fit the GPU."""

import math
from collections.abc import Callable
from contextlib import AbstractContextManager, nullcontext
from functools import partial
from typing import Any

from deepspeed.runtime.activation_checkpointing.offload_activations import CheckpointHiddenStatesOffload
from deepspeed.runtime.sequence_parallel.ulysses_sp import TiledMLP
from torch import Tensor, nn


def offloading_inputs(wanted: bool) -> AbstractContextManager[Any]:
    """Wrap a forward and a backward pass in this to keep each layer's saved input in host memory."""
    return CheckpointHiddenStatesOffload() if wanted else nullcontext()


def tile_mlps(layers: list[Any], tokens: int) -> None:
    for mlp in (layer.mlp for layer in layers):
        mlp.forward = partial(_tiled, mlp, mlp.forward, tokens)


def _tiled(mlp: nn.Module, forward: Callable[[Tensor], Tensor], tokens: int, hidden: Tensor) -> Tensor:
    flat = hidden.flatten(0, -2)
    tiles = len(flat.chunk(math.ceil(len(flat) / tokens)))
    return TiledMLP.apply(lambda _, tile: forward(tile), mlp, flat, tiles, list(mlp.parameters())).view_as(hidden)
