# DeepSpeed's overlapped CPU optimizer, with the bf16 weights on the GPU.
name: reflow
liger: true
