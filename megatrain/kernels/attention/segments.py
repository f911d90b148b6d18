"""Two-way attention within each segment of a line, such as the images or the windows in a vision tower."""

import torch
from torch import Tensor
from torch.nn import functional
from torch.nn.attention.varlen import varlen_attn

from megatrain.kernels.attention.packed import has_flash


def segment_attention(
    query: Tensor, key: Tensor, value: Tensor, bounds: Tensor, longest: int, scale: float | None, dropout: float
) -> Tensor:
    """All are (tokens, heads, size). `bounds` holds the offsets at which segments start and end."""
    if dropout or not _has_flash(value.device, value.dtype, value.shape[2]):
        return _by_length(query, key, value, bounds, scale, dropout)
    query, key, value = (part.to(value.dtype).contiguous() for part in (query, key, value))
    output = varlen_attn(query, key, value, bounds.int(), bounds.int(), longest, longest, scale=scale)
    assert isinstance(output, Tensor)
    return output


@torch.compiler.assume_constant_result  # or asking for the card's generation would split a block's graph
def _has_flash(device: torch.device, dtype: torch.dtype, head_size: int) -> bool:
    return has_flash(device, dtype, head_size, None)


@torch.compiler.disable  # the calls depend on the values in `bounds`
def _by_length(
    query: Tensor, key: Tensor, value: Tensor, bounds: Tensor, scale: float | None, dropout: float
) -> Tensor:
    """Segments of one length share a call, since a line may have hundreds of windows."""
    starts, lengths = bounds[:-1].long(), bounds.diff()
    places, outputs = [], []
    for length in lengths.unique().tolist():
        own = starts[lengths == length, None] + torch.arange(length, device=bounds.device)  # (segments, length)
        queries, keys, values = (_gathered(part, own) for part in (query, key, value))
        output = functional.scaled_dot_product_attention(queries, keys, values, dropout_p=dropout, scale=scale)
        places.append(own.flatten())
        outputs.append(output.transpose(1, 2).flatten(0, 1))
    return torch.cat(outputs).index_select(0, torch.cat(places).argsort())


def _gathered(part: Tensor, places: Tensor) -> Tensor:
    """(segments, heads, length, size)"""
    return part.index_select(0, places.flatten()).unflatten(0, places.shape).transpose(1, 2)
