# PyTorch FSDP2 with CPU offload.
name: fsdp
