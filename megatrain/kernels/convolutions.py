"""Faster forms of convolutions.

A hybrid's short convolution along a row becomes one that the compiler can fuse with its neighbours. PyTorch's own
kernel needs channels first, so a layer would transpose its widest activation there and back.
"""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional
from torch.overrides import TorchFunctionMode

_MOST_TAPS = 8


class FusibleConvolutions(TorchFunctionMode):
    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        return (_conv1d if func is torch.conv1d else func)(*args, **(kwargs or {}))


def causal_convolution(line: Tensor, weight: Tensor, bias: Tensor | None, row_numbers: Tensor | None) -> Tensor:
    """A sum of shifted copies. In a packed line, a tap counts only if it falls in its token's own row.

    The shapes are [rows, channels, tokens], [channels, taps], [channels] and [1, tokens].
    """
    length, reach = line.shape[2], weight.shape[1] - 1
    padded = functional.pad(line.transpose(1, 2).float(), (0, 0, reach, 0))
    total = padded[:, reach:] * weight[:, reach]
    for tap in range(reach):
        shifted = padded[:, tap : tap + length]
        if row_numbers is not None:
            in_row = functional.pad(row_numbers, (reach, 0))[:, tap : tap + length] == row_numbers
            shifted = torch.where(in_row[..., None], shifted, 0)
        total = total + shifted * weight[:, tap]
    return (total if bias is None else total + bias).to(line.dtype).transpose(1, 2)


def convolve_apart(convolve: Callable[[Tensor], Tensor], line: Tensor, row_numbers: Tensor, gap: int) -> Tensor:
    """Without the compiler, masking each tap is slow. So `gap` zeros go between the rows, and `convolve` runs once."""
    _, channels, length = line.shape
    places = torch.arange(length, device=line.device) + row_numbers[0] * gap
    spaced = line.new_zeros((1, int(places[-1]) + 1, channels)).index_copy_(1, places, line.transpose(1, 2))
    return convolve(spaced.transpose(1, 2)).transpose(1, 2).index_select(1, places).transpose(1, 2)


def convolve_patches(convolution: nn.Conv3d, patches: Tensor) -> Tensor:
    """Where a patch is just as large as the kernel, it is a matrix product. cuDNN would use no tensor cores for it."""
    weight = convolution.weight
    if patches.shape[1:] != weight.shape[1:] or any(convolution.padding):
        return nn.Conv3d.forward(convolution, patches)
    return functional.linear(patches.flatten(1), weight.flatten(1), convolution.bias)[..., None, None, None]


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
