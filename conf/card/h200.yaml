# @package _global_
# As measured, but for its memory's rate, which is 84% of a stated 4,800 GB a second.
memory:
  gpu_gb: 147
rates:
  tflops: 700
  bandwidth_gb: 4000
  link_gb: 41
