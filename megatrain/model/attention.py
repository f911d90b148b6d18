"""Gives a model attention without masks, where its own would build one, or could not take packed or sliced rows."""

from collections.abc import Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager, nullcontext
from dataclasses import dataclass, field
from importlib.util import find_spec
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn
from transformers import AttentionInterface, AttentionMaskInterface, PreTrainedConfig, PreTrainedModel
from transformers.integrations.sdpa_attention import sdpa_attention_forward

from megatrain.errors import Unsupported
from megatrain.kernels.attention.packed import has_flash, row_attention
from megatrain.kernels.attention.paged import paged_attention, store
from megatrain.kernels.attention.past import past_attention
from megatrain.kernels.attention.tree import tree_attention
from megatrain.kernels.attention.two_way import with_two_way_blocks
from megatrain.model.families import abilities_of
from megatrain.model.hooks import overwrite
from megatrain.model.size import SMALLEST_SLICE
from megatrain.model.skeleton import for_text, usual_attention

MASK_FREE, PACKED = "mask_free", "packed"

_LONGEST_CAPPED_EAGER = 8192  # no fused kernel caps scores, and eager attention is faster than blocks while it fits


@dataclass
class Past:
    """Goes to a layer that runs on one slice of a row. Without `memory`, only its keys and values are wanted."""

    memory: list[Tensor] = field(default_factory=list)  # the row's keys and values
    start: Tensor | None = None  # of the slice
    known: list[Tensor] = field(default_factory=list)  # the attention's results, if they were saved
    found: list[Tensor] = field(default_factory=list)  # those results in a forward pass; else keys and values


@dataclass
class Pages:
    """Goes to a layer that generates. If nothing is `stored`, the layer leaves its keys and values there."""

    stored: list[Tensor]  # the layer's pages of keys, and of values
    layout: list[Tensor]  # where the new tokens go. After the prompts, also the rows' table and lengths


@dataclass(frozen=True)
class Window:
    """Goes to a layer in the place of a sliding mask."""

    size: int

    def __getitem__(self, index: tuple[slice, ...]) -> "Window":
        """Gemma 4 slices its masks to the tokens whose logits are wanted, which in training is all of them."""
        if not all(isinstance(part, slice) and not (part.start or part.stop or part.step) for part in index):
            raise Unsupported("This model cuts its attention mask, so its rows cannot be computed without one.")
        return self


class FoundKeys(Exception):
    """Ends an eager layer early. A compiled one loses its unused remainder by itself."""


def choose_attention(
    model: PreTrainedModel, stack: nn.ModuleList, seq_len: int, packed: bool, sliced: bool, two_way: bool = False
) -> None:
    """With `two_way`, the tokens of an image attend to each other in both directions."""
    config = model.config.get_text_config()
    replaceable = abilities_of(config).replaceable_attention
    if packed and not abilities_of(config).packing:
        raise Unsupported(f"Rows cannot be packed for the model type {config.model_type!r}: they might see each other.")
    if sliced and not replaceable:
        raise Unsupported(f"Rows cannot be computed in slices for the model type {config.model_type!r}.")
    has_sinks = any(name.endswith(".sinks") for name, _ in stack.named_parameters())
    windowed = (getattr(config, "sliding_window", None) or seq_len + 1) <= seq_len
    wanted = has_sinks or windowed or seq_len > SMALLEST_SLICE
    if getattr(config, "attn_logit_softcapping", None):
        wanted = seq_len > _LONGEST_CAPPED_EAGER
    if packed or sliced or two_way or (replaceable and wanted):
        _use(model, PACKED if packed else MASK_FREE)


def packed_attention(model: PreTrainedModel) -> AbstractContextManager[None]:
    """For one batch that is packed although the others are not."""
    return _using(model, PACKED)


def own_attention(model: PreTrainedModel) -> AbstractContextManager[None]:
    """The attention that the model was built with, which takes transformers' masks and cache."""
    config = model.config.get_text_config()
    is_ours = config._attn_implementation in (MASK_FREE, PACKED)
    return _using(model, usual_attention(type(model), config)) if is_ours else nullcontext()


@contextmanager
def _using(model: PreTrainedModel, implementation: str) -> Iterator[None]:
    before = model.config.get_text_config()._attn_implementation
    _use(model, implementation)
    try:
        yield
    finally:
        _use(model, before)


def _use(model: PreTrainedModel, implementation: str) -> None:
    for name in (MASK_FREE, PACKED):
        AttentionInterface.register(name, _attend)
        AttentionMaskInterface.register(name, _window_for_mask)
    overwrite(model.config, "_attn_implementation", for_text(model.config, implementation))


def packs_faster(config: PreTrainedConfig, device: torch.device, dtype: torch.dtype) -> bool:
    """For rows of uneven lengths. Without the flash kernel, packed attention costs more than the padding did."""
    abilities = abilities_of(config)
    if not abilities.packs_on_kernels or (abilities.scan == "delta_rule" and not find_spec("fla")):
        return False
    dropout = getattr(config, "attention_dropout", None) or 0.0
    return all(
        has_flash(device, dtype, key_size(each), getattr(each, "attn_logit_softcapping", None), dropout)
        for each in (config.per_layer_config if config.is_heterogeneous else [config])
    )


def key_size(config: PreTrainedConfig) -> int:
    """Of one attention head."""
    if getattr(config, "kv_lora_rank", None):
        return config.qk_nope_head_dim + config.qk_rope_head_dim
    return getattr(config, "head_dim", None) or config.hidden_size // config.num_attention_heads


def packed_arguments(lengths: Sequence[int], longest: int, device: torch.device) -> dict[str, Any]:
    """What a model needs besides the tokens, for one line that holds rows of these lengths."""
    positions = np.concatenate([np.arange(length) for length in lengths])
    row_numbers = np.repeat(np.arange(len(lengths), dtype=np.int32), lengths)
    return {
        "position_ids": torch.from_numpy(positions[None]).to(device),
        "cu_seq_lens_q": torch.tensor(np.cumsum([0, *lengths]), dtype=torch.int32, device=device),
        "max_length_q": longest,
        "seq_idx": torch.from_numpy(row_numbers[None]).to(device),  # for a hybrid's convolutions
    }


def _window_for_mask(*, config: Any, local_size: int | None = None, use_vmap: bool = False, **_: Any) -> Window | None:
    """Takes the place of the function that builds masks. The model hands its result to `_attend`."""
    if use_vmap:  # which transformers asks for when a model adds a rule of its own
        raise Unsupported(f"The model type {config.model_type!r} has a mask that is neither causal nor a window.")
    return Window(local_size) if local_size else None


def _attend(
    module: nn.Module,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attention_mask: Window | None,
    dropout: float = 0.0,
    scaling: float | None = None,
    two_way_blocks: list[Tensor] | None = None,
    **others: Any,
) -> tuple[Tensor, None]:
    """Arguments have the names under which transformers passes them."""
    output, _ = _attend_causally(module, query, key, value, attention_mask, dropout, scaling, **others)
    if two_way_blocks is None:
        return output, None
    query, key, value = (part.to(value.dtype).transpose(1, 2).flatten(0, 1) for part in (query, key, value))
    rule = (scaling, attention_mask.size if attention_mask is not None else 0, dropout)
    return with_two_way_blocks(output.flatten(0, 1), query, key, value, two_way_blocks, *rule).view(output.shape), None


def _attend_causally(
    module: nn.Module,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attention_mask: Window | None,
    dropout: float = 0.0,
    scaling: float | None = None,
    softcap: float | None = None,
    s_aux: Tensor | None = None,
    cu_seq_lens_q: Tensor | None = None,
    max_length_q: int | None = None,
    past_slices: Past | None = None,
    prefix_tree: list[Tensor] | None = None,
    pages: Pages | None = None,
    **_: Any,
) -> tuple[Tensor, None]:
    window, sinks, bounds = attention_mask.size if attention_mask is not None else 0, s_aux, cu_seq_lens_q
    rows, _heads, length, size = query.shape
    is_unbounded = bounds is None and prefix_tree is None and pages is None
    if is_unbounded and module.config._attn_implementation == PACKED:  # type: ignore[union-attr]
        raise Unsupported(f"{type(module).__name__} is not told where packed rows start.")
    if is_unbounded and sinks is None and past_slices is None and not softcap and not window:
        return sdpa_attention_forward(module, query, key, value, None, dropout=dropout, scaling=scaling)
    value_size = value.shape[-1]
    if value_size < size:  # as in latent attention. The flash kernel wants one size, and zeros change nothing
        value = nn.functional.pad(value, (0, size - value_size))
    # Under autocast, rotary tables in fp32 leave queries and keys wider than values.
    flat = [part.to(value.dtype).transpose(1, 2).flatten(0, 1).contiguous() for part in (query, key, value)]
    rule = (size**-0.5 if scaling is None else scaling, window, softcap or 0.0, dropout)
    if prefix_tree is not None:
        return tree_attention(*flat, sinks, prefix_tree, *rule[:3])[0][None, ..., :value_size], None
    if past_slices is not None:
        return _attend_slice(flat, sinks, past_slices, rule)[None, ..., :value_size], None
    if pages is not None and bounds is None:
        return paged_attention(*flat, sinks, *pages.stored, *pages.layout, *rule[:3])[None, ..., :value_size], None
    if pages is not None and pages.stored:
        store(pages.stored[0], pages.stored[1], pages.layout[0], flat[1], flat[2])
    elif pages is not None:
        pages.stored.extend(flat[1:])
    if bounds is None:
        bounds = torch.arange(rows + 1, dtype=torch.int32, device=query.device) * length
    output = row_attention(*flat, sinks, bounds, max_length_q or length, *rule)[0]
    return output.unflatten(0, (rows, length))[..., :value_size], None


def _attend_slice(flat: list[Tensor], sinks: Tensor | None, past: Past, rule: tuple[Any, ...]) -> Tensor:
    query, key, value = flat
    if not past.memory:
        past.found.extend([key, value])
        if not torch.compiler.is_compiling():
            raise FoundKeys
        return query.new_zeros((*query.shape[:2], value.shape[2]))
    results = past_attention(*flat, *past.memory, sinks, past.start, past.known, *rule)
    past.found.extend([key, value] if torch.is_grad_enabled() else results)
    return results[0]
