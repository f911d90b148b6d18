# @package _global_
# 70% of a stated peak of 362 TFLOPS and 84% of 864 GB a second, on PCIe 4.
memory:
  gpu_gb: 46
rates:
  tflops: 253
  bandwidth_gb: 720
  link_gb: 20
