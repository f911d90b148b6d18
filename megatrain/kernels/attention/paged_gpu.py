"""The Triton form of `paged.attend_plainly`. One program reads one row's keys for all the heads that share them."""

import torch
import triton
import triton.language as tl
from torch import Tensor

_BLOCK_ELEMENTS = 8192  # of keys at once, so that two stages of keys and values fit any card's shared memory
_SMALLEST_SIDE = 16  # of a product in Triton


@triton.jit(do_not_specialize=["rows", "table_width", "window"])
def _attend(  # type: ignore[no-untyped-def]
    query,
    sinks,
    keys,
    values,
    table,
    lengths,
    output,
    rows,
    table_width,
    scale,
    window,
    cap,
    KEY_HEADS: tl.constexpr,
    GROUP: tl.constexpr,
    SIZE: tl.constexpr,
    PAGE: tl.constexpr,
    PADDED_GROUP: tl.constexpr,
    PADDED_SIZE: tl.constexpr,
    BLOCK: tl.constexpr,
    HAS_SINKS: tl.constexpr,
    HAS_CAP: tl.constexpr,
):
    # Neighbouring programs take the samples of one prompt, so they find its pages in the GPU's cache.
    row, key_head = tl.program_id(0), tl.program_id(1)
    member, column, step = tl.arange(0, PADDED_GROUP), tl.arange(0, PADDED_SIZE), tl.arange(0, BLOCK)
    head = key_head * GROUP + member
    own = (row * KEY_HEADS * GROUP + head[:, None]) * SIZE + column[None, :]
    is_own = (member[:, None] < GROUP) & (column[None, :] < SIZE)
    queries = tl.load(query + own, mask=is_own, other=0.0)

    prompt, total = tl.load(lengths + row).to(tl.int32), tl.load(lengths + rows + row).to(tl.int32)
    gap = (PAGE - prompt % PAGE) % PAGE
    earliest = tl.where(window > 0, tl.maximum(total - window, 0), 0)
    first, end = tl.where(earliest < prompt, earliest, earliest + gap), total + gap

    highest = tl.full([PADDED_GROUP], -1e30, tl.float32)
    denominator = tl.zeros([PADDED_GROUP], tl.float32)
    if HAS_SINKS:  # a sink is one more score, whose value is zero
        highest = tl.load(sinks + head, mask=member < GROUP, other=0.0).to(tl.float32)
        denominator += 1.0
    numerator = tl.zeros([PADDED_GROUP, PADDED_SIZE], tl.float32)
    for block in range(first // BLOCK, tl.cdiv(end, BLOCK)):
        start = block * BLOCK
        index = start + step
        seen = (index >= first) & (index < end) & ((index < prompt) | (index >= prompt + gap))
        page = tl.load(table + row * table_width + start // PAGE).to(tl.int64)
        stored = ((page * KEY_HEADS + key_head) * PAGE + start % PAGE + step[:, None]) * SIZE + column[None, :]
        is_read = seen[:, None] & (column[None, :] < SIZE)
        scores = tl.dot(queries, tl.trans(tl.load(keys + stored, mask=is_read, other=0.0))) * scale
        if HAS_CAP:
            scores = (2.0 * tl.sigmoid(2.0 * scores / cap) - 1.0) * cap
        scores = tl.where(seen[None, :], scores, -float("inf"))
        higher = tl.maximum(highest, tl.max(scores, 1))
        weights, decay = tl.exp(scores - higher[:, None]), tl.exp(highest - higher)
        read = tl.load(values + stored, mask=is_read, other=0.0)
        numerator = numerator * decay[:, None] + tl.dot(weights.to(read.dtype), read)
        denominator = denominator * decay + tl.sum(weights, 1)
        highest = higher
    tl.store(output + own, (numerator / denominator[:, None]).to(output.dtype.element_ty), mask=is_own)


def attend(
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
    """A page must hold a power of two of tokens, and at least 16."""
    (rows, heads, size), (_pages, key_heads, page, _size) = query.shape, keys.shape
    padded_group, padded_size = (max(_SMALLEST_SIDE, triton.next_power_of_2(n)) for n in (heads // key_heads, size))
    output = torch.empty_like(query, memory_format=torch.contiguous_format)
    _attend[rows, key_heads](
        query.contiguous(),
        query if sinks is None else sinks.contiguous(),
        keys,
        values,
        table.contiguous(),
        lengths.contiguous(),
        output,
        rows,
        table.shape[1],
        float(scale),
        window,
        float(cap),
        KEY_HEADS=key_heads,
        GROUP=heads // key_heads,
        SIZE=size,
        PAGE=page,
        PADDED_GROUP=padded_group,
        PADDED_SIZE=padded_size,
        BLOCK=max(_SMALLEST_SIDE, min(page, _BLOCK_ELEMENTS // padded_size)),
        HAS_SINKS=sinks is not None,
        HAS_CAP=bool(cap),
        num_stages=3 if padded_size <= 128 else 2,
    )
    return output
