# @package _global_
# The paper's Table 5 and Figure 5: the 7B width at growing depth.
experiment: depth
system:
  placement: host
memory:
  # The engine uses a disk only where the system names one.
  disk_gb: ${lookup:${system.name},{megatrain:${if_set:${system.disk_dir},null,0}},null}
hydra:
  mode: MULTIRUN
  sweeper:
    params:
      model: 7b
      model.layers: 28,42,56,84,132,180
      system: megatrain,megatrain_auto,zero3,fsdp
