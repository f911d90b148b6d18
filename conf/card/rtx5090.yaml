# @package _global_
# 70% of a stated peak of 210 TFLOPS and 84% of 1,792 GB a second, on PCIe 5.
memory:
  gpu_gb: 32
rates:
  tflops: 147
  bandwidth_gb: 1500
  link_gb: 41
