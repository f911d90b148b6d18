# @package _global_
# The paper's Figure 6. Its dimensions are unknown, so this scales the 3B shape's hidden size, MLP size and heads.
experiment: width
system:
  placement: host
model:
  layers: 28
memory:
  # The engine uses a disk only where the system names one.
  disk_gb: ${lookup:${system.name},{megatrain:${if_set:${system.disk_dir},null,0}},null}
hydra:
  mode: MULTIRUN
  sweeper:
    params:
      model: 3b
      model.width: 1,1.5,2,2.5,3,3.5,4,4.5,5
      system: megatrain,megatrain_auto,zero3,fsdp
