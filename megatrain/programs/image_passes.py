"""The passes of a step whose rows may have images: through the tower, and from its features into the text model."""

from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor

from megatrain.batch import Batch
from megatrain.model.links import Call
from megatrain.model.seeds import reseed
from megatrain.model.tower import Tower
from megatrain.programs.images import Chunk, lay_out
from megatrain.programs.micro_batches import InFlight
from megatrain.programs.passes import Passes, differentiate
from megatrain.runtime.gradients import Add
from megatrain.runtime.routes import Bound, Visit

_STEM = -1  # its place among the blocks' numbers
_TOWER = -2  # its place among the layer numbers, for seeding


class ImagePasses(Passes):
    """A block that is differentiated saves its input and is recomputed, as a checkpointed layer is."""

    def __init__(self, *arguments: Any, tower: Tower, batch: Batch) -> None:
        super().__init__(*arguments)
        self._tower, self._batch = tower, batch
        self._saves = False

    def before_embedding(self, saves: bool) -> Iterator[Visit]:
        tower, self._saves = self._tower, saves and self._tower.trains
        yield Visit(tower.ends, self.stem)
        yield from (Visit(unit, self.block, block) for block, unit in enumerate(tower.blocks))
        yield Visit(tower.ends, self.project)

    def after_embedding_backward(self) -> Iterator[Visit]:
        tower = self._tower
        if tower.trains:
            yield Visit(tower.ends, self.project_backward, is_backward=True)
        for block in reversed(range(tower.lowest_trained, len(tower.blocks))):
            yield Visit(tower.blocks[block], self.block_backward, block, is_backward=True)
        if tower.stem_trains:
            yield Visit(tower.ends, self.stem_backward, is_backward=True)

    @torch.no_grad()
    def stem(self, micro: InFlight, unit: Bound) -> None:
        if laid_out := lay_out(micro, self._batch, self._tower, self._decoder.dtype):
            micro.seen, told = laid_out
            micro.packing |= told
        for chunk in self._chunks(micro, _STEM):
            chunk.outputs[_STEM], chunk.arguments = self._tower.stem(chunk.inputs)

    @torch.no_grad()
    def block(self, micro: InFlight, unit: Bound) -> None:
        tower, before = self._tower, unit.layer - 1
        is_needed = before in tower.read or (self._saves and unit.layer >= tower.lowest_trained)
        for chunk in self._chunks(micro, unit.layer):
            hidden = chunk.outputs[before] if is_needed else chunk.outputs.pop(before)
            chunk.outputs[unit.layer] = self._run_block(chunk, unit.layer, hidden)

    @torch.no_grad()
    def project(self, micro: InFlight, unit: Bound) -> None:
        if seen := micro.seen:
            chunks = self._chunks(micro, len(self._tower.blocks))
            seen.features = torch.cat([self._tower.features(chunk.inputs, chunk.outputs) for chunk in chunks], dim=1)
            if self._saves:
                seen.gradient = torch.zeros_like(seen.features, dtype=torch.float32)
            else:
                seen.chunks.clear()

    def embed(self, micro: InFlight, unit: Bound) -> None:
        super().embed(micro, unit)
        if seen := micro.seen:
            hidden = micro.inputs[0]
            hidden.view(-1, hidden.shape[-1])[seen.places] = seen.features[0, seen.sources].to(hidden.dtype)

    def project_backward(self, micro: InFlight, unit: Bound) -> None:
        if not (seen := micro.seen):
            return
        tower, gradients = self._tower, seen.gradient.split([chunk.tokens for chunk in seen.chunks], dim=1)
        for chunk, gradient in zip(self._chunks(micro, len(tower.blocks)), gradients, strict=True):
            outputs = {block: chunk.outputs[block].detach() for block in sorted(tower.read)}
            wanted = {block: each.requires_grad_() for block, each in outputs.items() if block >= tower.lowest_trained}
            features = tower.features(chunk.inputs, outputs)
            found = differentiate([(features, gradient.to(features.dtype))], [*wanted.values(), *unit.parameters])
            chunk.gradients = dict(zip(wanted, found, strict=False))
            unit.add(found[len(wanted) :])

    def block_backward(self, micro: InFlight, unit: Bound) -> None:
        for chunk in self._chunks(micro, unit.layer):
            hidden = chunk.outputs.pop(unit.layer - 1).detach().requires_grad_()
            output = self._run_block(chunk, unit.layer, hidden)
            gradient, *own = differentiate([(output, chunk.gradients.pop(unit.layer))], [hidden, *unit.parameters])
            chunk.gradients[unit.layer - 1] = gradient + chunk.gradients.get(unit.layer - 1, 0)
            unit.add(own)

    def stem_backward(self, micro: InFlight, unit: Bound) -> None:
        for chunk in self._chunks(micro, _STEM):
            hidden, _ = self._tower.stem(chunk.inputs)
            unit.add(differentiate([(hidden, chunk.gradients.pop(_STEM))], unit.parameters))

    def _run_layer(self, micro: InFlight, layer: int, hidden: Tensor) -> tuple[Call, list[Tensor]]:
        call, [output, *routed] = super()._run_layer(micro, layer, hidden)
        if (seen := micro.seen) and layer + 1 < len(seen.features):
            features = seen.features[layer + 1, seen.sources].to(output.dtype)
            output = output.flatten(0, 1).index_add(0, seen.places, features).view(output.shape)
        return call, [output, *routed]

    def _layer_backward(
        self,
        micro: InFlight,
        call: Call,
        outputs: list[Tensor],
        gradient: Tensor | None,
        leaves: list[Tensor],
        add: Add,
    ) -> None:
        self._collect(micro, call.layer + 1)
        super()._layer_backward(micro, call, outputs, gradient, leaves, add)
        if call.layer == 0 and (seen := micro.seen):
            self._collect(micro, 0)
            # The features took the place of these tokens' embeddings, which therefore get no gradient.
            micro.gradient = micro.gradient.flatten(0, 1).index_fill(0, seen.places, 0).view(micro.gradient.shape)

    def _collect(self, micro: InFlight, level: int) -> None:
        """Take the gradient of one level of features from that of the input of the layer with its number."""
        if (seen := micro.seen) and self._saves and level < len(seen.features):
            at_images = micro.gradient.flatten(0, 1)[seen.places].float()
            seen.gradient[level].index_put_((seen.sources,), at_images, accumulate=True)  # in a fixed order

    def _chunks(self, micro: InFlight, block: int) -> Iterator[Chunk]:
        """Each with the random state that it has in this block."""
        for number, chunk in enumerate(micro.seen.chunks if micro.seen else []):
            reseed(micro.input_ids.device, *self._seed, micro.number, _TOWER, block, number)
            yield chunk

    def _run_block(self, chunk: Chunk, block: int, hidden: Tensor) -> Tensor:
        return self._kernels.output(self._tower.templates[block], hidden, chunk.arguments[block])
