"""Counts what planning needs to know, from the shapes of a model's parameters and from its configuration."""

from collections.abc import Iterable
from typing import TYPE_CHECKING

import torch
from torch import nn
from transformers import PreTrainedConfig

from megatrain.model import routers
from megatrain.model.attention import MASK_FREE, PACKED, key_size
from megatrain.model.experts import is_stack_of_experts
from megatrain.model.size import ModelSize, TowerSize
from megatrain.model.tower import Tower, is_projector
from megatrain.model.units import Entry, Unit

if TYPE_CHECKING:
    from megatrain.model.decoder import Decoder

_WITHOUT_ATTENTION = ("linear_attention", "mamba", "conv", "moe", "mlp")  # among a config's `layer_types`


def count(decoder: "Decoder") -> ModelSize:
    config, structure = decoder.config, decoder.structure
    hidden, attention = structure.hidden_size, config._attn_implementation
    chosen = structure.chosen_experts or 1
    widths, active = zip(*(_layer(unit, hidden, chosen, decoder.has_experts) for unit in decoder.layers), strict=True)
    # Layers differ in their attention only where transformers gives each a configuration of its own.
    configs = list(config.per_layer_config) if config.is_heterogeneous else [config]
    heads, attention_widths, key_widths = zip(*map(_attention, configs), strict=True)
    masks = attention not in (MASK_FREE, PACKED)
    windows = [getattr(each, name, None) for each in configs for name in ("sliding_window", "attention_chunk_size")]
    stacks = [sum(entry.placeholder.numel() for entry in unit.entries if entry.is_grouped) for unit in decoder.layers]
    expert_weights = max(stacks)
    of_stacks = [stack.placeholder.shape for unit in decoder.layers for stack in unit.stacks]
    # A dense layer among the sparse ones may be the widest once the copies are left out.
    is_sparse_everywhere = expert_weights and all(
        stack or width <= max(widths) - 2 * chosen * hidden for stack, width in zip(stacks, widths, strict=True)
    )
    adapted = _matrices([each.base for each in decoder.adapted.low_ranks] if decoder.adapted else [], chosen)
    return ModelSize(
        embedding=decoder.embedding.size,
        layers=tuple(unit.size for unit in decoder.layers),
        head=None if decoder.head is decoder.embedding else decoder.head.size,
        hidden=hidden,
        vocabulary=decoder.vocabulary,
        activation_width=max(widths),
        unfused_heads=max(heads) if attention == "eager" else 0,
        window=min(filter(None, windows), default=None) if masks else None,
        active=active,
        attention_width=sum(attention_widths) // len(configs),
        key_width=max(key_widths),
        direct_head=decoder.projection is not None,
        factors=sum(_factors(entry.placeholder.shape) for unit in decoder.units for entry in unit.trained),
        sliceable=decoder.abilities.replaceable_attention and not (masks or structure.linked_width or decoder.tower),
        has_experts=decoder.has_experts,
        expert_weights=expert_weights,
        experts=max((shape[0] for shape in of_stacks), default=0),
        expert_size=max((shape[1:].numel() for shape in of_stacks), default=0),
        largest_core=max(len(unit.core) for unit in decoder.layers),
        experts_train=any(entry.is_grouped for unit in decoder.layers for entry in unit.trained),
        copied_width=2 * chosen * hidden if is_sparse_everywhere else 0,
        adapted_width=sum(map(sum, adapted)) // len(decoder.layers),
        router_loss=bool(routers.loss_coefficient(decoder.model)),
        derived_width=2 * hidden + (getattr(config, "intermediate_size", None) or 0)
        if decoder.abilities.plain_layers
        else 0,
        frozen=tuple(unit.size - unit.trained_size for unit in decoder.by_residence),
        lowest_trained=decoder.lowest_trained,
        linked_width=structure.linked_width,
        other_layers=sum(kind in _WITHOUT_ATTENTION for kind in getattr(config, "layer_types", None) or []),
        loops=bool(structure.kernels.slow_path(torch.device("cuda"), decoder.dtype)),
        tower_units=tuple(unit.size for unit in decoder.tower.units) if decoder.tower else (),
        tower=_tower(decoder.tower) if decoder.tower else TowerSize(),
    )


def _tower(tower: Tower) -> TowerSize:
    config, depth, per_token = tower.config, len(tower.blocks), tower.patches_per_token
    width = getattr(config, "embed_dim", None) or config.hidden_size
    differentiated = depth - tower.lowest_trained

    def flops(entries: Iterable[Entry]) -> float:
        """Of one product with each matrix, for a patch. The projector meets a token's patches together."""
        return sum(2 * _weights([entry], 1) / (per_token if is_projector(entry) else 1) for entry in entries)

    projector = [entry for entry in tower.ends.entries if is_projector(entry)]
    reached = [entry for unit in tower.blocks[tower.lowest_trained :] for entry in unit.entries]
    is_deep = tower.trains and len(projector) > 1  # a norm or a matrix comes before its last one
    to_inputs = flops([*reached, *projector]) if differentiated or is_deep else 0
    to_weights = flops(entry for unit in tower.units for entry in unit.trained)
    whole = getattr(config, "fullatt_block_indexes", None) or range(depth)  # the others' windows cost next to nothing
    return TowerSize(
        patches_per_token=per_token,
        width=width,
        pixels=3 * config.patch_size**2 * getattr(config, "temporal_patch_size", 1),
        activation_width=_layer(tower.blocks[0], width, 1, False)[0],
        held_outputs=differentiated + (2 if differentiated else 1) * len(tower.read) + 1,
        levels=tower.levels,
        tile_patches=None if tower.sight.tile_axis is None else (config.image_size // config.patch_size) ** 2,
        forward_flops=(flops(tower.entries), 4 * width * len(whole)),
        backward_flops=(to_inputs + to_weights, 8 * width * sum(block >= tower.lowest_trained for block in whole)),
        recomputed=differentiated / depth,
    )


def active_weights(decoder: "Decoder", entries: Iterable[Entry]) -> int:
    """How many matrix weights one token is multiplied by, among these entries."""
    return _weights(list(entries), decoder.structure.chosen_experts or 1)


def _weights(entries: list[Entry], chosen: int) -> int:
    weights = sum(shape.numel() for shape in _matrices(entries, chosen))
    for entry in entries:
        if base := entry.adapts:
            size = entry.placeholder.numel()
            weights += size // len(base.placeholder) * chosen if is_stack_of_experts(base) else size
    return weights


def _matrices(entries: Iterable[Entry], chosen: int) -> list[torch.Size]:
    """Adapters are left out. They save only their base's input, in its place, and their own narrow result."""
    used: list[torch.Size] = []
    for entry in entries:
        if entry.decays and not entry.adapts and not isinstance(entry.owners[0][0], nn.Embedding):
            shape = entry.placeholder.shape
            used += [shape[1:]] * chosen if is_stack_of_experts(entry) else [shape]
    return used


def _layer(unit: Unit, hidden: int, chosen: int, has_experts: bool) -> tuple[int, int]:
    """The inputs and outputs of the matrices that a token meets, and their weights."""
    used = _matrices(unit.entries, chosen)
    norms = sum("Norm" in type(entry.owners[0][0]).__name__ for entry in unit.entries)
    # Measured against Llama's two norms and seven matrices: each further norm saves one more hidden state,
    # routing three, and each matrix that is fused away one and a half more than its inputs and outputs say.
    more = max(0, norms - 2) + 3 * has_experts + 1.5 * max(0, 7 - len(used))
    return sum(sum(shape[:2]) for shape in used) + int(more * hidden), _weights(unit.entries, chosen)


def _attention(config: PreTrainedConfig) -> tuple[int, int, int]:
    """The number of heads, their total width, and the keys' width. Latent attention's values are narrower."""
    heads = getattr(config, "num_attention_heads", None) or 0
    key = heads and key_size(config)
    value = getattr(config, "v_head_dim", None) or key
    return heads, heads * (key + value) // 2, (getattr(config, "num_key_value_heads", None) or heads) * key


def _factors(shape: torch.Size) -> int:
    return shape.numel() if len(shape) < 2 else shape[:-2].numel() * sum(shape[-2:])
