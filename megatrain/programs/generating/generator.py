"""The program: sizes the cache, brings the weights, and takes the path that the model's family allows."""

import gc
from collections import ChainMap
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import replace
from functools import cached_property, partial

import torch

from megatrain.kernels.attention.backends import fastest_attention
from megatrain.model.attention import own_attention, packed_attention
from megatrain.model.routers import RouterLoss
from megatrain.model.size import ModelSize
from megatrain.programs.fitting import is_out_of_memory
from megatrain.programs.generating.own_cache import OwnCache
from megatrain.programs.generating.paged import Paged, key_shapes
from megatrain.programs.generating.request import Progress, Replies, Request
from megatrain.programs.generating.room import CacheUse, Room, Sizing
from megatrain.runtime import fp8_products
from megatrain.runtime.compiling import Kernels
from megatrain.runtime.holding import Holding, holding_bytes
from megatrain.runtime.models import StreamedModel
from megatrain.runtime.runtime import Runtime
from megatrain.system import Reply

_RETREATS = 2  # after running out of GPU memory, each with a third less of it


class Generator:
    """For one model, trained or weights-only. It keeps nothing on the device between calls."""

    def __init__(
        self, runtime: Runtime, model: StreamedModel, size: ModelSize, compiled: bool, router_loss: RouterLoss | None
    ) -> None:
        self._hold = partial(Holding, runtime, model, router_loss.discard if router_loss else lambda: None)
        self._runtime, self._model, self._size = runtime, model, size
        self._kernels = Kernels(compiled, planned_shape=None)
        self._is_paged = model.decoder.abilities.replaceable_attention

    def generate(self, request: Request, free_bytes: float, progress: Progress | None = None) -> list[Reply]:
        """It takes at most `free_bytes` of the device. The model's updates must have ended."""
        if not request.prompts:
            return []
        ranks = self._runtime.ranks
        request = replace(request, seed=ranks.gather(request.seed)[0])  # each rank may have drawn its own
        own = list(range(ranks.index, len(request.prompts), ranks.count))
        for retreats in range(_RETREATS + 1):
            replies = Replies(request, progress)
            free_bytes = min(ranks.gather(min(free_bytes, self._really_free_bytes())))
            try:
                self._run(replies, own, free_bytes)
                break
            except RuntimeError as error:
                if not is_out_of_memory(error) or ranks.is_joined or retreats == _RETREATS:
                    raise
            gc.collect()
            free_bytes *= 2 / 3
        if self._runtime.device.type == "cuda":
            torch.cuda.empty_cache()  # or the next step would have to fit into the pieces that the cache left
        by_row = ChainMap(*ranks.gather({row: replies.reply(row) for row in replies.rows_of(own).tolist()}))
        return [by_row[row] for row in range(len(replies.limits))]

    def _run(self, replies: Replies, prompts: list[int], free_bytes: float) -> None:
        device = self._runtime.device
        with self._computing():
            room = self._room(replies.request, free_bytes)
            holding = self._hold(room.held)
            if self._is_paged:
                Paged(holding, replies, room, self._key_shapes, self._kernels, device).run(prompts)
            else:
                OwnCache(holding, device, self._cache_use.has_cache).run(replies, prompts, room.rows)
            holding.finish()

    def _room(self, request: Request, free_bytes: float) -> Room:
        runtime = self._runtime
        sizing = Sizing(request, self._size, runtime.dtype.itemsize, runtime.device)
        if self._is_paged:
            needs = partial(sizing.paged, key_shapes=self._key_shapes)
        else:
            needs = partial(sizing.own_cache, use=self._cache_use)
        weights = {unit: holding_bytes(runtime, self._model, unit) for unit in self._model.decoder.text_units}
        return sizing.divide(free_bytes, weights, needs)

    @cached_property
    def _key_shapes(self) -> list[tuple[int, int]]:
        return key_shapes(self._hold(held=()), self._runtime.device)

    @cached_property
    def _cache_use(self) -> CacheUse:
        with self._runtime.streaming():
            return OwnCache(self._hold(held=()), self._runtime.device).try_out()

    def _really_free_bytes(self) -> float:
        """Something besides the engine may have taken part of the budget since the plan was made."""
        if self._runtime.device.type != "cuda":
            return torch.inf
        torch.cuda.empty_cache()
        return torch.cuda.mem_get_info(self._runtime.device)[0]

    @contextmanager
    def _computing(self) -> Iterator[None]:
        model = self._model.decoder.model
        with ExitStack() as stack:
            stack.callback(model.train, model.training)
            model.eval()
            attention = packed_attention if self._is_paged else own_attention
            for context in (self._runtime.computing(), self._runtime.streaming(), attention(model), torch.no_grad()):
                stack.enter_context(context)
            stack.enter_context(fastest_attention(self._runtime.device, fixed_shape=False))
            stack.enter_context(fp8_products.suspended(self._model.decoder))
            yield
