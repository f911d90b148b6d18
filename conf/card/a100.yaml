# @package _global_
# The 80 GB model. 70% of a stated peak of 312 TFLOPS and 84% of 1,935 GB a second, on PCIe 4.
memory:
  gpu_gb: 83
rates:
  tflops: 218
  bandwidth_gb: 1620
  link_gb: 20
