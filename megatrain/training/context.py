"""Rows longer than a pretrained model knows, and the RoPE settings that stretch it."""

from typing import Any

from transformers import PreTrainedConfig
from transformers.modeling_rope_utils import ROPE_INIT_FUNCTIONS

from megatrain.config.schema import ModelConfig
from megatrain.errors import InputError, require_choice
from megatrain.model.positions import configured_positions

_STRETCHES = ("default", "linear", "yarn")


def override_rope(config: PreTrainedConfig, model: ModelConfig) -> None:
    if (model.rope_type, model.rope_factor, model.rope_theta) == (None, None, None):
        return
    text = config.get_text_config()
    rope = _rope(text)
    if not rope:
        raise InputError(f"The model type {config.model_type!r} has no RoPE settings to override.")
    require_choice("model.rope_type", model.rope_type, _STRETCHES)
    if model.rope_theta:
        rope["rope_theta"] = model.rope_theta
    if model.rope_type is None and model.rope_factor is None:
        return
    kind = model.rope_type or (rope["rope_type"] if rope["rope_type"] in ROPE_INIT_FUNCTIONS else "yarn")
    if (kind == "default") != (model.rope_factor is None):
        raise InputError("model.rope_factor goes with model.rope_type=linear or yarn, and each of those needs it.")
    unstretched = rope.get("original_max_position_embeddings") or text.max_position_embeddings
    if kind != rope["rope_type"]:
        for key in rope.keys() - {"rope_theta", "partial_rotary_factor"}:
            del rope[key]
    rope["rope_type"] = kind
    if model.rope_factor:
        rope["factor"] = model.rope_factor
    if kind == "yarn":
        rope["original_max_position_embeddings"] = unstretched
    text.max_position_embeddings = int(unstretched * (model.rope_factor or 1))


def context_warning(config: PreTrainedConfig, seq_len: int) -> str | None:
    known, rope = configured_positions(config), _rope(config.get_text_config())
    if not (known and rope) or seq_len <= known:
        return None
    factor = -(-seq_len // (rope.get("original_max_position_embeddings") or known))
    return (
        f"Rows of {seq_len:,} tokens are longer than the {known:,} that this model is set up for, with "
        f"{', '.join(f'{key}={value}' for key, value in rope.items() if not isinstance(value, list))}. "
        f"model.rope_type=yarn model.rope_factor={factor} stretches its positions, and model.rope_theta sets the base."
    )


def _rope(text: PreTrainedConfig) -> dict[str, Any]:
    """Where kinds of layer differ, those with full attention are the ones that see far."""
    rope = getattr(text, "rope_parameters", None) or {}
    return rope.get("full_attention") or (rope if "rope_type" in rope else {})
