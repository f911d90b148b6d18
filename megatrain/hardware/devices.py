"""The compute device, and the memory that is free on it and beside it."""

import re
from contextlib import AbstractContextManager, nullcontext
from functools import cache
from typing import Any

import torch

from megatrain.errors import Unsupported, first_line
from megatrain.hardware.machine import Resources, free_disk_bytes, free_host_bytes

DTYPES = {"bf16": torch.bfloat16, "fp32": torch.float32, "int16": torch.int16, "uint8": torch.uint8}


def choose_device(name: str | None = None) -> torch.device:
    device = torch.device(name or ("cuda" if torch.cuda.is_available() else "cpu"))
    if device.type == "cpu":
        return device
    if device.type != "cuda" or not torch.cuda.is_available():
        raise Unsupported(f"The device {name!r} is not available. The engine runs on a CUDA GPU or on the CPU.")
    return torch.device("cuda", torch.cuda.current_device() if device.index is None else device.index)


def on_device(device: torch.device) -> AbstractContextManager[Any]:
    return torch.cuda.device(device) if device.type == "cuda" else nullcontext()


def check_gpu(device: torch.device, dtype: torch.dtype) -> None:
    """Refuse a GPU that this PyTorch cannot use, or that would only emulate the arithmetic."""
    if device.type != "cuda":
        return
    gpu = torch.cuda.get_device_properties(device)
    _check_build(gpu.name, 10 * gpu.major + gpu.minor)
    if dtype == torch.bfloat16 and gpu.major < 8:
        raise Unsupported(f"The {gpu.name} has no bf16 arithmetic. It trains with train.dtype=fp32, more slowly.")


def _check_build(gpu_name: str, capability: int) -> None:
    """Machine code (sm_86) runs on later GPUs of its own generation, and PTX (compute_86) on all later ones.

    With the ending "a", either runs on that GPU alone. With "f", PTX too stays within its generation.
    """
    matches = (re.fullmatch(r"(sm|compute)_(\d+)([af]?)", name) for name in torch.cuda.get_arch_list())
    targets = [(match[1], int(match[2]), match[3]) for match in matches if match]

    def runs(kind: str, target: int, ending: str) -> bool:
        if ending == "a":
            return target == capability
        return target <= capability and (target // 10 == capability // 10 or (kind == "compute" and not ending))

    if targets and not any(runs(*target) for target in targets):
        age = "an older" if capability < min(target for _, target, _ in targets) else "a newer"
        raise Unsupported(f"This build of PyTorch has no kernels for the {gpu_name}. Install one for {age} CUDA.")


def check_triton() -> None:
    """Triton builds its link to the driver with a C compiler and Python's headers, on first use."""
    try:
        from triton.runtime import driver

        driver.active.get_current_target()
    except Exception as error:  # of the import, the compiler or the driver
        raise Unsupported(
            f"Triton cannot build its GPU kernels here: {first_line(error)[:200]} Install a C compiler and Python's "
            "headers, or do without it: system.compile=false system.placement=host system.share_update=false"
        ) from error


@cache
def has_triton() -> bool:
    try:
        check_triton()
    except Unsupported:
        return False
    return True


def free_resources(device: torch.device, disk_dir: str | None = None) -> Resources:
    if device.type == "cpu":
        return Resources(free_host_bytes(), None, free_disk_bytes(disk_dir))
    torch.cuda.empty_cache()
    host_bytes = free_host_bytes()
    # A GPU that shares the host's memory, as a DGX Spark's does, reports the page cache as taken.
    is_unified = bool(torch.cuda.get_device_properties(device).is_integrated)
    gpu_bytes = host_bytes if is_unified else torch.cuda.mem_get_info(device)[0]
    return Resources(host_bytes, gpu_bytes, free_disk_bytes(disk_dir), is_unified=is_unified)
