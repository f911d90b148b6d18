"""The fastest attention for packed rows and for trees of shared prefixes, where it applies.

A token is seen by itself and by the tokens after it, up to its `reach`. That describes rows which lie end to end, and
also a tree in depth-first order. Tensors have the shapes of `packed`.
"""

import torch
from torch import Tensor

from megatrain.hardware.devices import has_triton
from megatrain.kernels.attention.blocks import Rule

_MOST_TOKENS = 2**18  # the lists of blocks grow with their square


def applies(query: Tensor, value: Tensor, rule: Rule) -> bool:
    """Only Hopper has products that PyTorch's flash kernel does not use, and that Triton does."""
    if not (query.is_cuda and query.dtype == torch.bfloat16 and has_triton()):
        return False
    is_plain = not (rule.cap or rule.dropout or 0 < rule.window < rule.longest)
    has_size = query.shape[2] == value.shape[2] in (64, 128) and len(query) <= _MOST_TOKENS
    return is_plain and has_size and torch.cuda.get_device_capability(query.device)[0] == 9


def reach_of_rows(bounds: Tensor, tokens: int) -> Tensor:
    return bounds[
        torch.searchsorted(bounds, torch.arange(tokens, dtype=bounds.dtype, device=bounds.device), right=True)
    ]


def forward(query: Tensor, key: Tensor, value: Tensor, reach: Tensor, scale: float) -> tuple[Tensor, Tensor]:
    """The output, and the log-sum-exp of each query's scores."""
    from megatrain.kernels.attention import line_gpu

    return line_gpu.forward(query.contiguous(), key.contiguous(), value.contiguous(), reach, scale)


def backward(
    gradient: Tensor,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    output: Tensor,
    lse: Tensor,
    reach: Tensor,
    scale: float,
) -> tuple[Tensor, Tensor, Tensor]:
    """The gradients of the queries, the keys and the values."""
    from megatrain.kernels.attention import line_gpu

    gradient, query, key, value = (tensor.contiguous() for tensor in (gradient, query, key, value))
    return line_gpu.backward(gradient, query, key, value, output, lse, reach, scale)
