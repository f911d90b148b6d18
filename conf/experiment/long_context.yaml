# @package _global_
# The paper's Table 7, with its rows in a step for each context. From 128K on, one step is timed.
experiment: long_context
system:
  placement: host
train:
  batch_size: ${lookup:${train.seq_len},{1024:158,8192:25,32768:6},1}
  steps: ${lookup:${train.seq_len},{131072:2,262144:2,524288:2},3}
measure:
  # Two slices compile everything that a longer row needs.
  warmup_tokens: ${lookup:${train.seq_len},{131072:65536,262144:65536,524288:65536},null}
hydra:
  mode: MULTIRUN
  sweeper:
    params:
      model: 7b
      train.seq_len: 1024,8192,32768,131072,262144,524288
