"""Which of PyTorch's kernels computes plain causal attention."""

from contextlib import AbstractContextManager, nullcontext
from typing import Any

import torch
from torch.nn.attention import SDPBackend, sdpa_kernel

_FALLBACKS = [SDPBackend.EFFICIENT_ATTENTION, SDPBackend.MATH]
_CUDNN_FIRST = [SDPBackend.CUDNN_ATTENTION, SDPBackend.FLASH_ATTENTION, *_FALLBACKS]
_FLASH_FIRST = [SDPBackend.FLASH_ATTENTION, *_FALLBACKS]


def fastest_attention(device: torch.device, fixed_shape: bool) -> AbstractContextManager[Any]:
    """cuDNN's attention is the fastest, but it builds a new kernel for every shape."""
    if device.type != "cuda":
        return nullcontext()
    return sdpa_kernel(_CUDNN_FIRST if fixed_shape else _FLASH_FIRST, set_priority=True)
