# @package _global_
# Every system, on workloads that fit 128 GiB of RAM.
experiment: headline
system:
  placement: host
train:
  steps: 4
hydra:
  mode: MULTIRUN
  sweeper:
    params:
      model: reference,3b
      train.batch_size: 16,96
      system: megatrain,megatrain_auto,zero3,zero3_tuned,reflow,infinity,fsdp,native
