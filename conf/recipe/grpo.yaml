# @package _global_
# GRPO on the model that model.path names, rewarding the right final answer. A twentieth of the prompts is held out.
data:
  holdout: ${if_set:${data.eval_path},null,0.05}
  eval_rows: 128
train:
  loss: grpo
  reward: exact_match
  batch_size: 32
  eval_every: 25
