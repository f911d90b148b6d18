"""Causal attention over a line in which tokens that several rows begin with stand only once.

Each row adds to the line the tokens that the row before it lacks. The line kernel takes that as it is. Elsewhere, the
tokens that a row adds are its queries, and all its tokens are its keys. Those are gathered for a few rows at a time,
and the packed kernel does the rest, windows included.
"""

from collections.abc import Iterator
from typing import Any, NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from megatrain.kernels.attention import line
from megatrain.kernels.attention.blocks import Rule
from megatrain.kernels.attention.packed import add_sinks, attend, attend_backward, sink_gradient

_KEYS_FOR_A_TOKEN = 2  # that are gathered at once, which bounds the memory however much is shared


class _Chunk(NamedTuple):
    queries: slice
    places: Tensor | None  # (keys,): where they lie in the line. None if the line shares nothing
    bounds: Tensor  # (rows + 1,), of the queries
    key_bounds: Tensor


def describe_tree(places: list[NDArray[np.int64]], added: list[int], device: torch.device) -> list[Tensor]:
    """The `tree` for rows whose tokens lie at these `places` in the line, and which add that many tokens to it.

    It holds each token's reach, each key's place, each chunk's bounds, and on the host each chunk's sizes.
    """
    rows = [(row, count) for row, count in zip(places, added, strict=True) if count]
    most_keys = _KEYS_FOR_A_TOKEN * sum(added)
    chunks: list[list[tuple[int, int]]] = []
    room, end, reach = 0, 0, np.empty(sum(added), dtype=np.int32)
    for row, count in rows:
        reach[row] = end = end + count
        if len(row) > room:
            chunks.append([])
            room = most_keys
        chunks[-1].append((count, len(row)))
        room -= len(row)
    bounds = np.concatenate([np.cumsum([(0, 0), *chunk], axis=0).T.ravel() for chunk in chunks])
    sizes = [(len(chunk), *np.sum(chunk, axis=0), max(keys for _, keys in chunk)) for chunk in chunks]
    return [
        torch.from_numpy(reach).to(device),
        torch.from_numpy(np.concatenate([row for row, _ in rows])).to(device),
        torch.tensor(bounds, dtype=torch.int32, device=device),
        torch.from_numpy(np.ravel(sizes)),
    ]


@torch.library.custom_op("megatrain::tree_attention", mutates_args=())
def tree_attention(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    sinks: Tensor | None,
    tree: list[Tensor],
    scale: float,
    window: int,
    cap: float,
) -> tuple[Tensor, Tensor]:
    """The output, (tokens, heads, size), and the log-sum-exp of each query's scores, (heads, tokens)."""
    if line.applies(query, value, _rule(tree, scale, window, cap)):
        output, lse = line.forward(query, key, value, tree[0], scale)
        return output, add_sinks(output, lse, sinks)
    results = [
        attend(query[chunk.queries], *_gathered(key, value, chunk), sinks, chunk.bounds, chunk.key_bounds, rule)
        for chunk, rule in _chunks(tree, len(query), scale, window, cap)
    ]
    outputs, lses, _ = zip(*results, strict=True)
    return (outputs[0], lses[0]) if len(results) == 1 else (torch.cat(outputs), torch.cat(lses, dim=1))


@torch.library.custom_op("megatrain::tree_attention_backward", mutates_args=())
def _gradients(
    gradient: Tensor,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    output: Tensor,
    lse: Tensor,
    tree: list[Tensor],
    scale: float,
    window: int,
    cap: float,
) -> tuple[Tensor, Tensor, Tensor]:
    """A shared key gets a gradient from every row that holds it. Those are summed in fp32."""
    if line.applies(query, value, _rule(tree, scale, window, cap)):
        return line.backward(gradient, query, key, value, output, lse, tree[0], scale)
    query_grads, no_seed = [], query.new_zeros(2, dtype=torch.int64)
    sums: list[Tensor] = []
    for chunk, rule in _chunks(tree, len(query), scale, window, cap):
        own = chunk.queries
        saved = (query[own], *_gathered(key, value, chunk), output[own], lse[:, own].contiguous(), no_seed)
        query_grad, key_grad, value_grad = attend_backward(gradient[own], *saved, chunk.bounds, chunk.key_bounds, rule)
        if chunk.places is None:
            return query_grad, key_grad, value_grad
        sums = sums or [torch.zeros_like(tensor, dtype=torch.float32) for tensor in (key, value)]
        for total, part in zip(sums, (key_grad, value_grad), strict=True):
            total.index_add_(0, chunk.places, part.float())
        query_grads.append(query_grad)
    return torch.cat(query_grads), sums[0].to(key.dtype), sums[1].to(value.dtype)


@tree_attention.register_fake
def _(query: Tensor, key: Tensor, value: Tensor, *_: Any) -> tuple[Tensor, Tensor]:
    tokens, heads, _size = query.shape
    return query.new_empty((tokens, heads, value.shape[2])), query.new_empty((heads, tokens), dtype=torch.float32)


@_gradients.register_fake
def _(gradient: Tensor, query: Tensor, key: Tensor, value: Tensor, *_: Any) -> tuple[Tensor, Tensor, Tensor]:
    return query.new_empty(query.shape), key.new_empty(key.shape), value.new_empty(value.shape)


def _save(ctx: Any, inputs: tuple[Any, ...], output: tuple[Tensor, ...]) -> None:
    query, key, value, sinks, tree, *ctx.rule = inputs
    ctx.save_for_backward(query, key, value, *output, sinks, *tree)


def _backward(context: Any, gradient: Tensor, *_: Tensor) -> tuple[Any, ...]:
    query, key, value, output, lse, sinks, *tree = context.saved_tensors
    gradients = _gradients(gradient, query, key, value, output, lse, tree, *context.rule)
    return *gradients, sink_gradient(gradient, output, lse, sinks), [None] * len(tree), None, None, None


tree_attention.register_autograd(_backward, setup_context=_save)


def _rule(tree: list[Tensor], scale: float, window: int, cap: float) -> Rule:
    return Rule(max(tree[-1].tolist()[3::4]), scale, window, cap, dropout=0.0)


def _chunks(tree: list[Tensor], tokens: int, scale: float, window: int, cap: float) -> Iterator[tuple[_Chunk, Rule]]:
    _, places, bounds, sizes = tree
    first_query = first_key = first_bound = 0
    for rows, queries, keys, longest in sizes.view(-1, 4).tolist():
        own_places = places[first_key : first_key + keys] if len(places) > tokens else None
        both_bounds = bounds[first_bound : first_bound + 2 * (rows + 1)].view(2, -1)
        chunk = _Chunk(slice(first_query, first_query + queries), own_places, both_bounds[0], both_bounds[1])
        yield chunk, Rule(longest, scale, window, cap, dropout=0.0)
        first_query, first_key, first_bound = first_query + queries, first_key + keys, first_bound + 2 * (rows + 1)


def _gathered(key: Tensor, value: Tensor, chunk: _Chunk) -> tuple[Tensor, Tensor]:
    return (key, value) if chunk.places is None else (key[chunk.places], value[chunk.places])
