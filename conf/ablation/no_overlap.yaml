# @package _global_
# The next forward pass waits for the whole update.
system:
  overlap_update: false
