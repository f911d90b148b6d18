# @package _global_
# 70% of a stated peak of 312 TFLOPS and 84% of 1,555 GB a second, on PCIe 4.
memory:
  gpu_gb: 40
rates:
  tflops: 218
  bandwidth_gb: 1300
  link_gb: 20
