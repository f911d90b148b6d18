"""Causal attention over rows that lie end to end, with windows, caps and sinks, and without a mask in memory.

Tensors are (tokens, heads, size), and `bounds` holds the offsets at which rows start and end. The compiler sees one
opaque operator. It runs PyTorch's flash kernel where that applies, and else goes through blocks of queries.
"""

from collections.abc import Iterator
from itertools import pairwise
from typing import Any, NamedTuple

import torch
from torch import Tensor

_BLOCK_SCORES = 2**24  # that exist at once outside the flash kernel


class _Rule(NamedTuple):
    longest: int  # no row is longer
    scale: float
    window: int  # a token sees this many, itself included; 0 for all
    cap: float  # on the scores; 0 for none
    dropout: float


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
    rule = _Rule(longest, scale, window, cap, dropout)
    if _flash_applies(query, value, rule):
        output, totals, seed, *_ = torch.ops.aten._flash_attention_forward(
            query, key, value, bounds, bounds, longest, longest, dropout, True, False, **_flash_options(rule)
        )
        seed = seed.view(torch.int64)
    else:
        output, totals, seed = _forward_in_blocks(query, key, value, bounds, rule)
    if sinks is not None:
        # A sink is one more score, whose value is zero. It only raises the softmax's denominator.
        with_sinks = torch.logaddexp(totals, sinks.float()[:, None])
        output.mul_((totals - with_sinks).exp().T[..., None])
        totals = with_sinks
    return output.contiguous(), totals.contiguous(), seed


@torch.library.custom_op("megatrain::row_attention_backward", mutates_args=())
def _gradients(
    gradient: Tensor,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    output: Tensor,
    totals: Tensor,
    seed: Tensor,
    bounds: Tensor,
    longest: int,
    scale: float,
    window: int,
    cap: float,
    dropout: float,
) -> tuple[Tensor, Tensor, Tensor]:
    """Weights are rebuilt from `totals`, so sinks are accounted for without being seen here."""
    rule = _Rule(longest, scale, window, cap, dropout)
    tensors = (gradient.contiguous(), query, key, value, output, totals)
    if not _flash_applies(query, value, rule):
        return _backward_in_blocks(*tensors, seed, bounds, rule)
    state = (seed.view(torch.uint64), torch.empty(0, device=query.device))
    of_query, of_key, of_value = torch.ops.aten._flash_attention_backward(
        *tensors, bounds, bounds, longest, longest, dropout, True, *state, **_flash_options(rule)
    )
    return of_query.contiguous(), of_key.contiguous(), of_value.contiguous()


@row_attention.register_fake
def _(query: Tensor, key: Tensor, value: Tensor, *_: Any) -> tuple[Tensor, Tensor, Tensor]:
    tokens, heads, _size = query.shape
    totals, seed = query.new_empty((heads, tokens), dtype=torch.float32), query.new_empty(2, dtype=torch.int64)
    return query.new_empty((tokens, heads, value.shape[2])), totals, seed


@_gradients.register_fake
def _(gradient: Tensor, query: Tensor, key: Tensor, value: Tensor, *_: Any) -> tuple[Tensor, Tensor, Tensor]:
    return query.new_empty(query.shape), key.new_empty(key.shape), value.new_empty(value.shape)


def _save(ctx: Any, inputs: tuple[Any, ...], output: tuple[Tensor, ...]) -> None:
    query, key, value, sinks, bounds, *ctx.rule = inputs
    ctx.save_for_backward(query, key, value, *output, bounds, sinks)


def _backward(context: Any, gradient: Tensor, *_: Tensor) -> tuple[Tensor | None, ...]:
    *saved, sinks = context.saved_tensors
    of_sinks = None
    if sinks is not None:
        output, totals = saved[3:5]
        through_output = (gradient.float() * output).sum(dim=-1).T
        of_sinks = -((sinks.float()[:, None] - totals).exp() * through_output).sum(dim=1).to(sinks.dtype)
    return *_gradients(gradient, *saved, *context.rule), of_sinks, *[None] * 6


row_attention.register_autograd(_backward, setup_context=_save)


def _flash_applies(query: Tensor, value: Tensor, rule: _Rule) -> bool:
    size = query.shape[2]
    fits = query.dtype == torch.bfloat16 and size == value.shape[2] and size % 8 == 0 and size <= 256 and not rule.cap
    return fits and query.is_cuda and torch.cuda.get_device_capability(query.device) >= (8, 0)


def _flash_options(rule: _Rule) -> dict[str, Any]:
    return {"scale": rule.scale, "window_size_left": rule.window - 1, "window_size_right": 0}


class _Block(NamedTuple):
    queries: slice
    keys: slice
    scores: Tensor  # (key heads, queries for each, queries, keys), and -inf where a key is not seen
    kept: Tensor | float  # dropout's factor for each weight


def _blocks(query: Tensor, key: Tensor, seed: Tensor, bounds: Tensor, rule: _Rule) -> Iterator[_Block]:
    generator = torch.Generator(query.device).manual_seed(int(seed[0]))
    for start, end in pairwise(bounds.tolist()):
        count = max(16, _BLOCK_SCORES // (query.shape[1] * (end - start)))
        for first in range(start, end, count):
            queries = slice(first, min(first + count, end))
            keys = slice(max(start, first - rule.window + 1) if rule.window else start, queries.stop)
            scores = _grouped(query[queries], key) @ _grouped(key[keys], key).mT * rule.scale
            if rule.cap:
                scores = (scores / rule.cap).tanh() * rule.cap
            places = torch.arange(keys.start, keys.stop, device=query.device)
            behind = places[first - keys.start :, None] - places
            scores.masked_fill_((behind < 0) | (behind >= (rule.window or end)), -torch.inf)
            kept: Tensor | float = 1.0
            if rule.dropout:
                kept = torch.empty_like(scores).bernoulli_(1 - rule.dropout, generator=generator) / (1 - rule.dropout)
            yield _Block(queries, keys, scores, kept)


def _forward_in_blocks(
    query: Tensor, key: Tensor, value: Tensor, bounds: Tensor, rule: _Rule
) -> tuple[Tensor, Tensor, Tensor]:
    output = query.new_empty((*query.shape[:2], value.shape[2]))
    totals = query.new_empty((query.shape[1], query.shape[0]), dtype=torch.float32)
    seed = torch.randint(2**62, (2,), device=query.device) if rule.dropout else bounds.new_zeros(2, dtype=torch.int64)
    for queries, keys, scores, kept in _blocks(query, key, seed, bounds, rule):
        totals[:, queries] = scores.logsumexp(dim=-1).flatten(0, 1)
        output[queries] = _by_token(scores.softmax(dim=-1) * kept @ _grouped(value[keys], key))
    return output, totals, seed


def _backward_in_blocks(
    gradient: Tensor,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    output: Tensor,
    totals: Tensor,
    seed: Tensor,
    bounds: Tensor,
    rule: _Rule,
) -> tuple[Tensor, Tensor, Tensor]:
    of_query = query.new_empty(query.shape)
    of_key, of_value = (tensor.new_zeros(tensor.shape, dtype=torch.float32) for tensor in (key, value))
    for queries, keys, scores, kept in _blocks(query, key, seed, bounds, rule):
        weights = (scores - totals[:, queries].reshape(*scores.shape[:3], 1)).exp()
        incoming = _grouped(gradient[queries], key)
        through_output = (incoming * _grouped(output[queries], key)).sum(dim=-1, keepdim=True)
        of_scores = weights * (incoming @ _grouped(value[keys], key).mT * kept - through_output) * rule.scale
        if rule.cap:
            of_scores *= 1 - (scores.clamp(min=-rule.cap) / rule.cap).square()
        of_query[queries] = _by_token(of_scores @ _grouped(key[keys], key))
        of_key[keys] += _by_token((of_scores.mT @ _grouped(query[queries], key)).sum(dim=1, keepdim=True))
        of_value[keys] += _by_token(((weights * kept).mT @ incoming).sum(dim=1, keepdim=True))
    return of_query, of_key.to(key.dtype), of_value.to(value.dtype)


def _grouped(tensor: Tensor, key: Tensor) -> Tensor:
    """In fp32, as (key heads, heads for each, tokens, size)."""
    return tensor.float().transpose(0, 1).unflatten(0, (key.shape[1], -1))


def _by_token(grouped: Tensor) -> Tensor:
    return grouped.flatten(0, 1).transpose(0, 1)
