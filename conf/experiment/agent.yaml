# @package _global_
# Random rows that open with the same 3,000 tokens, as an agent's prompts do, and go on as those of `chat`.
experiment: agent
data:
  lengths: agent
train:
  seq_len: 7096
  steps: 8
measure:
  warmup_steps: 2
hydra:
  mode: MULTIRUN
  sweeper:
    params:
      model: 7b
      train.batch_size: 16,96
      system: megatrain,megatrain_int8,zero3,zero3_tuned,reflow,infinity,fsdp,fsdp_tuned,native,native_tuned
