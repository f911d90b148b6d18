# @package _global_
# GRPO on random prompts of 200 tokens, with 8 replies of 512 to each. No reply ends early, and no group is skipped.
experiment: rl
train:
  loss: grpo
  reward: random
  samples: 8
  seq_len: 712
  steps: 4
generation:
  max_tokens: 512
hydra:
  mode: MULTIRUN
  sweeper:
    params:
      model: 7b
      train.batch_size: 32,64
      system: megatrain,trl
