# The shape of Qwen3-VL-8B, with its vision tower. Rows with images also need a processor, from data.tokenizer.
name: qwen3_vl_8b
shape:
  model_type: qwen3_vl
  tie_word_embeddings: false
  text_config:
    num_hidden_layers: 36
    hidden_size: 4096
    intermediate_size: 12288
    num_attention_heads: 32
    num_key_value_heads: 8
    head_dim: 128
    vocab_size: 151936
  vision_config:
    depth: 27
    hidden_size: 1152
    intermediate_size: 4304
    out_hidden_size: 4096
    deepstack_visual_indexes: [8, 16, 24]
