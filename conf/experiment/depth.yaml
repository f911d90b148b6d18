# @package _global_
# The paper's Table 5 and Figure 5: the 7B width at growing depth.
experiment: depth
system:
  placement: host
memory:
  # Only the systems that name a disk may use one.
  disk_gb: ${if_set:${system.disk_dir},null,0}
hydra:
  mode: MULTIRUN
  sweeper:
    params:
      model: 7b
      model.layers: 28,42,56,84,132,180
      system: megatrain,megatrain_auto,zero3,fsdp
