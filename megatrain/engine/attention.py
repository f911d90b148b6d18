"""Gives a model attention that needs no mask, where its own would build one or could not keep packed rows apart."""

from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn
from transformers import AttentionInterface, AttentionMaskInterface, PreTrainedModel
from transformers.integrations.sdpa_attention import sdpa_attention_forward

from megatrain.engine.row_attention import row_attention
from megatrain.errors import Unsupported

MASK_FREE, PACKED = "mask_free", "packed"

_KNOWN_LAYERS = {"full_attention", "sliding_attention"}
_LONGEST_EAGER = 4096  # up to here, capped attention is faster with its scores in memory than in blocks


def choose_attention(model: PreTrainedModel, stack: nn.ModuleList, seq_len: int, packed: bool) -> None:
    config = model.config.get_text_config()
    replaceable = (
        model.is_backend_compatible()
        and _KNOWN_LAYERS.issuperset(getattr(config, "layer_types", None) or ())
        and not any(isinstance(module, nn.Conv1d) for module in stack.modules())
    )
    if packed and not replaceable:
        raise Unsupported(f"Rows cannot be packed for the model type {config.model_type!r}: they would see each other.")
    has_sinks = any(name.endswith(".sinks") for name, _ in stack.named_parameters())
    windowed = (getattr(config, "sliding_window", None) or seq_len + 1) <= seq_len
    if getattr(config, "attn_logit_softcapping", None):
        wanted = seq_len > _LONGEST_EAGER
    else:
        wanted = has_sinks or (windowed and config._attn_implementation == "sdpa")
    if packed or (replaceable and wanted):
        for name in (MASK_FREE, PACKED):
            AttentionInterface.register(name, _attend)
            AttentionMaskInterface.register(name, _window_for_mask)
        model.config._attn_implementation = PACKED if packed else MASK_FREE


def packed_arguments(lengths: Sequence[int], longest: int, device: torch.device) -> dict[str, Any]:
    """What a model needs besides the tokens, for one line that holds rows of these lengths."""
    positions = np.concatenate([np.arange(length) for length in lengths])
    return {
        "position_ids": torch.from_numpy(positions[None]).to(device),
        "cu_seq_lens_q": torch.tensor(np.cumsum([0, *lengths]), dtype=torch.int32, device=device),
        "max_length_q": longest,
    }


def _window_for_mask(*, config: Any, local_size: int | None = None, use_vmap: bool = False, **_: Any) -> int | None:
    """Takes the place of the function that builds masks. The model hands its result to `_attend`."""
    if use_vmap:  # which transformers asks for when a model adds a rule of its own
        raise Unsupported(f"The model type {config.model_type!r} has a mask that is neither causal nor a window.")
    return local_size


def _attend(
    module: nn.Module,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attention_mask: int | None,
    dropout: float = 0.0,
    scaling: float | None = None,
    softcap: float | None = None,
    s_aux: Tensor | None = None,
    cu_seq_lens_q: Tensor | None = None,
    max_length_q: int | None = None,
    **others: Any,
) -> tuple[Tensor, None]:
    """Arguments have the names under which transformers passes them."""
    window, sinks, bounds = attention_mask, s_aux, cu_seq_lens_q
    rows, _, length, size = query.shape
    lost_bounds = bounds is None and module.config._attn_implementation == PACKED  # type: ignore[union-attr]
    if lost_bounds or isinstance(window, Tensor) or others.get("position_bias") is not None:
        raise Unsupported(f"{type(module).__name__} needs a mask, so it cannot run packed rows or without one.")
    if bounds is None and sinks is None and not softcap and not window:
        return sdpa_attention_forward(module, query, key, value, None, dropout=dropout, scaling=scaling)
    if bounds is None:
        bounds = torch.arange(rows + 1, dtype=torch.int32, device=query.device) * length
    # Under autocast, rotary tables in fp32 leave queries and keys wider than values.
    flat = (part.to(value.dtype).transpose(1, 2).flatten(0, 1).contiguous() for part in (query, key, value))
    scale = size**-0.5 if scaling is None else scaling
    output, *_ = row_attention(
        *flat, sinks, bounds, max_length_q or length, scale, window or 0, softcap or 0.0, dropout
    )
    return output.unflatten(0, (rows, length)), None
