"""Two-way attention within each segment of a line, such as the images or the windows in a vision tower."""

import torch
from torch import Tensor
from torch.nn import functional


def segment_attention(
    query: Tensor, key: Tensor, value: Tensor, bounds: Tensor, scale: float | None, dropout: float
) -> Tensor:
    """All are (tokens, heads, size). Segments of one length share a call, since a line may have hundreds of windows."""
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
