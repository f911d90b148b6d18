"""Causal attention over rows that lie end to end, with windows, caps and sinks, and without a mask in memory.

Tensors are (tokens, heads, size), and `bounds` holds the offsets at which rows start and end. `lse` is the log-sum-exp
of each query's scores, as (heads, tokens) in fp32, and `sinks` is (heads,).

The compiler sees one opaque operator. It runs the first of these that applies: the line kernel, PyTorch's flash
kernel, or a loop over blocks of queries.
"""

from typing import Any

import torch
from torch import Tensor

from megatrain.kernels.attention import line
from megatrain.kernels.attention.blocks import Rule, backward_in_blocks, blocks_of, forward_in_blocks


@torch.library.custom_op("megatrain::row_attention", mutates_args=(), tags=(torch.Tag.nondeterministic_seeded,))
def row_attention(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    sinks: Tensor | None,
    bounds: Tensor,
    longest: int,
    scale: float,
    window: int,
    cap: float,
    dropout: float,
) -> tuple[Tensor, Tensor, Tensor]:
    """The output, each head's log-sum-exp of scores for each token, and the seed of the dropout masks."""
    rule = Rule(longest, scale, window, cap, dropout)
    if not line.applies(query, value, rule):
        return attend(query, key, value, sinks, bounds, bounds, rule)
    output, lse = line.forward(query, key, value, line.reach_of_rows(bounds, len(query)), scale)
    return output, add_sinks(output, lse, sinks), query.new_zeros(2, dtype=torch.int64)


@torch.library.custom_op("megatrain::row_attention_backward", mutates_args=())
def _gradients(
    gradient: Tensor,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    output: Tensor,
    lse: Tensor,
    seed: Tensor,
    bounds: Tensor,
    longest: int,
    scale: float,
    window: int,
    cap: float,
    dropout: float,
) -> tuple[Tensor, Tensor, Tensor]:
    rule = Rule(longest, scale, window, cap, dropout)
    if not line.applies(query, value, rule):
        return attend_backward(gradient, query, key, value, output, lse, seed, bounds, bounds, rule)
    return line.backward(gradient, query, key, value, output, lse, line.reach_of_rows(bounds, len(query)), scale)


def empty_results(query: Tensor, key: Tensor, value: Tensor, *_: Any) -> tuple[Tensor, Tensor, Tensor]:
    """Empty tensors with the results' shapes and types, for the compiler."""
    tokens, heads, _size = query.shape
    lse, seed = query.new_empty((heads, tokens), dtype=torch.float32), query.new_empty(2, dtype=torch.int64)
    return query.new_empty((tokens, heads, value.shape[2])), lse, seed


@_gradients.register_fake
def _(gradient: Tensor, query: Tensor, key: Tensor, value: Tensor, *_: Any) -> tuple[Tensor, Tensor, Tensor]:
    return query.new_empty(query.shape), key.new_empty(key.shape), value.new_empty(value.shape)


def _save(ctx: Any, inputs: tuple[Any, ...], output: tuple[Tensor, ...]) -> None:
    query, key, value, sinks, bounds, *ctx.rule = inputs
    ctx.save_for_backward(query, key, value, *output, bounds, sinks)


def _backward(context: Any, gradient: Tensor, *_: Tensor) -> tuple[Tensor | None, ...]:
    *saved, sinks = context.saved_tensors
    sinks_grad = sink_gradient(gradient, saved[3], saved[4], sinks)
    return *_gradients(gradient, *saved, *context.rule), sinks_grad, *[None] * 6


row_attention.register_fake(empty_results)
row_attention.register_autograd(_backward, setup_context=_save)


def attend(
    query: Tensor, key: Tensor, value: Tensor, sinks: Tensor | None, bounds: Tensor, key_bounds: Tensor, rule: Rule
) -> tuple[Tensor, Tensor, Tensor]:
    """Where a row has fewer queries than keys, the queries are those of its last tokens."""
    if _flash_applies(query, value, rule):
        rows = (bounds, key_bounds, min(rule.longest, len(query)), rule.longest)
        output, lse, seed, *_ = torch.ops.aten._flash_attention_forward(
            query, key, value, *rows, rule.dropout, True, False, **_flash_options(rule)
        )
        seed = seed.view(torch.int64)
    else:
        seed = query.new_zeros(2, dtype=torch.int64)
        if rule.dropout:
            seed.random_()
        output, lse = forward_in_blocks(query, key, value, blocks_of(query, key, seed, bounds, key_bounds, rule))
    lse = add_sinks(output, lse, sinks)
    return output.contiguous(), lse.contiguous(), seed


def attend_backward(
    gradient: Tensor,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    output: Tensor,
    lse: Tensor,
    seed: Tensor,
    bounds: Tensor,
    key_bounds: Tensor,
    rule: Rule,
) -> tuple[Tensor, Tensor, Tensor]:
    """The attention weights are rebuilt from `lse`, which already includes the sinks."""
    tensors = (gradient.contiguous(), query, key, value, output, lse)
    if not _flash_applies(query, value, rule):
        return backward_in_blocks(*tensors, blocks_of(query, key, seed, bounds, key_bounds, rule), rule)
    rows = (bounds, key_bounds, min(rule.longest, len(query)), rule.longest)
    state = (seed.view(torch.uint64), torch.empty(0, device=query.device))
    query_grad, key_grad, value_grad = torch.ops.aten._flash_attention_backward(
        *tensors, *rows, rule.dropout, True, *state, **_flash_options(rule)
    )
    return query_grad.contiguous(), key_grad.contiguous(), value_grad.contiguous()


def add_sinks(output: Tensor, lse: Tensor, sinks: Tensor | None) -> Tensor:
    """A sink is one more score, whose value is zero. Scales `output` in place, and returns `lse` with the sinks."""
    if sinks is None:
        return lse
    with_sinks = torch.logaddexp(lse, sinks.float()[:, None])
    output.mul_((lse - with_sinks).exp().T[..., None])
    return with_sinks


def sink_gradient(gradient: Tensor, output: Tensor, lse: Tensor, sinks: Tensor | None) -> Tensor | None:
    if sinks is None:
        return None
    through_output = (gradient.float() * output).sum(dim=-1).T
    return -((sinks.float()[:, None] - lse).exp() * through_output).sum(dim=1).to(sinks.dtype)


def has_flash(
    device: torch.device, dtype: torch.dtype, head_size: int, cap: float | None, dropout: float = 0.0
) -> bool:
    """Whether the flash kernel can run both passes. The limits are those of PyTorch's sdp_utils.cpp."""
    if device.type != "cuda" or dtype != torch.bfloat16 or head_size % 8 or head_size > 256 or cap:
        return False
    capability = torch.cuda.get_device_capability(device)
    has_little_shared_memory = (8, 6) <= capability <= (8, 9) or capability[0] == 12  # such as the RTX 3090 to 5090
    if has_little_shared_memory and head_size > 192 and (head_size <= 224 or dropout):
        return False
    return (8, 0) <= capability <= (12, 1)


def _flash_applies(query: Tensor, value: Tensor, rule: Rule) -> bool:
    size = query.shape[2]
    return size == value.shape[2] and has_flash(query.device, query.dtype, size, rule.cap, rule.dropout)


def _flash_options(rule: Rule) -> dict[str, Any]:
    return {"scale": rule.scale, "window_size_left": rule.window - 1, "window_size_right": 0}
