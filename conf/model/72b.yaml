# The shape of Qwen2.5-72B.
name: 72b
shape:
  model_type: qwen2
  num_hidden_layers: 80
  hidden_size: 8192
  intermediate_size: 29568
  num_attention_heads: 64
  num_key_value_heads: 8
  vocab_size: 152064
  tie_word_embeddings: false
  rope_theta: 1000000.0
