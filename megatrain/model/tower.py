"""A vision tower with its projector, seen as a stem, a chain of blocks and an end.

The model's own `get_image_features` does the work, with stand-ins for the blocks. The stem and the end are one unit.
"""

from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from functools import partial
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor, nn
from torch.utils._pytree import tree_leaves
from transformers import AttentionInterface, PreTrainedModel

from megatrain.batch import Tokens
from megatrain.errors import InputError
from megatrain.kernels.attention.segments import segment_attention
from megatrain.kernels.convolutions import convolve_patches
from megatrain.model.hooks import overwrite, require_hook
from megatrain.model.skeleton import text_model
from megatrain.model.stand_ins import Arguments, StandIns
from megatrain.model.towers import SIGHTS
from megatrain.model.units import Entry, Unit

Inputs = dict[str, Tensor]  # of `get_image_features`

_PROJECTORS = {"connector", "multi_modal_projector", "merger", "deepstack_merger_list"}
_INPUTS = ("pixel_values", "pixel_attention_mask", "image_grid_thw")
_SEGMENTS = "flash_segments"  # only an attention with "flash" in its name is given a whole line with its bounds


class Piece(NamedTuple):
    """The least that goes through the tower by itself: a tile, or else a whole image."""

    inputs: Inputs
    patches: int


class Tower:
    """`entries` are the parameters that text never reaches. `vision` says which of them train."""

    def __init__(self, model: PreTrainedModel, entries: list[Entry], vision: str) -> None:
        config, self._owner = model.config, model.base_model
        self.config, self.sight = config.vision_config, SIGHTS[config.model_type]
        self.entries, self.image_token = entries, config.image_token_id
        self._modules = {name: each for name, each in self._owner.named_children() if each is not text_model(model)}
        depth = getattr(self.config, "depth", None) or self.config.num_hidden_layers
        stacks = [
            stack
            for module in self._modules.values()
            for name, stack in module.named_modules()
            if isinstance(stack, nn.ModuleList) and len(stack) == depth and name.endswith(("layers", "blocks"))
        ]
        require_hook(len(stacks) == 1, f"the vision tower of {config.model_type}")
        self.templates, self._stand_ins = list(stacks[0]), StandIns(stacks[0])
        # The end reads these blocks' outputs. Beside the last, each gives the features for one more text layer.
        tapped = getattr(self.config, "deepstack_visual_indexes", None) or []
        self.read = {*tapped, depth - 1}
        self.levels = 1 + sum(block < depth for block in tapped)
        self.patches_per_token = _patches_per_token(config)
        if self.sight.grid_positions:
            AttentionInterface.register(_SEGMENTS, _attend_in_segments)
            overwrite(self.config, "_attn_implementation", _SEGMENTS)
        for module in nn.ModuleDict(self._modules).modules():
            if isinstance(module, nn.Conv3d):
                overwrite(module, "forward", partial(convolve_patches, module))
        for entry in entries:
            is_unused = "head" in entry.names[0].split(".")  # SigLIP's pooling
            entry.frozen = vision == "none" or is_unused or not (vision == "all" or is_projector(entry))

    def make_units(self, ranks: int | None) -> None:
        """Once it is settled which parameters are frozen."""
        block_of = {module: index for index, block in enumerate(self.templates) for module in block.modules()}

        def of_block(index: int | None) -> list[Entry]:
            return [entry for entry in self.entries if block_of.get(entry.owners[0][0]) == index]

        self.ends = Unit("projector", of_block(None), ranks)
        self.blocks = [Unit(f"vision block {index}", of_block(index), ranks) for index in range(len(self.templates))]
        self.units = [self.ends, *self.blocks]
        self.trains = any(unit.trained for unit in self.units)
        self.stem_trains = not all(map(is_projector, self.ends.trained))
        training = (index for index, unit in enumerate(self.blocks) if self.stem_trains or unit.trained)
        self.lowest_trained = next(training, len(self.blocks))

    @contextmanager
    def detached(self) -> Iterator[None]:
        """Around the model's forward on text, which would take its device from the tower's first parameter."""
        self._owner._modules.update(dict.fromkeys(self._modules))
        try:
            yield
        finally:
            self._owner._modules.update(self._modules)

    def pieces(self, prepared: Mapping[str, Any], tokens: int) -> list[Piece]:
        """From what the image processor `prepared` for an image, to which its row gives that many image tokens."""
        inputs = {name: torch.as_tensor(prepared[name]) for name in _INPUTS if name in prepared}
        if not inputs.keys() >= {"pixel_values", *(["image_grid_thw"] if self.sight.grid_positions else [])}:
            raise InputError(f"An image gives {sorted(prepared)}, which is not what this model's image processor does.")
        pixels, axis = inputs["pixel_values"], self.sight.tile_axis
        if axis is None:
            pieces = [Piece(inputs, len(pixels))]
        else:
            rows, columns = (side // self.config.patch_size for side in pixels.shape[-2:])
            tiles = zip(*(value.split(1, axis) for value in inputs.values()), strict=True)
            pieces = [Piece(dict(zip(inputs, tile, strict=True)), rows * columns) for tile in tiles]
        if (made := sum(piece.patches for piece in pieces) // self.patches_per_token) != tokens:
            raise InputError(f"An image makes {made:,} tokens, but its row has {tokens:,} image tokens for it.")
        return pieces

    def can_join(self, first: Piece, second: Piece) -> bool:
        return self.sight.tile_axis is None or first.inputs["pixel_values"].shape == second.inputs["pixel_values"].shape

    def joined(self, pieces: Sequence[Piece], device: torch.device, dtype: torch.dtype) -> Inputs:
        """The pixels get the type that the model would cast them to."""
        axis = self.sight.tile_axis or 0
        joined = {
            name: torch.cat([piece.inputs[name].to(device, non_blocking=True) for piece in pieces], axis)
            for name in pieces[0].inputs
        }
        return joined | {"pixel_values": joined["pixel_values"].to(dtype)}

    def stem(self, inputs: Inputs) -> tuple[Tensor, list[Arguments]]:
        """The first block's input, and every block's other arguments. The ends must be bound."""
        recorded = self._stand_ins.record(lambda: self._owner.get_image_features(**inputs, return_dict=True))
        return recorded.inputs[0], recorded.arguments

    def features(self, inputs: Inputs, outputs: Mapping[int, Tensor]) -> Tensor:
        """(levels, image tokens, hidden), from the `outputs` of the blocks that are read. The ends must be bound.

        The first level replaces the tokens' embeddings, and each further one is added to one more layer's output.
        """
        with self._stand_ins.answering(lambda block, hidden, _: outputs.get(block, hidden)):
            found = self._owner.get_image_features(**inputs, return_dict=True)
        levels = [found.pooler_output, *(getattr(found, "deepstack_features", None) or [])]
        return torch.stack([torch.cat([part.flatten(0, -2) for part in tree_leaves(level)]) for level in levels])

    def positions(self, input_ids: Tokens, images: Sequence[Piece]) -> Tokens:
        """(3, tokens): the rotary positions of one row, in a family whose images have a grid."""
        if not images:
            return np.tile(np.arange(len(input_ids)), (3, 1))
        row, grids = torch.from_numpy(input_ids)[None], torch.cat([image.inputs["image_grid_thw"] for image in images])
        kinds = (row == self.image_token).int()
        return self._owner.get_rope_index(row, mm_token_type_ids=kinds, image_grid_thw=grids)[0][:, 0].numpy()


def _attend_in_segments(
    _module: nn.Module,
    *parts: Tensor,
    scaling: float,
    dropout: float,
    cu_seq_lens_q: Tensor | None = None,
    max_length_q: int | None = None,
    **_: Any,
) -> tuple[Tensor, None]:
    """Arguments have the names under which transformers passes them."""
    require_hook(cu_seq_lens_q is not None and max_length_q is not None, "the attention of Qwen's vision towers")
    assert cu_seq_lens_q is not None and max_length_q is not None
    query, key, value = (part[0].transpose(0, 1) for part in parts)
    return segment_attention(query, key, value, cu_seq_lens_q, max_length_q, scaling, dropout)[None], None


def is_projector(entry: Entry) -> bool:
    return not _PROJECTORS.isdisjoint(entry.names[0].split("."))


def _patches_per_token(config: Any) -> int:
    vision = config.vision_config
    if tokens := getattr(config, "mm_tokens_per_image", None):
        return (vision.image_size // vision.patch_size) ** 2 // tokens
    return (getattr(config, "scale_factor", None) or vision.spatial_merge_size) ** 2
