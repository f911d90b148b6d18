# @package _global_
# 70% of a stated peak of 71 TFLOPS and 84% of 936 GB a second, on PCIe 4.
memory:
  gpu_gb: 24
rates:
  tflops: 50
  bandwidth_gb: 780
  link_gb: 20
