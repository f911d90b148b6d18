"""Attention in plain PyTorch, a block of queries at a time, for the cases that no fused kernel takes.

Tensors are (tokens, heads, size). `lse` is the log-sum-exp of each query's scores, as (heads, tokens).
"""

from collections.abc import Iterator
from itertools import pairwise
from typing import NamedTuple

import torch
from torch import Tensor

_BLOCK_SCORES = 2**24  # the most scores that exist at once


class Rule(NamedTuple):
    longest: int  # the longest row, in tokens
    scale: float
    window: int  # how many tokens a query sees, its own included; 0 for all
    cap: float  # the scores' soft cap; 0 for none
    dropout: float


class Block(NamedTuple):
    queries: slice
    keys: slice
    scores: Tensor  # (key heads, query heads for each, queries, keys), with -inf where a key is not seen
    kept: Tensor | float  # dropout's factor for each weight


def blocks_of(
    query: Tensor, key: Tensor, seed: Tensor, bounds: Tensor, key_bounds: Tensor, rule: Rule
) -> Iterator[Block]:
    generator = torch.Generator(query.device).manual_seed(int(seed[0]))
    for (query_start, query_end), (start, end) in zip(
        pairwise(bounds.tolist()), pairwise(key_bounds.tolist()), strict=True
    ):
        count = max(16, _BLOCK_SCORES // (query.shape[1] * (end - start)))
        for first_query in range(query_start, query_end, count):
            queries = slice(first_query, min(first_query + count, query_end))
            first, stop = queries.start + end - query_end, queries.stop + end - query_end  # their places among the keys
            keys = slice(max(start, first - rule.window + 1) if rule.window else start, stop)
            scores = _grouped(query[queries], key) @ _grouped(key[keys], key).mT * rule.scale
            if rule.cap:
                scores = (scores / rule.cap).tanh() * rule.cap
            places = torch.arange(keys.start, keys.stop, device=query.device)
            behind = places[first - keys.start :, None] - places
            scores.masked_fill_((behind < 0) | (behind >= (rule.window or end)), -torch.inf)
            kept: Tensor | float = 1.0
            if rule.dropout:
                kept = torch.empty_like(scores).bernoulli_(1 - rule.dropout, generator=generator) / (1 - rule.dropout)
            yield Block(queries, keys, scores, kept)


def forward_in_blocks(query: Tensor, key: Tensor, value: Tensor, blocks: Iterator[Block]) -> tuple[Tensor, Tensor]:
    output = query.new_empty((*query.shape[:2], value.shape[2]))
    lse = query.new_empty((query.shape[1], query.shape[0]), dtype=torch.float32)
    for queries, keys, scores, kept in blocks:
        lse[:, queries] = scores.logsumexp(dim=-1).flatten(0, 1)
        output[queries] = _by_token(scores.softmax(dim=-1) * kept @ _grouped(value[keys], key))
    return output, lse


def backward_in_blocks(
    gradient: Tensor,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    output: Tensor,
    lse: Tensor,
    blocks: Iterator[Block],
    rule: Rule,
) -> tuple[Tensor, Tensor, Tensor]:
    query_grad = query.new_empty(query.shape)
    key_grad, value_grad = (tensor.new_zeros(tensor.shape, dtype=torch.float32) for tensor in (key, value))
    for queries, keys, scores, kept in blocks:
        weights = (scores - lse[:, queries].reshape(*scores.shape[:3], 1)).exp()
        incoming = _grouped(gradient[queries], key)
        through_output = (incoming * _grouped(output[queries], key)).sum(dim=-1, keepdim=True)
        scores_grad = weights * (incoming @ _grouped(value[keys], key).mT * kept - through_output) * rule.scale
        if rule.cap:
            scores_grad *= 1 - (scores.clamp(min=-rule.cap) / rule.cap).square()
        query_grad[queries] = _by_token(scores_grad @ _grouped(key[keys], key))
        key_grad[keys] += _by_token((scores_grad.mT @ _grouped(query[queries], key)).sum(dim=1, keepdim=True))
        value_grad[keys] += _by_token(((weights * kept).mT @ incoming).sum(dim=1, keepdim=True))
    return query_grad, key_grad.to(key.dtype), value_grad.to(value.dtype)


def _grouped(tensor: Tensor, key: Tensor) -> Tensor:
    """From (tokens, heads, size) to (key heads, heads for each, tokens, size), in fp32."""
    return tensor.float().transpose(0, 1).unflatten(0, (key.shape[1], -1))


def _by_token(grouped: Tensor) -> Tensor:
    return grouped.flatten(0, 1).transpose(0, 1)
