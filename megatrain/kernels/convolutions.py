"""A hybrid's short convolution along a row, in a form that the compiler can fuse with its neighbours.

PyTorch's own kernel needs channels first, so a layer would transpose its widest activation there and back.
"""

from typing import Any

import torch
from torch import Tensor
from torch.nn import functional
from torch.overrides import TorchFunctionMode

_MOST_TAPS = 8


class FusibleConvolutions(TorchFunctionMode):
    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        return (_conv1d if func is torch.conv1d else func)(*args, **(kwargs or {}))


def _conv1d(
    input: Tensor,
    weight: Tensor,
    bias: Tensor | None = None,
    stride: Any = 1,
    padding: Any = 0,
    dilation: Any = 1,
    groups: int = 1,
) -> Tensor:
    """Where each channel has a few taps of its own, a sum of shifted copies."""
    channels, _, taps = weight.shape
    is_dense = stride in (1, (1,)) and dilation in (1, (1,)) and not isinstance(padding, str)
    if not (is_dense and input.ndim == 3 and groups == channels == input.shape[1] and taps <= _MOST_TAPS):
        return torch.conv1d(input, weight, bias, stride, padding, dilation, groups)
    side = padding if isinstance(padding, int) else padding[0]
    padded = functional.pad(input.transpose(1, 2).float(), (0, 0, side, side))
    length = padded.shape[1] - taps + 1
    total = padded[:, :length] * weight[:, 0, 0]
    for tap in range(1, taps):
        total = total + padded[:, tap : tap + length] * weight[:, 0, tap]
    return (total if bias is None else total + bias).to(input.dtype).transpose(1, 2)
