"""Causal attention of one slice of a long row, over itself and everything before it.

Tensors are (tokens, heads, size). `keys` and `values` have room for a whole row and are read up to `start`, which is a
tensor so that all slices share a compiled graph. `lse` is the log-sum-exp of the scores, as (heads, tokens).

Plain attention goes through the past in blocks of the slice's size, merged by their log-sum-exp. cuDNN is faster on
such blocks than in one call on a very long row, and no call's indices come near 32 bits.
"""

from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor

from megatrain.kernels.attention.blocks import Rule
from megatrain.kernels.attention.packed import add_sinks, attend, attend_backward, empty_results, sink_gradient

_aten = torch.ops.aten


@torch.library.custom_op("megatrain::past_attention", mutates_args=(), tags=(torch.Tag.nondeterministic_seeded,))
def past_attention(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    keys: Tensor,
    values: Tensor,
    sinks: Tensor | None,
    start: Tensor,
    known: list[Tensor],
    scale: float,
    window: int,
    cap: float,
    dropout: float,
) -> tuple[Tensor, Tensor, Tensor]:
    """Returns what `row_attention` does. `known` may hold those results from an earlier call, which saves the work."""
    if known and not dropout:  # skipping its random draws would change the masks of the dropouts that follow
        return known[0].clone(), known[1].clone(), known[2].clone()
    seen, rule = _reach(query, int(start), scale, window, cap, dropout)
    if not _goes_in_blocks(query, value, seen, rule):
        joined = (torch.cat([keys[seen], key]), torch.cat([values[seen], value]))
        return attend(query, *joined, sinks, *_bounds(query, rule), rule)
    output, lse = _block(query, key, value, True, scale)
    output = output.float()
    for block in _blocks(query, seen):
        block_output, block_lse = _block(query, keys[block], values[block], False, scale)
        share = (block_lse - lse).sigmoid().T[..., None]
        output.mul_(1 - share).addcmul_(block_output, share)
        lse = torch.logaddexp(lse, block_lse)
    lse = add_sinks(output, lse, sinks)
    return output.to(query.dtype).contiguous(), lse.contiguous(), query.new_zeros(2, dtype=torch.int64)


@torch.library.custom_op("megatrain::past_attention_backward", mutates_args=())
def _gradients(
    gradient: Tensor,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    keys: Tensor,
    values: Tensor,
    start: Tensor,
    output: Tensor,
    lse: Tensor,
    seed: Tensor,
    scale: float,
    window: int,
    cap: float,
    dropout: float,
) -> list[Tensor]:
    """Given the merged `output` and `lse`, each block's kernel yields exactly that block's part of the gradients."""
    seen, rule = _reach(query, int(start), scale, window, cap, dropout)
    gradient, keys_grad, values_grad = gradient.contiguous(), torch.zeros_like(keys), torch.zeros_like(values)
    if not _goes_in_blocks(query, value, seen, rule):
        joined = (torch.cat([keys[seen], key]), torch.cat([values[seen], value]))
        query_grad, *both = attend_backward(gradient, query, *joined, output, lse, seed, *_bounds(query, rule), rule)
        keys_grad[seen], values_grad[seen] = (part[: -len(query)] for part in both)
        return [query_grad, *(part[-len(query) :].clone() for part in both), keys_grad, values_grad]
    query_grad, key_grad, value_grad = _block_backward(gradient, query, key, value, output, lse, True, scale)
    query_grad = query_grad.float()
    for block in _blocks(query, seen):
        block_query_grad, keys_grad[block], values_grad[block] = _block_backward(
            gradient, query, keys[block], values[block], output, lse, False, scale
        )
        query_grad += block_query_grad
    return [
        query_grad.to(query.dtype).contiguous(),
        key_grad.contiguous(),
        value_grad.contiguous(),
        keys_grad,
        values_grad,
    ]


@_gradients.register_fake
def _(gradient: Tensor, *arguments: Any) -> list[Tensor]:
    return [tensor.new_empty(tensor.shape) for tensor in arguments[:5]]


def _save(ctx: Any, inputs: tuple[Any, ...], output: tuple[Tensor, ...]) -> None:
    sinks, start, known, *ctx.rule = inputs[5:]
    ctx.known = len(known)
    ctx.save_for_backward(*inputs[:5], start, *output, sinks)


def _backward(context: Any, gradient: Tensor, *_: Tensor) -> tuple[Any, ...]:
    *saved, sinks = context.saved_tensors
    sinks_grad = sink_gradient(gradient, saved[6], saved[7], sinks)
    return *_gradients(gradient, *saved, *context.rule), sinks_grad, None, [None] * context.known, *[None] * 4


past_attention.register_fake(empty_results)
past_attention.register_autograd(_backward, setup_context=_save)


def _reach(query: Tensor, start: int, scale: float, window: int, cap: float, dropout: float) -> tuple[slice, Rule]:
    first = max(0, start - window + 1) if window else 0
    return slice(first, start), Rule(start - first + len(query), scale, window, cap, dropout)


def _bounds(query: Tensor, rule: Rule) -> tuple[Tensor, Tensor]:
    query_bounds, key_bounds = torch.tensor([[0, len(query)], [0, rule.longest]], dtype=torch.int32).to(query.device)
    return query_bounds, key_bounds


def _goes_in_blocks(query: Tensor, value: Tensor, seen: slice, rule: Rule) -> bool:
    size = query.shape[2]
    if rule.window or rule.cap or rule.dropout or size != value.shape[2]:
        return False
    if not query.is_cuda:
        return True
    # cuDNN builds a kernel for each shape, which a row's shorter last slice would not repay.
    suits_cudnn = (
        query.dtype == torch.bfloat16 and size in (64, 128) and len(query) % 1024 == seen.stop % len(query) == 0
    )
    return suits_cudnn and torch.cuda.get_device_capability(query.device) >= (9, 0)


def _blocks(query: Tensor, seen: slice) -> Iterator[slice]:
    size = len(query) if query.is_cuda else max(len(query), seen.stop // 64)  # a last slice may be one token
    return (slice(first, min(first + size, seen.stop)) for first in range(0, seen.stop, size))


def _block(query: Tensor, key: Tensor, value: Tensor, causal: bool, scale: float) -> tuple[Tensor, Tensor]:
    tensors = [_by_head(tensor) for tensor in (query, key, value)]
    if query.is_cuda:
        output, lse, *_ = _aten._scaled_dot_product_cudnn_attention(*tensors, None, True, 0.0, causal, scale=scale)
    else:
        output, lse = _aten._scaled_dot_product_flash_attention_for_cpu(*tensors, 0.0, causal, scale=scale)
    return output[0].transpose(0, 1), lse.reshape(-1, len(query))


def _block_backward(
    gradient: Tensor,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    output: Tensor,
    lse: Tensor,
    causal: bool,
    scale: float,
) -> list[Tensor]:
    tensors = [_by_head(tensor) for tensor in (gradient, query, key, value, output)]
    if query.is_cuda:
        no_dropout = [query.new_zeros((), dtype=torch.int64)] * 2
        parts = _aten._scaled_dot_product_cudnn_attention_backward(
            *tensors,
            lse[None, ..., None],
            *no_dropout,
            None,
            None,
            None,
            len(query),
            len(key),
            0.0,
            causal,
            scale=scale,
        )
    else:
        parts = _aten._scaled_dot_product_flash_attention_for_cpu_backward(
            *tensors, lse[None], 0.0, causal, scale=scale
        )
    return [part[0].transpose(0, 1) for part in parts]


def _by_head(tensor: Tensor) -> Tensor:
    return tensor[None].transpose(1, 2)
