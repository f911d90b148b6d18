"""A process group of one, which DeepSpeed and FSDP need, without a launcher or a port."""

import os
import sys
import warnings

import torch
import torch.distributed as dist


def join_alone(backend: str) -> None:
    """A run that has ranks of its own keeps their group."""
    warnings.filterwarnings("ignore", r"barrier\(\): using the device under current context")
    if dist.is_initialized():
        if torch.cuda.is_available():  # DeepSpeed takes this for its GPU's number, but a task may see only its own
            os.environ["LOCAL_RANK"] = str(torch.cuda.current_device())
        return
    os.environ.update(RANK="0", LOCAL_RANK="0", WORLD_SIZE="1")  # DeepSpeed reads them
    if sys.platform == "linux":  # there are no peers, so nothing should listen beyond this machine
        os.environ.update(GLOO_SOCKET_IFNAME="lo", NCCL_SOCKET_IFNAME="lo")
    dist.init_process_group(backend, store=dist.HashStore(), rank=0, world_size=1)
