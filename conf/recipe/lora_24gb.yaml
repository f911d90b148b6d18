# @package _global_
# LoRA on an unquantized 8B model, on a 24 GB card. With model.path, a larger base streams from host memory.
model:
  path: Qwen/Qwen3-8B
  lora_rank: 16
train:
  batch_size: 16
optim:
  schedule: cosine
  warmup_ratio: 0.03
