"""A small configuration of any model type in transformers, with every kind of layer that its full one has."""

import copy
import dataclasses

from transformers import CONFIG_MAPPING, PreTrainedConfig
from transformers.models.auto.modeling_auto import MODEL_FOR_CAUSAL_LM_MAPPING_NAMES

from tests.reference import VOCABULARY

DEPTH = 4

_SIZES = {
    VOCABULARY: "vocab_size vocab_size_per_layer_input decoder_vocab_size",
    64: """max_position_embeddings n_positions max_seq_len n_ctx max_target_positions context_length mamba_d_ssm""",
    48: """intermediate_size intermediate_size_mlp dense_intermediate_size ffn_dim ffn_hidden_size decoder_ffn_dim dff
        encoder_ffn_dim d_inner dim_ff feed_forward_size""",
    32: """hidden_size d_model n_embd emb_dim embedding_size embedding_dim embed_dim word_embed_proj_dim lru_width
        input_embedding_size output_embedding_size out_hidden_size attention_hidden_size vision_output_dim
        projector_input_dim projector_output_dim output_proj_dims ple_embed_dim""",
    16: """moe_intermediate_size shared_expert_intermediate_size shared_intermediate_size expert_ffn_hidden_size
        moe_shared_expert_intermediate_size kv_lora_rank q_lora_rank o_lora_rank qk_head_dim index_head_dim
        router_hidden_size ngram_vocab_size_base position_embedding_size""",
    8: """head_dim swa_head_dim d_head dim_head kv_channels qk_nope_head_dim qk_rope_head_dim v_head_dim num_experts
        num_local_experts n_routed_experts moe_num_experts linear_key_head_dim linear_value_head_dim linear_head_dim
        mamba_d_head mamba_head_dim mamba_n_heads mamba_num_heads mamba_d_state ssm_state_size state_size hc_lowrank
        hidden_size_per_layer_input adapter_rank laurel_rank gated_norm_rank make_ngram_vocab_size_divisible_by""",
    4: """num_attention_heads n_head n_heads num_heads attention_heads decoder_attention_heads encoder_attention_heads
        swa_num_attention_heads linear_num_value_heads linear_num_heads rotary_dim chunk_size mamba_chunk_size
        mamba_dt_rank time_step_rank attention_chunk_size zero_expert_num""",
    3: "sliding_window sliding_window_size window_size attention_window_size",
    2: """num_key_value_heads swa_num_key_value_heads num_kv_heads num_experts_per_tok num_experts_per_token moe_k
        moe_topk n_group n_groups linear_num_key_heads index_n_heads o_groups heads_per_ngram eos_token_id""",
    1: "topk_group first_k_dense_replace num_dense_layers bos_token_id decoder_start_token_id",
    0: "pad_token_id",
}
SIZES = {name: size for size, names in _SIZES.items() for name in names.split()}
SIZES |= dict.fromkeys(("num_hidden_layers", "n_layer", "n_layers", "num_layers", "decoder_layers", "depth"), DEPTH)

_LATENT = {"num_key_value_heads": 4}
_SECTIONS = {"rope_parameters": {"rope_type": "default", "rope_theta": 1e4, "mrope_section": [2, 1, 1]}}
_GEMMA4 = {
    "num_hidden_layers": 6,
    "layer_types": ["sliding_attention", "full_attention"] * 3,
    "num_kv_shared_layers": 4,
    "global_head_dim": 16,
    "final_logit_softcapping": 1.0,
}
_CODES = {"base_channels": 32, "channel_multiplier": [1], "codebook_size": 8}
_MIXED = {"layer_types": ["conv", "full_attention"] * 2}
# What sizes alone do not settle, by the type of the configuration that holds it.
FURTHER = {
    "bamba": {"attn_layer_indices": [1]},
    "gemma4_text": {**_GEMMA4, "enable_moe_block": True, "num_experts": 8, "top_k_experts": 2}
    # With a narrower input to each layer, the weights' last bit moves plain gradients by more than the tests allow.
    | {"moe_intermediate_size": 16, "hidden_size_per_layer_input": 24},
    "gemma4_unified_text": _GEMMA4,
    "gemma4": {"vision_config": {}, "audio_config": {}},
    "granitemoehybrid": {"layer_types": ["linear_attention", "full_attention"] * 2},
    "jamba": {"attn_layer_period": 2, "attn_layer_offset": 1},
    "lfm2": _MIXED,
    "lfm2_moe": _MIXED,
    "mamba2": {"num_heads": 8},
    "qwen4_exp_text": {
        "ple_layer_ids": [3],
        "indexer_n_heads": 2,
        "indexer_kv_heads": 1,
        "indexer_head_dim": 8,
        "indexer_budget": 4,
        "indexer_compress_ratio": 2,
    },
    "deepseek_v2": {"num_experts_per_tok": 2, "n_group": 2, "topk_group": 1, "topk_method": "group_limited_greedy"},
    "dots1": {"n_routed_experts": 8, "num_experts_per_tok": 2, "n_shared_experts": 1},
    "gpt_neo": {"attention_types": [[["global", "local"], 2]]},
    "gemma3n_text": {"num_kv_shared_layers": 0},
    "youtu": {"pad_token_id": None},  # or transformers zeroes that row of the embedding as it loads
    "git": {"vision_config": {"num_hidden_layers": 1}},
    "glm5_next_text": {"qk_rope_head_dim": 0, "qk_head_dim": 8},
    "zaya": {"num_experts_per_tok": 1},
    **{name: {"num_experts": 8} for name in ("qwen3_moe", "kimi_linear", "kolibri1", "mellum")},
    "bailing_hybrid": {"num_local_experts": 8, "num_experts_per_tok": 2, "n_group": 2},
    "roc_bert": {"shape_vocab_size": VOCABULARY, "shape_embed_dim": 16, "pronunciation_embed_dim": 16},
    "emu3": {"vocabulary_map": {"<image>": 3, "<|extra_200|>": 4}},
    "chameleon": {"vocabulary_map": {"<image>": 3}},
    "emu3_vqgan": _CODES,
    "chameleon_vqgan": _CODES,
    "reformer": {"axial_pos_embds": False, "attn_layers": ["local"] * DEPTH},
    "xmod": {"default_language": "en_XX"},
    "zamba": {"layers_block_type": ["linear_attention", "hybrid"] * 2},
    "cohere_compass_text": {"rope_parameters": {"full_attention": _SECTIONS["rope_parameters"]}},
    "cosmos3_edge_text": _SECTIONS,
    "dbrx": {"attn_config": {"rope_theta": 1e4, "kv_n_heads": 2, "clip_qkv": 8.0}},
    "zamba2": {"layers_block_type": ["linear_attention", "hybrid"] * 2},
    **dict.fromkeys(("glm4v_text", "glm_ocr_text", "paddleocr_vl_text"), _SECTIONS),
    "glm4v_moe_text": {**_SECTIONS, "partial_rotary_factor": 1.0},
    **dict.fromkeys(("qwen2_vl_text", "qwen2_5_vl_text", "qwen3_vl_text", "qwen3_vl_moe_text"), _SECTIONS),
}


def small(model_type, **changes):
    """`changes` go to the text model."""
    kind = CONFIG_MAPPING[model_type]
    if model_type.startswith("musicgen"):  # it has no defaults
        return kind(text_encoder={"model_type": "t5"}, audio_encoder={"model_type": "encodec"}, decoder={})
    fields = _fields(kind())
    fields.get("text_config", fields).update(changes)
    return kind(**fields)


def small_whole(family, **changes):
    """Some text models are published only within a multimodal one."""
    return small(family if family in MODEL_FOR_CAUSAL_LM_MAPPING_NAMES else family.removesuffix("_text"), **changes)


def _fields(full):
    known = vars(full)
    declared = {field.name for field in dataclasses.fields(full)} - {"layer_types"}
    fields = {
        name: SIZES[name]
        for name in declared & SIZES.keys()
        if isinstance(known.get(name), int)
        or name in ("head_dim", "pad_token_id", "eos_token_id", "num_key_value_heads")
    }
    fields |= {
        name: 0.0 for name in declared if ("drop" in name or "jitter" in name) and isinstance(known.get(name), float)
    }
    if known.get("kv_lora_rank"):
        fields |= _LATENT
    if "is_decoder" in declared:
        fields["is_decoder"] = True
    kinds = list(dict.fromkeys(known.get("layer_types") or []))
    if len(kinds) > 1:
        fields["layer_types"] = [kinds[layer % len(kinds)] for layer in range(DEPTH)]
    for name, inner in full.sub_configs.items():
        part = known.get(name)
        if part is None and name in FURTHER.get(full.model_type, {}):
            part = CONFIG_MAPPING[f"{full.model_type}_{name.removesuffix('_config')}"]()
        if isinstance(part, PreTrainedConfig):
            fields[name] = _fields(part) | ({"model_type": part.model_type} if inner is not type(part) else {})
    for name, value in FURTHER.get(full.model_type, {}).items():
        fields[name] = fields[name] | value if name in full.sub_configs else copy.deepcopy(value)
    return fields
