# @package _global_
# 70% of a stated peak of 165 TFLOPS and 84% of 1,008 GB a second, on PCIe 4.
memory:
  gpu_gb: 24
rates:
  tflops: 116
  bandwidth_gb: 840
  link_gb: 20
