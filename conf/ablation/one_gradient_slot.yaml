# @package _global_
# One gradient buffer: a gradient waits for the last one's download.
system:
  gradient_slots: 1
