# @package _global_
# The paper's Table 9, under a cap on GPU memory. The batches are those that it gives for the 24 GB card.
experiment: small_gpu
system:
  placement: host
train:
  batch_size: ${lookup:${model.name},{3b:7,7b:5,14b:3},3}
hydra:
  mode: MULTIRUN
  sweeper:
    params:
      memory.gpu_gb: 48,24
      model: 3b,7b,14b
      system: megatrain,zero3
