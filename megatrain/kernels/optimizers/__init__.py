"""The arithmetic of AdamW and Adafactor, on the CPU and on the GPU. `optim` decides when and where it runs."""
