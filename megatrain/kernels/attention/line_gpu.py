"""The kernels of `line`, in Triton. All tensors are contiguous.

The line is cut into even blocks, whatever its rows are, and only blocks that see each other in part are masked.
No sum is atomic, so results do not vary.
"""

import math
from typing import Any

import torch
import triton
import triton.language as tl
from torch import Tensor
from triton.tools.tensor_descriptor import TensorDescriptor

# Two programs of this size share a multiprocessor, so one's products run beside the other's exponentials.
_BLOCK, _WARPS, _STAGES = tl.constexpr(64), 4, 2
_LOG2_E = tl.constexpr(math.log2(math.e))


def forward(query: Tensor, key: Tensor, value: Tensor, reach: Tensor, scale: float) -> tuple[Tensor, Tensor]:
    output, lse = torch.empty_like(query), query.new_empty(query.shape[1::-1], dtype=torch.float32)
    _launch(_forward, [query, output, key, value], [lse, _list_keys(reach), reach, scale])
    return output, lse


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
    of_query, deltas = torch.empty_like(query), torch.empty_like(lse)
    rest = [lse, deltas, _list_keys(reach), reach, scale]
    _launch(_for_queries, [query, gradient, output, of_query, key, value], rest)
    # Each query head has programs of its own, or a long shared prefix would leave most of the GPU idle.
    both = query.new_empty((2, *query.shape))
    _launch(_for_keys, [query, gradient, key, value, *both], [lse, deltas, reach, scale])
    of_key, of_value = (each.unflatten(1, (key.shape[1], -1)).sum(dim=2) for each in both)
    return of_query, of_key, of_value


def _launch(kernel: Any, tensors: list[Tensor], rest: list[Any]) -> None:
    """One program for each query head and each block of tokens. The first of the `tensors` is the queries."""
    tokens, heads, size = tensors[0].shape
    in_blocks = [TensorDescriptor.from_tensor(tensor.view(tokens, -1), [_BLOCK.value, size]) for tensor in tensors]
    group = heads // min(tensor.shape[1] for tensor in tensors)  # of query heads that share a key head
    kernel[(heads * triton.cdiv(tokens, _BLOCK.value),)](
        *in_blocks, *rest, tokens, heads, group, size, num_warps=_WARPS, num_stages=_STAGES
    )


def _list_keys(reach: Tensor) -> Tensor:
    """For each block of queries: how many blocks of keys it sees whole, how many at all, and then their starts."""
    blocks = triton.cdiv(len(reach), _BLOCK.value)
    lists = reach.new_empty((blocks, 2 + blocks))
    _list[(blocks,)](lists, reach, len(reach))
    return lists


@triton.jit(do_not_specialize=["tokens"])
def _list(lists: tl.tensor, reach: tl.tensor, tokens: tl.tensor) -> None:
    own, first = _own_list(lists, tl.program_id(0), tokens), tl.program_id(0) * _BLOCK
    end, count = tl.minimum(first + _BLOCK, tokens), 0
    for in_part in tl.static_range(2):
        for chunk in range(0, end, 32 * _BLOCK):
            starts = chunk + tl.arange(0, 32) * _BLOCK
            places = starts[:, None] + tl.arange(0, _BLOCK)[None, :]
            reaches = tl.load(reach + places, places < end, 0)
            is_whole = (tl.min(reaches, 1) >= end) & (starts + _BLOCK <= first)
            listed = ((tl.max(reaches, 1) > first) & ~is_whole if in_part else is_whole).to(tl.int32)
            tl.store(own + 1 + count + tl.cumsum(listed), starts, listed > 0)
            count += tl.sum(listed)
        tl.store(own + in_part, count)


@triton.jit
def _own_list(lists: tl.tensor, block: tl.tensor, tokens: tl.tensor) -> tl.tensor:
    return lists + block * (2 + tl.cdiv(tokens, _BLOCK))


@triton.jit
def _last_first(HEADS: tl.constexpr) -> tuple[tl.tensor, tl.tensor]:
    """This program's head and block. Later queries see more keys, and should not run alone at the end."""
    return tl.program_id(0) % HEADS, (tl.num_programs(0) - 1 - tl.program_id(0)) // HEADS


@triton.jit
def _visible(queries: tl.tensor, start: tl.tensor, reach: tl.tensor, tokens: tl.tensor) -> tl.tensor:
    keys = start + tl.arange(0, _BLOCK)
    return (keys[None, :] <= queries[:, None]) & (queries[:, None] < tl.load(reach + keys, keys < tokens, 0)[None, :])


@triton.jit(do_not_specialize=["tokens"])
def _forward(
    query: tl.tensor,
    output: tl.tensor,
    key: tl.tensor,
    value: tl.tensor,
    lse: tl.tensor,
    lists: tl.tensor,
    reach: tl.tensor,
    scale: tl.tensor,
    tokens: tl.tensor,
    HEADS: tl.constexpr,
    GROUP: tl.constexpr,
    SIZE: tl.constexpr,
) -> None:
    head, block = _last_first(HEADS)
    own, queries = _own_list(lists, block, tokens), block * _BLOCK + tl.arange(0, _BLOCK)
    q, column, scale2 = query.load([block * _BLOCK, head * SIZE]), head // GROUP * SIZE, scale * _LOG2_E
    largest = tl.full((_BLOCK,), -1e30, tl.float32)  # finite, since a query may see nothing of its first block
    weight, total = tl.zeros((_BLOCK,), tl.float32), tl.zeros((_BLOCK, SIZE), tl.float32)
    for in_part in tl.static_range(2):
        for entry in range(tl.load(own) if in_part else 0, tl.load(own + in_part)):
            start = tl.load(own + 2 + entry)
            scores = tl.dot(q, key.load([start, column]).T)
            if in_part:
                scores = tl.where(_visible(queries, start, reach, tokens), scores, -float("inf"))
            larger = tl.maximum(largest, tl.max(scores, 1) * scale2)
            p, shrink = tl.exp2(scores * scale2 - larger[:, None]), tl.exp2(largest - larger)
            weight, largest = weight * shrink + tl.sum(p, 1), larger
            total = tl.dot(p.to(q.dtype), value.load([start, column]), total * shrink[:, None])
    output.store([block * _BLOCK, head * SIZE], (total * (1 / weight)[:, None]).to(q.dtype))
    tl.store(lse + head * tokens + queries, (largest + tl.log2(weight)) / _LOG2_E, queries < tokens)


@triton.jit(do_not_specialize=["tokens"])
def _for_queries(
    query: tl.tensor,
    gradient: tl.tensor,
    output: tl.tensor,
    of_query: tl.tensor,
    key: tl.tensor,
    value: tl.tensor,
    lse: tl.tensor,
    deltas: tl.tensor,
    lists: tl.tensor,
    reach: tl.tensor,
    scale: tl.tensor,
    tokens: tl.tensor,
    HEADS: tl.constexpr,
    GROUP: tl.constexpr,
    SIZE: tl.constexpr,
) -> None:
    """Also writes `deltas`: for each query, its output times that output's gradient."""
    head, block = _last_first(HEADS)
    own, queries = _own_list(lists, block, tokens), block * _BLOCK + tl.arange(0, _BLOCK)
    column, scale2 = head // GROUP * SIZE, scale * _LOG2_E
    q, g = query.load([block * _BLOCK, head * SIZE]), gradient.load([block * _BLOCK, head * SIZE])
    delta = tl.sum(g.to(tl.float32) * output.load([block * _BLOCK, head * SIZE]).to(tl.float32), 1)
    tl.store(deltas + head * tokens + queries, delta, queries < tokens)
    lse2 = tl.load(lse + head * tokens + queries, queries < tokens, 0.0) * _LOG2_E
    total = tl.zeros((_BLOCK, SIZE), tl.float32)
    for in_part in tl.static_range(2):
        for entry in range(tl.load(own) if in_part else 0, tl.load(own + in_part)):
            start = tl.load(own + 2 + entry)
            k = key.load([start, column])
            scores, of_p = tl.dot(q, k.T), tl.dot(g, value.load([start, column]).T)
            p = tl.exp2(scores * scale2 - lse2[:, None])
            if in_part:
                p = tl.where(_visible(queries, start, reach, tokens), p, 0.0)
            total = tl.dot((p * (of_p - delta[:, None])).to(k.dtype), k, total)
    of_query.store([block * _BLOCK, head * SIZE], (total * scale).to(q.dtype))


@triton.jit(do_not_specialize=["tokens"])
def _for_keys(
    query: tl.tensor,
    gradient: tl.tensor,
    key: tl.tensor,
    value: tl.tensor,
    of_key: tl.tensor,
    of_value: tl.tensor,
    lse: tl.tensor,
    deltas: tl.tensor,
    reach: tl.tensor,
    scale: tl.tensor,
    tokens: tl.tensor,
    HEADS: tl.constexpr,
    GROUP: tl.constexpr,
    SIZE: tl.constexpr,
) -> None:
    """Scores are transposed here. The queries that see a block of keys are one stretch, so they need no list."""
    head, first = tl.program_id(0) % HEADS, tl.program_id(0) // HEADS * _BLOCK
    keys, scale2 = first + tl.arange(0, _BLOCK), scale * _LOG2_E
    k, v = key.load([first, head // GROUP * SIZE]), value.load([first, head // GROUP * SIZE])
    reaches = tl.load(reach + keys, keys < tokens, 0)
    whole = (
        tl.maximum(tl.min(reaches) - first - _BLOCK, 0) // _BLOCK
    )  # blocks that follow the keys' own, and see them all
    key_total, value_total = tl.zeros((_BLOCK, SIZE), tl.float32), tl.zeros((_BLOCK, SIZE), tl.float32)
    for in_part in tl.static_range(2):
        for step in range(tl.cdiv(tl.max(reaches) - first, _BLOCK) - whole if in_part else whole):
            skipped = tl.where(step < 1, 0, whole) if in_part else 1  # the keys' own block comes first
            start = first + (step + skipped) * _BLOCK
            queries = start + tl.arange(0, _BLOCK)
            q, g = query.load([start, head * SIZE]), gradient.load([start, head * SIZE])
            lse2 = tl.load(lse + head * tokens + queries, queries < tokens, 0.0) * _LOG2_E
            delta = tl.load(deltas + head * tokens + queries, queries < tokens, 0.0)
            scores = tl.dot(k, q.T)
            p = tl.exp2(scores * scale2 - lse2[None, :])
            if in_part:
                p = tl.where((keys[:, None] <= queries[None, :]) & (queries[None, :] < reaches[:, None]), p, 0.0)
            value_total = tl.dot(p.to(g.dtype), g, value_total)
            of_p = tl.dot(v, g.T)
            key_total = tl.dot((p * (of_p - delta[None, :])).to(q.dtype), q, key_total)
    of_key.store([first, head * SIZE], (key_total * scale).to(k.dtype))
    of_value.store([first, head * SIZE], value_total.to(v.dtype))
