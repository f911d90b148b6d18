# The shape of Qwen2.5-3B.
name: 3b
shape:
  model_type: qwen2
  num_hidden_layers: 36
  hidden_size: 2048
  intermediate_size: 11008
  num_attention_heads: 16
  num_key_value_heads: 2
  vocab_size: 151936
  tie_word_embeddings: true
  rope_theta: 1000000.0
