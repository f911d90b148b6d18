# @package _global_
# Eager layers and loss.
system:
  compile: false
