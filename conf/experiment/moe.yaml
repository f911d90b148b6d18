# @package _global_
# Mixtures of experts, at a depth whose fp32 state the baselines can hold beside 128 GiB of RAM.
experiment: moe
model:
  layers: 8
measure:
  warmup_steps: 2
hydra:
  mode: MULTIRUN
  sweeper:
    params:
      model: qwen3_30b_a3b
      train.batch_size: 16,96
      system: megatrain,megatrain_int8,zero3,zero3_tuned,reflow,infinity,fsdp,fsdp_tuned,native,native_tuned
