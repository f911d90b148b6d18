# @package _global_
# No double buffering: an upload waits for the arithmetic, and the arithmetic for the upload.
system:
  weight_slots: 1
