"""The fast path: the model's own layers, with our attention over a paged cache.

A pass takes one line of tokens. That is either whole prompts end to end, or the last token of every running row.
"""

from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor

from megatrain.kernels.attention.paged import has_kernel
from megatrain.model.attention import Pages, packed_arguments
from megatrain.model.links import Links
from megatrain.programs.generating.graphs import Replayed
from megatrain.programs.generating.pages import STEP, Schedule
from megatrain.programs.generating.request import Replies
from megatrain.programs.generating.room import Room, page_tokens
from megatrain.runtime.compiling import Kernels
from megatrain.runtime.holding import Holding

_EAGER = Kernels(compiled=False, planned_shape=None)


def key_shapes(holding: Holding, device: torch.device) -> list[tuple[int, int]]:
    """For each layer, the key heads and their size. One token goes through the model to find them."""
    found = [Pages([], []) for _ in holding.decoder.layers]
    token = torch.zeros((1, 1), dtype=torch.long, device=device)
    _logits(holding, _hidden(holding, _EAGER, token, found, **packed_arguments([1], 1, device)))
    return [(pages.stored[0].shape[1], pages.stored[0].shape[2]) for pages in found]


class Paged:
    """For one call. `kernels` computes the layers in the steps that follow the prompts."""

    def __init__(
        self,
        holding: Holding,
        replies: Replies,
        room: Room,
        shapes: Sequence[tuple[int, int]],
        kernels: Kernels,
        device: torch.device,
    ) -> None:
        self._holding, self._replies, self._room = holding, replies, room
        self._kernels, self._device = kernels, device
        dtype, page = holding.decoder.dtype, page_tokens(device)
        # Zeros, since the plain attention multiplies what it does not see by zero.
        self._stored = [
            [torch.zeros((room.pages, heads, page, size), dtype=dtype, device=device) for _ in ("keys", "values")]
            for heads, size in shapes
        ]

    def run(self, prompts: Sequence[int]) -> None:
        replies, room, device = self._replies, self._room, self._device
        most_rows = room.rows + room.further_rows
        schedule = Schedule(replies, prompts, most_rows, room.pages, page_tokens(device))
        is_replayed = self._holding.is_whole and has_kernel(device, self._holding.decoder.dtype)
        replayed = Replayed(self._step, room.rows, most_rows, device) if is_replayed else None
        while schedule:
            for line in self._lines(schedule.admit()):
                self._start(line, schedule)
            schedule.retire()
            if not len(schedule.running):
                continue
            schedule.grow()
            if replayed:
                drawn = replayed(torch.from_numpy(schedule.step(replayed.columns_for(schedule.most_rows_soon))))
            else:
                drawn = self._step(torch.from_numpy(schedule.step()).to(device))
            new = schedule.advance()
            replies.extend(schedule.running[new], drawn.cpu()[:, new])
            schedule.retire()

    def _lines(self, prompts: list[int]) -> Iterator[list[int]]:
        line: list[int] = []
        tokens = 0
        for prompt in prompts:
            length = len(self._replies.request.prompts[prompt])
            if line and (tokens + length > self._room.line_tokens or len(line) == self._room.rows):
                yield line
                line, tokens = [], 0
            line.append(prompt)
            tokens += length
        if line:
            yield line

    def _start(self, prompts: list[int], schedule: Schedule) -> None:
        """Store the prompts' keys, and draw the first token of all their samples, even of those that still wait."""
        replies, device, samples = self._replies, self._device, self._replies.request.samples
        tokens = [replies.request.prompts[prompt] for prompt in prompts]
        lengths = [len(each) for each in tokens]
        places = torch.from_numpy(np.concatenate([*map(schedule.places_of, prompts)], axis=1)).to(device)
        line, packing = torch.from_numpy(np.concatenate(tokens)[None]), packed_arguments(lengths, max(lengths), device)
        pages = [Pages(stored, [places]) for stored in self._stored]
        hidden = _hidden(self._holding, _EAGER, line.to(device), pages, **packing)
        logits = _logits(self._holding, hidden[packing["cu_seq_lens_q"][1:].long() - 1])
        rows = replies.rows_of(prompts)
        empty = np.flatnonzero(replies.lengths[rows] == 0)  # a prompt whose samples were preempted comes twice
        for first in range(0, len(empty), self._room.rows):
            part = empty[first : first + self._room.rows]
            replies.draw_next(rows[part], logits[torch.from_numpy(part // samples).to(device)])

    def _step(self, step: Tensor) -> Tensor:
        # The copies have no offset in their storage, on which a compiled layer would depend.
        tokens, lengths, places = (step[lines].clone() for lines in (STEP.tokens, STEP.lengths, STEP.places))
        table = step[STEP.table].T.clone(memory_format=torch.contiguous_format)
        pages = [Pages(stored, [places, table, lengths]) for stored in self._stored]
        hidden = _hidden(self._holding, self._kernels, tokens, pages, position_ids=lengths[1:] - 1)
        return self._replies.request.draw(_logits(self._holding, hidden), step[STEP.random_bits])


def _hidden(holding: Holding, kernels: Kernels, line: Tensor, pages: Sequence[Pages], **packing: Any) -> Tensor:
    """From (1, tokens) to the last layer's output, (tokens, width). `_logits` must end the pass."""
    decoder = holding.decoder
    holding.begin_pass()
    with holding.bound(decoder.embedding):
        hidden, arguments = decoder.embed(line, **packing)
    links = Links(decoder.structure.wiring)
    for layer, unit in enumerate(decoder.layers):
        call = links.call(layer, arguments[layer].with_value("pages", pages[layer]))
        with holding.bound(unit):
            hidden = kernels.output(decoder.templates[layer], hidden, call.arguments)
        links.keep(call)
    return hidden[0]


def _logits(holding: Holding, hidden: Tensor) -> Tensor:
    # Without a mask, transformers looks for packed rows in the positions, and waits for the GPU to do so.
    mask = hidden.new_ones((len(hidden), 1), dtype=torch.long)
    with holding.bound(holding.decoder.head):
        return holding.decoder.logits(hidden, attention_mask=mask)
