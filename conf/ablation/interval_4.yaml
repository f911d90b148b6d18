# @package _global_
# Keep every fourth layer's input, as the paper does.
system:
  checkpoint_interval: 4
