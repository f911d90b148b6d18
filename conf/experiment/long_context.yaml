# @package _global_
# The paper's Table 7, with its rows in a step for each context.
experiment: long_context
system:
  placement: host
train:
  batch_size: ${lookup:${train.seq_len},{1024:158,8192:25,32768:6},1}
  steps: 3
hydra:
  mode: MULTIRUN
  sweeper:
    params:
      model: 7b
      train.seq_len: 1024,8192,32768,131072,262144,524288
