"""Attention of one new token in each row, over keys and values that lie in pages.

`keys` and `values` are (pages, key heads, tokens in a page, size). A row of `table` lists the pages of a prompt, and
then those of one reply. The reply starts on a page of its own, so samples share all of their prompt's pages, and the
rest of the prompt's last page is a gap that no query sees.
"""

import torch
from torch import Tensor

from megatrain.hardware.devices import has_triton

GATHERED_ELEMENTS = 2**21  # the most keys that the plain form copies at once, unless one row has more


def store(keys: Tensor, values: Tensor, places: Tensor, key: Tensor, value: Tensor) -> None:
    """`key` and `value` are (tokens, key heads, size). `places` is (2, tokens): each one's page and place in it."""
    keys[places[0], :, places[1]] = key
    values[places[0], :, places[1]] = value


@torch.library.custom_op("megatrain::paged_attention", mutates_args=("keys", "values"))
def paged_attention(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    sinks: Tensor | None,
    keys: Tensor,
    values: Tensor,
    places: Tensor,
    table: Tensor,
    lengths: Tensor,
    scale: float,
    window: int,
    cap: float,
) -> Tensor:
    """Store the new keys and values, and attend. `query` and the result are (rows, heads, size).

    `lengths` is (2, rows): the tokens of each row's prompt, and all its tokens with the new one.
    """
    store(keys, values, places, key, value)
    arguments = (query, sinks, keys, values, table, lengths, scale, window, cap)
    if not has_kernel(query.device, query.dtype):
        return attend_plainly(*arguments)
    from megatrain.kernels.attention import paged_gpu

    return paged_gpu.attend(*arguments)


@paged_attention.register_fake
def _(query: Tensor, *_: object) -> Tensor:
    return query.new_empty(query.shape)


def has_kernel(device: torch.device, dtype: torch.dtype) -> bool:
    return device.type == "cuda" and dtype == torch.bfloat16 and has_triton()


def attend_plainly(
    query: Tensor,
    sinks: Tensor | None,
    keys: Tensor,
    values: Tensor,
    table: Tensor,
    lengths: Tensor,
    scale: float,
    window: int,
    cap: float,
) -> Tensor:
    _pages, key_heads, page, size = keys.shape
    prompt, total = lengths[:, :, None]
    gap, index = -prompt % page, torch.arange(table.shape[1] * page, device=query.device)
    position = torch.where(index < prompt, index, index - gap)  # (rows, tokens)
    unseen = ((index >= prompt) & (position < prompt)) | (position >= total)
    if window:
        unseen |= position < total - window
    parts = table[:, None] * key_heads + torch.arange(key_heads, device=query.device)[:, None]

    def gathered(pages: Tensor, rows: slice) -> Tensor:
        """(rows, key heads, tokens, size)"""
        return pages.flatten(0, 1).index_select(0, parts[rows].flatten()).view(-1, key_heads, len(index), size).float()

    grouped, output = query.float().unflatten(1, (key_heads, -1)) * scale, query.new_empty(query.shape)
    count = max(1, GATHERED_ELEMENTS // (key_heads * len(index) * size))
    for first in range(0, len(query), count):
        rows = slice(first, first + count)
        scores = grouped[rows] @ gathered(keys, rows).mT
        if cap:
            scores = (scores / cap).tanh() * cap
        weights = scores.masked_fill_(unseen[rows, None, None], -torch.inf).softmax(dim=-1)
        if sinks is not None:
            weights *= (scores.logsumexp(dim=-1, keepdim=True) - sinks.view(key_heads, -1, 1)).sigmoid()
        output[rows] = (weights @ gathered(values, rows)).flatten(1, 2)
    return output
