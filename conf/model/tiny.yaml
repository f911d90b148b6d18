# Small enough to train on any CPU in seconds.
name: tiny
shape:
  model_type: qwen2
  num_hidden_layers: 4
  hidden_size: 128
  intermediate_size: 384
  num_attention_heads: 4
  num_key_value_heads: 2
  vocab_size: 512
  tie_word_embeddings: true
