# @package _global_
# The paper's Table 4: one part of the engine is switched at a time. The interval is fixed, so that the plan does not
# spend the memory that a switch frees.
experiment: ablation
system:
  placement: host
  checkpoint_interval: 1
hydra:
  mode: MULTIRUN
  sweeper:
    params:
      model: 14b
      ablation: none,one_weight_slot,one_gradient_slot,interval_4,no_overlap,no_compile
