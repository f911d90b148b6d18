# @package _global_
# As measured.
memory:
  gpu_gb: 83
rates:
  tflops: 700
  bandwidth_gb: 2800
  link_gb: 41
