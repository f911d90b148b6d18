# @package _global_
# The paper's Figure 4. Host memory does not depend on the batch, and peaks by the second step.
experiment: host_memory
system:
  placement: host
train:
  batch_size: 8
  steps: 2
memory:
  # The engine uses a disk only where the system names one.
  disk_gb: ${lookup:${system.name},{megatrain:${if_set:${system.disk_dir},null,0}},null}
hydra:
  mode: MULTIRUN
  sweeper:
    params:
      model: 7b,14b,32b,72b,120b
      system: megatrain,megatrain_auto,zero3,zero3_tuned,reflow,infinity,fsdp
