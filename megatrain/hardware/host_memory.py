"""Host memory that the GPU can read and write directly."""

import mmap
import os
import sys
import warnings
import weakref
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress

import numpy as np
import torch
from torch import Tensor

from megatrain.errors import SpeedWarning


def allocate_host(size_bytes: int, pinned: bool, zero: Callable[[Tensor], object] = Tensor.zero_) -> Tensor:
    """Zeroed bytes on huge pages, pinned in place. They are freed with the last view of them.

    PyTorch's pinned allocator rounds sizes up to a power of two, and is many times slower.
    `zero` takes the page faults, on every core. A page lies on the NUMA node of the thread that touches it first.
    """
    region = mmap.mmap(-1, size_bytes, flags=mmap.MAP_PRIVATE | mmap.MAP_ANONYMOUS)
    if sys.platform == "linux":
        with suppress(OSError):  # a kernel without huge pages is only slower
            region.madvise(mmap.MADV_HUGEPAGE)
        if pinned:
            region.madvise(mmap.MADV_DONTFORK)  # a fork would copy pinned pages at once
    array = np.frombuffer(region, dtype=np.uint8)
    memory = torch.from_numpy(array)
    zero(memory)
    if pinned and _pin(memory):
        weakref.finalize(array, _unpin, memory.data_ptr(), region).atexit = False
    return memory


def zero_on_nodes(parts: Sequence[Sequence[Tensor]], nodes: list[set[int]]) -> None:
    """Zero the parts from the NUMA nodes in turn, so that each lies on the node whose threads will update it."""

    def zero(number: int) -> None:
        os.sched_setaffinity(0, nodes[number % len(nodes)])  # of this thread alone
        for stretch in parts[number]:
            stretch.numpy().fill(0)

    with ThreadPoolExecutor(sum(map(len, nodes))) as pool:
        list(pool.map(zero, range(len(parts))))


def _pin(memory: Tensor) -> bool:
    """Some systems, such as WSL2, limit how much can be pinned. Copies of the rest are slower, and block the caller."""
    if status := int(torch.cuda.cudart().cudaHostRegister(memory.data_ptr(), memory.nbytes, 0)):
        with suppress(RuntimeError):  # CUDA would report the error again at the next kernel
            torch.ones(1, device="cuda")
        said = f"Not all host memory could be pinned (CUDA error {status}), so copies to and from the GPU are slower."
        warnings.warn(said, SpeedWarning, stacklevel=1)
    return not status


def _unpin(address: int, region: mmap.mmap) -> None:
    """`region` is passed so that it stays mapped until this has run."""
    torch.cuda.cudart().cudaHostUnregister(address)
