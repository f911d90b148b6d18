"""The passes for rows too long to compute at once.

Outside attention, a layer treats each token by itself. So the model's own layer runs on one slice at a time, and its
attention is handed the keys and values of the slices before. Only those, and the hidden state, span the row.
"""

from collections.abc import Iterator
from contextlib import suppress
from functools import partial
from typing import Any

import torch
from torch import Tensor
from torch.utils._pytree import tree_map_only

from megatrain.errors import Unsupported
from megatrain.model.attention import FoundKeys, Past
from megatrain.model.seeds import reseed
from megatrain.model.stand_ins import Arguments
from megatrain.programs.micro_batches import InFlight
from megatrain.programs.passes import Passes
from megatrain.runtime.direct_sums import add_gradients
from megatrain.runtime.routes import Bound


class SlicedPasses(Passes):
    """A micro-batch of more than `slice_tokens` is one row. An uncheckpointed layer saves its attention's output."""

    def __init__(self, *arguments: Any, slice_tokens: int, seq_len: int) -> None:
        super().__init__(*arguments)
        self._slice_tokens = slice_tokens
        self._seq_len = seq_len

    @torch.no_grad()
    def forward(self, micro: InFlight, unit: Bound) -> None:
        self._forward(micro, unit, save=False)

    @torch.no_grad()
    def forward_saving(self, micro: InFlight, unit: Bound) -> None:
        self._forward(micro, unit, save=True)

    def backward_from_saved(self, micro: InFlight, unit: Bound) -> None:
        self.backward(micro, unit)

    def backward(self, micro: InFlight, unit: Bound) -> None:
        """Last slice first, so that a slice's keys and values already have their gradient from all later ones."""
        if micro.input_ids.numel() <= self._slice_tokens:
            super().backward(micro, unit)
            return
        hidden, template = self._input(micro, unit.layer), self._decoder.templates[unit.layer]
        del micro.inputs[unit.layer]
        memory = [tensor.requires_grad_() for tensor in self._keys_and_values(micro, unit.layer, hidden)]
        later_gradients = [torch.zeros_like(tensor, dtype=torch.float32) for tensor in memory]
        for span in reversed(list(self._spans(micro))):
            past = Past(memory, torch.tensor(span.start), micro.attended.pop((unit.layer, span.start), []))
            part, arguments = self._enter(micro, unit.layer, hidden, span, past)
            anchor = self._kernels.anchor(template, part.requires_grad_(), arguments, _cut(micro.gradient, span))
            routed = self._routed(micro, span)
            gradients: list[Any] = [
                None,
                *(total[span].to(part.dtype) for total in later_gradients),
                *self._routing_gradients(routed),
            ]
            outputs = [anchor, *past.found, *routed]
            differentiate = partial(torch.autograd.grad, outputs, grad_outputs=gradients, allow_unused=True)
            micro.gradient[:, span], of_keys, of_values = add_gradients(
                differentiate, [part, *memory], unit.parameters, unit.add
            )
            for total, gradient in zip(later_gradients, (of_keys, of_values), strict=True):
                total[: span.start] += gradient[: span.start]
            del of_keys, of_values, gradient, outputs, differentiate  # before the next slice makes its own

    def _forward(self, micro: InFlight, unit: Bound, save: bool) -> None:
        if micro.input_ids.numel() <= self._slice_tokens:
            super().forward(micro, unit)
            return
        hidden, template = self._input(micro, unit.layer), self._decoder.templates[unit.layer]
        memory = self._keys_and_values(micro, unit.layer, hidden)
        output = micro.inputs[unit.layer + 1] = torch.empty_like(hidden)
        for span in self._spans(micro):
            past = Past(memory, torch.tensor(span.start))
            output[:, span] = self._kernels.output(template, *self._enter(micro, unit.layer, hidden, span, past))
            self._routed(micro, span)
            if len(past.found) != 3:
                raise Unsupported(f"{type(template).__name__} does not attend exactly once, so it cannot be sliced.")
            if save:
                micro.attended[unit.layer, span.start] = past.found

    @torch.no_grad()
    def _keys_and_values(self, micro: InFlight, layer: int, hidden: Tensor) -> list[Tensor]:
        """Of all slices but the last. They are cheap, so they are computed again for backward and not saved."""
        memory: list[Tensor] = []
        for span in list(self._spans(micro))[:-1]:
            past = Past()
            with suppress(FoundKeys):
                self._kernels.effects(self._decoder.templates[layer], *self._enter(micro, layer, hidden, span, past))
            if self._router_loss:
                self._router_loss.discard()
            memory = memory or [part.new_empty((self._seq_len, *part.shape[1:])) for part in past.found]
            for whole, part in zip(memory, past.found, strict=True):
                whole[span] = part
        return memory

    def _spans(self, micro: InFlight) -> Iterator[slice]:
        length, step = micro.input_ids.shape[1], self._slice_tokens
        return (slice(start, min(start + step, length)) for start in range(0, length, step))

    def _enter(self, micro: InFlight, layer: int, hidden: Tensor, span: slice, past: Past) -> tuple[Tensor, Arguments]:
        """Seed dropout for a slice, and cut out its hidden state, positions and rotary tables."""

        def cut(tensor: Tensor) -> Tensor:
            length = hidden.shape[1]
            return _cut(tensor, span, tensor.shape.index(length)) if length in tensor.shape else tensor

        reseed(hidden.device, *self._seed, micro.number, layer, span.start)
        args, kwargs = tree_map_only(Tensor, cut, micro.arguments[layer])
        return _cut(hidden, span), Arguments(args, {**kwargs, "past_slices": past})


def _cut(tensor: Tensor, span: slice, dimension: int = 1) -> Tensor:
    """A copy, since a view's strides would tie the compiled graph to the row's length."""
    return tensor.narrow(dimension, span.start, span.stop - span.start).clone(memory_format=torch.contiguous_format)
