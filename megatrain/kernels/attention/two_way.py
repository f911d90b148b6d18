"""Attention in which some blocks of tokens, such as an image's, also see the later tokens of their own block."""

from collections.abc import Sequence

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional

from megatrain.batch import Tokens


def describe_blocks(rows: Sequence[Tokens], length: int, device: torch.device) -> list[Tensor]:
    """Each of `rows` says where a row's tokens lie in the line, up to the end of a block of that `length`."""
    ends = np.array([len(row) for row in rows])
    keys = np.stack([np.pad(row, (0, -ends.max() % 16 + ends.max() - len(row))) for row in rows])  # kernels want 16s
    positions = ends[:, None] + np.arange(-length, 0)
    blocks = [torch.from_numpy(array).to(device) for array in (keys, positions)]
    for tensor, axis in ((blocks[0], 0), (blocks[0], 1), (blocks[1], 0)):  # or rows of one shape would compile anew
        torch._dynamo.maybe_mark_dynamic(tensor, axis)
    return blocks


def with_two_way_blocks(
    causal: Tensor,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    blocks: list[Tensor],
    scale: float | None,
    window: int,
    dropout: float,
) -> Tensor:
    """The `causal` attention's output, with that of the blocks' tokens computed anew. All are (tokens, heads, size)."""
    keys, positions = blocks  # (blocks, keys) places in the line, and (blocks, length) positions in the row
    queries, groups = keys.gather(1, positions), query.shape[1] // key.shape[1]
    key_positions = torch.arange(keys.shape[1], device=keys.device)
    visible = (key_positions <= positions[:, -1:, None]).expand(-1, positions.shape[1], -1)
    if window:
        visible = visible & (key_positions > positions[..., None] - window)
    # Heads that share their keys become further queries, since the fused kernel that takes a mask knows no groups.
    grouped = query[queries].unflatten(2, (-1, groups)).permute(0, 2, 3, 1, 4).flatten(2, 3)
    output = functional.scaled_dot_product_attention(
        grouped,  # (blocks, key heads, groups * length, size)
        key[keys].transpose(1, 2),
        value[keys].transpose(1, 2),
        visible.repeat(1, groups, 1)[:, None],
        dropout,
        scale=scale,
    )
    return causal.index_put((queries,), output.unflatten(2, (groups, -1)).permute(0, 3, 1, 2, 4).flatten(2, 3))
