"""Divides the device's free memory between weights, the cache and a pass's temporaries. It works from sizes alone."""

import math
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
import torch

from megatrain.errors import DoesNotFit
from megatrain.kernels.attention.paged import GATHERED_ELEMENTS
from megatrain.kernels.sampling import bytes_for_each_logit
from megatrain.model.size import ModelSize
from megatrain.model.units import Unit
from megatrain.planning.sampling import MOST_ROWS_AT_ONCE, Rounds
from megatrain.programs.generating.graphs import padded_rows
from megatrain.programs.generating.pages import SPARE_PAGES, pages_needed
from megatrain.programs.generating.request import Request

_LINE_TOKENS = {"cuda": 8192, "cpu": 1024}  # of prompts in one pass. More is no faster
_FOR_FURTHER_ROWS = 0.05  # of the cache's size, for their temporaries
_ROUNDING = 1.04  # of the allocator


def page_tokens(device: torch.device) -> int:
    return 64 if device.type == "cuda" else 16


class Needs(NamedTuple):
    """For some number of rows that reach their limit at once."""

    bytes: float
    pages: int = 0
    line_tokens: int = 0
    further_rows: int = 0


class CacheUse(NamedTuple):
    """How a model generates with transformers' cache."""

    has_cache: bool
    state_bytes: int  # for a very short row. Recurrent layers hold as much for any row
    makes_all_logits: bool  # and not only the last token's


class Room(NamedTuple):
    held: list[Unit]  # their weights stay on the device
    rows: int  # that run at once, if all reach their limit
    pages: int
    line_tokens: int  # of prompts in one pass
    further_rows: int  # that may run beside them, if replies prove shorter


@dataclass(frozen=True)
class Sizing:
    request: Request
    size: ModelSize
    element_bytes: int
    device: torch.device

    def paged(self, rows: int, key_shapes: list[tuple[int, int]]) -> Needs:
        """`key_shapes` has each layer's key heads, and their size."""
        key_widths = [heads * size for heads, size in key_shapes]
        heads = -(-self.size.attention_width // min(size for _, size in key_shapes))
        request, page = self.request, page_tokens(self.device)
        of_prompts, of_replies = pages_needed(request, page)
        # A prompt keeps its pages until its slowest sample ends, so more of them are held than the rows would need.
        prompts = min(len(request.prompts), rows, 2 * -(-rows // request.samples))
        longest_row = int((of_prompts + of_replies).max())
        usual = np.ceil(prompts * of_prompts.mean() + rows * of_replies.mean())
        pages = SPARE_PAGES + max(longest_row, int(usual))
        lengths = [len(prompt) for prompt in request.prompts]
        line = max(*lengths, min(sum(lengths), prompts * max(lengths), _LINE_TOKENS[self.device.type]))
        cache = 2 * pages * page * sum(key_widths) * self.element_bytes
        further = 0
        if len(request.stop_tokens):
            with_a_page = int(pages / (of_prompts.mean() / request.samples + 1))
            affordable = rows + int(_FOR_FURTHER_ROWS * cache / self._pass_bytes(1, 1))
            further = max(0, min(self._wanted_rows, with_a_page, affordable) - rows)
        columns = padded_rows(rows + further) if self.device.type == "cuda" else rows + further
        # Without a kernel, attention holds blocks of scores for prompts, and fp32 copies of keys for a step.
        scores = 16 * min(2**24, max(lengths) ** 2 * heads)
        each_row = longest_row * page * max(key_widths)
        copies = 12 * max(each_row, min(GATHERED_ELEMENTS, columns * each_row)) + 32 * columns * longest_row * page
        # A graph keeps its temporaries while new prompts are computed, so both passes count.
        working = self._pass_bytes(line, rows) + self._pass_bytes(columns, columns) + scores + copies
        return Needs(cache + working, pages, line, further)

    def own_cache(self, rows: int, use: CacheUse) -> Needs:
        size, longest = self.size, max(map(len, self.request.prompts))
        tokens = longest + int(self.request.max_tokens.max())
        # A layer's keys are copied as they grow, and repeated for the heads that share them.
        width = (len(size.layers) - size.other_layers + 1) * size.key_width + size.attention_width
        cache = rows * (2 * tokens * width * self.element_bytes + 2 * use.state_bytes)
        at_once = longest if use.has_cache else tokens
        layer = at_once * (size.peak_bytes(self.element_bytes, at_once, compiled=False) + 4 * at_once)  # with a mask
        logits = 8 * at_once * size.vocabulary if use.makes_all_logits else 0
        return Needs(cache + rows * (layer + logits) + self._pass_bytes(0, rows))

    def divide(self, free_bytes: float, weights: Mapping[Unit, int], needs: Callable[[int], Needs]) -> Room:
        """`weights` says what holding each unit takes."""
        wanted = self._wanted_rows
        free_bytes /= _ROUNDING

        def most_rows(room_bytes: float) -> int:
            low, high = 0, wanted
            while low < high:
                middle = (low + high + 1) // 2
                low, high = (middle, high) if needs(middle).bytes <= room_bytes else (low, middle - 1)
            return low

        def cost(rows: int) -> float:
            streamed_bytes = max(0, sum(weights.values()) + needs(rows).bytes - free_bytes)
            return Rounds(math.ceil(wanted / rows), streamed_bytes).cost(self.element_bytes * self.size.streamed(0)[0])

        # Few rows beside the whole weights are often faster than many that wait for the link.
        rows = min(filter(None, map(most_rows, (free_bytes - sum(weights.values()), free_bytes))), key=cost, default=0)
        if not rows:
            raise DoesNotFit(
                f"Generating the longest row needs {needs(1).bytes * _ROUNDING / 1e9:,.3g} GB, and "
                f"{max(0, free_bytes) * _ROUNDING / 1e9:,.3g} GB is free between steps.",
                advice="Use shorter prompts or replies, or allow more memory.",
            )
        taken, pages, line_tokens, further_rows = needs(rows)
        held = []
        # Held layers lie between streamed ones, so that the link works throughout a pass.
        for _, unit in sorted(enumerate(weights), key=lambda item: f"{item[0]:016b}"[::-1]):
            if taken + weights[unit] <= free_bytes:
                held.append(unit)
                taken += weights[unit]
        return Room(held, rows, pages, line_tokens, further_rows)

    @property
    def _wanted_rows(self) -> int:
        return min(len(self.request.prompts) * self.request.samples, MOST_ROWS_AT_ONCE[self.device.type])

    def _pass_bytes(self, tokens: int, rows: int) -> float:
        size, request = self.size, self.request
        layer = tokens * self.element_bytes * (size.activation_width + 4 * size.hidden + size.linked_width)
        return layer + rows * size.vocabulary * bytes_for_each_logit(request.temperature, request.top_p)
