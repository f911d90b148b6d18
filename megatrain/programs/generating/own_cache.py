"""The path for any family: the model's whole forward, with the cache that transformers gives it.

Rows run in batches, each until its last row ends. Every sample computes its prompt anew.
"""

import inspect
import warnings
from collections.abc import Iterator, Sequence
from contextlib import ExitStack
from itertools import groupby
from typing import Any

import numpy as np
import torch
from torch import Tensor
from transformers.generation.utils import ALL_CACHE_NAMES

from megatrain.errors import SpeedWarning, first_line
from megatrain.model.positions import tabled_positions
from megatrain.model.stand_ins import Arguments
from megatrain.programs.generating.request import Numbers, Replies
from megatrain.programs.generating.room import CacheUse
from megatrain.runtime.holding import Holding


class OwnCache:
    def __init__(self, holding: Holding, device: torch.device, uses_cache: bool = True) -> None:
        self._uses_cache = uses_cache
        self._holding, self._decoder, self._device = holding, holding.decoder, device
        model = self._decoder.model
        self._keywords = inspect.signature(model.forward).parameters
        self._may_pad = self._decoder.abilities.packing  # only these families are tested with padding
        # Bamba does not count them by itself. A model with a table of them does, and may start at an offset.
        self._takes_positions = "position_ids" in self._keywords and not tabled_positions(model)

    def try_out(self) -> CacheUse:
        """On a row of three tokens. After an error, the slots must be reset."""
        ones = torch.ones((1, 3), dtype=torch.long, device=self._device)
        try:
            cache = self._forward(ones[:, :2], ones[:, :2], {})[1]
            cache = cache and self._forward(ones[:, 2:], ones, cache)[1]
        except (AttributeError, IndexError, TypeError, ValueError) as error:  # a few families' caches are broken
            said = "transformers' cache fails for this model, so each new token computes its whole row"
            warnings.warn(f"{said}: {first_line(error)}", SpeedWarning, stacklevel=1)
            cache = {}
        return CacheUse(bool(cache), _tensor_bytes(cache, set()), "logits_to_keep" not in self._keywords)

    def run(self, replies: Replies, prompts: Sequence[int], most_rows: int) -> None:
        for rows in self._batches(replies, prompts, most_rows):
            self._run_batch(replies, rows)

    def _batches(self, replies: Replies, prompts: Sequence[int], most_rows: int) -> Iterator[Numbers]:
        rows = sorted(replies.rows_of(prompts).tolist(), key=lambda row: replies.prompt_lengths[row])
        for _, alike in groupby(rows, lambda row: self._may_pad or replies.prompt_lengths[row]):
            together = np.array([*alike])
            yield from np.array_split(together, -(-len(together) // most_rows))

    def _run_batch(self, replies: Replies, rows: Numbers) -> None:
        prompts = [replies.request.prompts[row // replies.request.samples] for row in rows]
        width = max(map(len, prompts))
        padded = np.stack([np.pad(prompt, (width - len(prompt), 0), constant_values=-1) for prompt in prompts])
        tokens = torch.from_numpy(padded).to(self._device)
        tokens, mask = tokens.clamp(min=0), (tokens >= 0).long()
        cache: dict[str, Any] = {}
        while len(running := np.flatnonzero(~replies.is_done[rows])):
            logits, cache = self._forward(tokens, mask, cache)
            replies.draw_next(rows[running], logits[torch.from_numpy(running).to(self._device)])
            last = torch.from_numpy(replies.tokens_at(rows, replies.lengths[rows] - 1)[:, None]).to(self._device)
            tokens = last if cache else torch.cat([tokens, last], dim=1)  # a few old families have no cache
            mask = torch.cat([mask, torch.ones_like(last)], dim=1)

    def _forward(self, tokens: Tensor, mask: Tensor, cache: dict[str, Any]) -> tuple[Tensor, dict[str, Any]]:
        """The last token's logits, and the cache under the keyword that this model and version take it by."""
        holding, decoder = self._holding, self._decoder
        options: dict[str, Any] = {"logits_to_keep": 1} if "logits_to_keep" in self._keywords else {}
        if self._may_pad or not cache:  # Mamba multiplies the new token by the mask, however long that is
            options["attention_mask"] = mask
        if self._takes_positions:
            options["position_ids"] = (mask.cumsum(dim=1) - 1).clamp(min=0)[:, -tokens.shape[1] :]
        holding.begin_pass()
        with ExitStack() as outer:

            def run_layer(layer: int, hidden: Tensor, arguments: Arguments) -> Any:
                outer.close()
                with holding.bound(decoder.layers[layer]):
                    output = decoder.templates[layer](hidden, *arguments.args, **arguments.kwargs)
                if layer == len(decoder.layers) - 1:
                    outer.enter_context(holding.bound(decoder.head))
                return output

            outer.enter_context(holding.bound(decoder.embedding))
            output = decoder.run(run_layer, input_ids=tokens, use_cache=self._uses_cache, **options, **cache)
        names = [name for name in ALL_CACHE_NAMES if self._uses_cache and output.get(name) is not None]
        return output.logits[:, -1].clone(), {name: output[name] for name in names[:1]}


def _tensor_bytes(value: Any, seen: set[int]) -> int:
    if id(value) in seen or isinstance(value, type | torch.nn.Module):
        return 0
    seen.add(id(value))
    if isinstance(value, Tensor):
        return value.nbytes
    parts = value if isinstance(value, list | tuple | dict) else getattr(value, "__dict__", ())
    return sum(_tensor_bytes(part, seen) for part in (parts.values() if isinstance(parts, dict) else parts))
