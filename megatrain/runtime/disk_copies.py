"""Copies between an array on disk and the compute device, on threads of their own and through small pinned buffers."""

from concurrent import futures
from contextlib import nullcontext
from queue import SimpleQueue
from typing import Any

import torch
from torch import Tensor

from megatrain.hardware.host_memory import allocate_host
from megatrain.hardware.threads import bind_thread
from megatrain.state.buffers import DISK_BUFFER_BYTES, DISK_THREADS
from megatrain.state.disk import DiskArray
from megatrain.state.unit_state import chunks


class Pending:
    """Stands where a stream's event would. No stream can wait for it, so the host does."""

    def __init__(self, jobs: list[futures.Future[None]]) -> None:
        self._jobs = jobs

    def synchronize(self) -> None:
        futures.wait(self._jobs)
        for job in self._jobs:
            job.result()
        self._jobs = []  # every job of a later copy asks again


class DiskCopies:
    def __init__(self, device: torch.device) -> None:
        is_cuda = device.type == "cuda"
        self._pool = futures.ThreadPoolExecutor(DISK_THREADS, "disk", bind_thread, (device,))
        self._jobs: list[futures.Future[None]] = []
        self._free: SimpleQueue[tuple[Tensor, torch.cuda.Stream | None]] = SimpleQueue()
        for _ in range(DISK_THREADS):
            self._free.put((allocate_host(DISK_BUFFER_BYTES, is_cuda), torch.cuda.Stream(device) if is_cuda else None))

    def copy(self, array: DiskArray, tensor: Tensor, after: tuple[Any, ...], to_disk: bool) -> Pending:
        """Jobs start in order, so one that waits for an earlier copy never holds that copy up."""
        parts = chunks(0, len(array), DISK_BUFFER_BYTES // array.dtype.itemsize)
        jobs = [self._pool.submit(self._job, array, tensor, part, after, to_disk) for part in parts]
        self._jobs += jobs
        return Pending(jobs)

    def drain(self) -> None:
        jobs, self._jobs = self._jobs, []
        Pending(jobs).synchronize()

    def close(self) -> None:
        self._pool.shutdown()

    def _job(self, array: DiskArray, tensor: Tensor, stretch: slice, after: tuple[Any, ...], to_disk: bool) -> None:
        buffer, stream = self._free.get()
        try:
            for event in filter(None, after):
                event.synchronize()
            staged = array.within(buffer, stretch.stop - stretch.start) if to_disk else array.read(stretch, buffer)
            with torch.cuda.stream(stream) if stream else nullcontext():
                target, source = (staged, tensor[stretch]) if to_disk else (tensor[stretch], staged)
                target.copy_(source)  # it returns when the copy is done
            if to_disk:
                array.write(stretch, buffer)
        finally:
            self._free.put((buffer, stream))
