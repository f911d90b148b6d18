# The shape of gpt-oss-120b, with its routers' balancing loss on.
name: 120b
shape:
  model_type: gpt_oss
  num_hidden_layers: 36
  hidden_size: 2880
  intermediate_size: 2880
  num_local_experts: 128
  num_experts_per_tok: 4
  num_attention_heads: 64
  num_key_value_heads: 8
  vocab_size: 201088
  output_router_logits: true
