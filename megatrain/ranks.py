"""The processes that train one model together, through torch.distributed. docs/several-gpus.md describes the design.

Every rank must make the same calls in the same order. A process that trains alone makes them too, and they do nothing.
"""

import re
from collections import deque
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from dataclasses import replace
from datetime import timedelta
from typing import Any, TypeVar

import torch
import torch.distributed as dist
from torch import Tensor

from megatrain.errors import InputError, MegaTrainError, first_line
from megatrain.machine import Resources, machine_id

T = TypeVar("T")

# PyTorch 2.13 renamed these two.
_all_gather: Any = getattr(dist, "all_gather_single", None) or dist.all_gather_into_tensor
_reduce_scatter = getattr(dist, "reduce_scatter_single", None) or dist.reduce_scatter_tensor


class Ranks:
    """Without a `count`, this process is alone. With one, even 1, it uses the default process group."""

    def __init__(self, count: int | None = None) -> None:
        self.is_joined = count is not None
        self.count, self.index = count or 1, 0
        self._on_host: Any = None  # the group for tensors in host memory, if the default one cannot take them
        if self.is_joined:
            if not dist.is_initialized() or dist.get_world_size() != count:
                raise InputError(f"ranks={count} needs a torch.distributed process group of that size.")
            self.index = dist.get_rank()
            if "cpu" not in dist.get_backend_config():
                self._on_host = dist.new_group(backend="gloo")
        machines = self.gather(machine_id()) if self.is_joined else [""]
        self.neighbours = [rank for rank, machine in enumerate(machines) if machine == machines[self.index]]

    @property
    def is_first(self) -> bool:
        """The first rank writes whatever a run has only one of."""
        return self.index == 0

    def gather(self, value: T) -> list[T]:
        """Every rank's value. No rank returns before all have called."""
        values = [value] * self.count
        if self.is_joined:
            with _naming_the_cause():
                dist.all_gather_object(values, value, group=self._on_host)
        return values

    def on_first(self, work: Callable[[], object], gathered: Iterable[object] = ()) -> None:
        """Only the first rank works, but all raise its error. All take part in what it reads of `gathered`."""
        failure = None
        try:
            if self.is_first:
                work()
        except MegaTrainError as error:
            if not self.is_joined:
                raise
            failure = error
        deque(gathered, maxlen=0)
        if message := self.gather(failure and str(failure))[0]:
            raise failure or MegaTrainError(message)

    def most(self, number: int) -> int:
        return int(self._reduce(torch.tensor(number), dist.ReduceOp.MAX))

    def add_up(self, tensor: Tensor) -> Tensor:
        """In place."""
        return self._reduce(tensor, dist.ReduceOp.SUM)

    def evened(self, groups: list[list[T]]) -> list[list[T]]:
        """With empty groups at the end, so that every rank has as many."""
        return groups + [[] for _ in range(self.most(len(groups)) - len(groups))]

    def own_rows(self, lengths: list[int]) -> list[int]:
        """Rows are dealt back and forth from the longest down, which evens out both their count and their tokens."""
        places = (self.index, 2 * self.count - 1 - self.index)
        longest_first = sorted(range(len(lengths)), key=lambda row: -lengths[row])
        return sorted(row for place, row in enumerate(longest_first) if place % (2 * self.count) in places)

    def all_gather(self, whole: Tensor) -> None:
        """Complete a tensor that holds this rank's own part. On a GPU, that is queued on the current stream."""
        with _naming_the_cause():
            _all_gather(whole, whole.view(self.count, -1)[self.index], async_op=True).wait()

    def start_sum(self, whole: Tensor) -> "Sum":
        return Sum(whole, self.count)

    def least(self, free: Resources, device: torch.device) -> Resources:
        """What every rank can count on, so that all of them make the same plan."""
        gpu = str(torch.cuda.get_device_properties(device).uuid) if self.is_joined and device.type == "cuda" else None
        on_gpu, on_host = self.gather(gpu).count(gpu), len(self.neighbours)
        shares = (free.host_bytes // on_host, (free.gpu_bytes or 0) // on_gpu, free.disk_bytes // on_host)
        host_bytes, gpu_bytes, disk_bytes = map(min, zip(*self.gather(shares), strict=True))
        sharing = self.most(on_host)
        return replace(
            free,
            host_bytes=sharing * host_bytes,
            gpu_bytes=free.gpu_bytes and gpu_bytes,
            disk_bytes=sharing * disk_bytes,
            ranks=sharing,
        )

    def _reduce(self, tensor: Tensor, operation: Any) -> Tensor:
        if self.is_joined:
            with _naming_the_cause():
                dist.all_reduce(tensor, operation, group=None if tensor.is_cuda else self._on_host)
        return tensor


ALONE = Ranks()


class Sum:
    """A reduce-scatter that runs beside the arithmetic. After `wait`, `part` is this rank's part of the ranks' sum."""

    def __init__(self, whole: Tensor, ranks: int) -> None:
        self.part = whole.new_empty(len(whole) // ranks)
        self._whole = whole  # or its memory would be handed out while it is still being read
        with _naming_the_cause():
            self._work: Any = _reduce_scatter(self.part, whole, async_op=True)

    def wait(self) -> None:
        with _naming_the_cause():
            self._work.wait()


def join(rank: int, count: int, on_machine: int, store_file: str | None, timeout_seconds: float) -> None:
    """Ranks meet in `store_file`, which opens no port, or else where their launcher's variables say."""
    # NCCL refuses two ranks on one GPU.
    backend = "cpu:gloo,cuda:nccl" if torch.cuda.device_count() >= on_machine else "gloo"
    place: dict[str, Any] = {"store": dist.FileStore(store_file, count)} if store_file else {}
    with _naming_the_cause():
        dist.init_process_group(
            backend, rank=rank, world_size=count, timeout=timedelta(seconds=timeout_seconds), **place
        )


@contextmanager
def _naming_the_cause() -> Iterator[None]:
    try:
        yield
    except torch.OutOfMemoryError:
        raise
    except RuntimeError as error:
        said = re.sub(r"^\[.*?\] ", "", first_line(error))[:200]  # gloo begins with a place in its source
        raise MegaTrainError(f"Another rank has ended, or did not answer within the timeout: {said}") from error
