"""What each of the engine's own threads does first."""

import torch


def bind_thread(device: torch.device | None) -> None:
    """A new thread's current device is GPU 0. Its first CUDA call would make a context there, of about 0.5 GB."""
    if device is not None and device.type == "cuda":
        torch.cuda.set_device(device)
