# @package _global_
# The paper's Table 3: fine-tune on 70% of MetaMathQA, and score exact match on the rest. Its batch, learning rate and
# number of epochs are unknown.
experiment: accuracy
system:
  placement: host
data:
  path: meta-math/MetaMathQA
  holdout: ${if_set:${data.eval_path},null,0.3}
train:
  batch_size: 96
measure:
  exact_match: true
hydra:
  mode: MULTIRUN
  sweeper:
    params:
      model.path: Qwen/Qwen2.5-7B,Qwen/Qwen2.5-14B
      system: untuned,megatrain,zero3,infinity,native
