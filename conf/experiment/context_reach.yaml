# @package _global_
# Long contexts beside ZeRO-3, which does not fit 7B's full depth into 128 GiB of RAM.
defaults:
  - long_context
  - _self_
experiment: context_reach
model:
  layers: 4
memory:
  gpu_gb: 80 # so that every card gives the same limits
measure:
  # Where speeds are compared, the warm-up has the full length, since a baseline prepares kernels for each length.
  warmup_tokens: ${lookup:${train.seq_len},{262144:65536,524288:65536},null}
hydra:
  sweeper:
    params:
      train.seq_len: 32768,131072,262144,524288
      system: megatrain,zero3_tuned
