# DeepSpeed ZeRO-3 with weights and optimizer on the CPU, and stock kernels: the paper's baseline.
name: zero3
