# @package _global_
# The largest model that each system, and each of the engine's ways to store fewer bytes, trains on this machine.
experiment: capacity
memory:
  # The engine uses a disk only where the system names one.
  disk_gb: ${lookup:${system.name},{megatrain:${if_set:${system.disk_dir},null,0}},null}
train:
  batch_size: 8
  steps: 2
hydra:
  mode: MULTIRUN
  sweeper:
    params:
      model: 3b,7b,14b,32b,72b,120b
      system: >-
        megatrain,megatrain_in_backward,megatrain_disk,megatrain_int8,megatrain_bf16,megatrain_int8_bf16,
        megatrain_adafactor,megatrain_adafactor_bf16,zero3,zero3_tuned,reflow,infinity,fsdp,native
