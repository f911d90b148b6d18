# The shape of Qwen2.5-32B.
name: 32b
shape:
  model_type: qwen2
  num_hidden_layers: 64
  hidden_size: 5120
  intermediate_size: 27648
  num_attention_heads: 40
  num_key_value_heads: 8
  vocab_size: 152064
  tie_word_embeddings: false
  rope_theta: 1000000.0
