"""The processes that train one model together, through torch.distributed. docs/several-gpus.md describes the design.

Every rank must make the same calls in the same order. A process that trains alone makes them too, and they do nothing.
"""

import math
import re
from collections import deque
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from dataclasses import replace
from datetime import timedelta
from typing import Any, NamedTuple, TypeVar

import torch
import torch.distributed as dist
from torch import Tensor

from megatrain.errors import InputError, MegaTrainError
from megatrain.hardware.machine import Resources, allowed_cores, machine_id, share_of_cores
from megatrain.hardware.rendezvous import Patience, choose_interface, exchange, open_store

T = TypeVar("T")

# PyTorch 2.13 renamed these two.
_all_gather: Any = getattr(dist, "all_gather_single", None) or dist.all_gather_into_tensor
_reduce_scatter = getattr(dist, "reduce_scatter_single", None) or dist.reduce_scatter_tensor

_NEVER = timedelta(days=20)  # nearly the most milliseconds that 32 bits hold
_WARMING_SIZES = (1, 2**8, 2**14, 2**19, 2**24)  # elements. NCCL chooses among its algorithms by size
_PEER_IS_GONE = re.compile(r"timed out|timeout|by (remote )?peer|broken pipe|ncclRemoteError|was closed", re.IGNORECASE)
_ADDRESS = re.compile(r"\b\d{1,3}(?:\.\d{1,3}){3}\b|\[[0-9a-f]*:[0-9a-f:]+\]")
_SHOW_ALL_GPUS = "Ask Slurm for gpus_per_node in place of gpus_per_task, or set NCCL_P2P_DISABLE=1."


class _OwnGroup(NamedTuple):
    """What `join` adds to the default process group: a group for host memory, whose only timeout is `patience`."""

    on_host: Any
    patience: Patience


_own_group: _OwnGroup | None = None


class Ranks:
    """Without a `count`, this process is alone. With one, even 1, it uses the default process group."""

    def __init__(self, count: int | None = None) -> None:
        self.is_joined = count is not None
        self.count, self.index = count or 1, 0
        self._on_host: Any = None  # the group for tensors in host memory, if the default one cannot take them
        self._patience: Patience | None = None  # a caller's own process group keeps its own timeout
        if self.is_joined:
            if not dist.is_initialized() or dist.get_world_size() != count:
                raise InputError(f"ranks={count} needs a torch.distributed process group of that size.")
            self.index = dist.get_rank()
            if _own_group:
                self._on_host, self._patience = _own_group
            elif "cpu" not in dist.get_backend_config():
                self._on_host = dist.new_group(backend="gloo")
        machines = self.gather(machine_id()) if self.is_joined else [""]
        self.neighbours = [rank for rank, machine in enumerate(machines) if machine == machines[self.index]]
        cores = self.gather(allowed_cores())
        self._others_cores = [cores[rank] for rank in self.neighbours if rank != self.index]

    def own_cores(self) -> int:
        """This rank's share of the machine's cores. Those that a launcher bound to it alone are all its own."""
        return share_of_cores(self._others_cores)

    @property
    def is_first(self) -> bool:
        """The first rank writes whatever a run has only one of."""
        return self.index == 0

    def gather(self, value: T) -> list[T]:
        """Every rank's value. No rank returns before all have called."""
        values = [value] * self.count
        if self.is_joined:
            self.wait_for_all()
            with _naming_the_cause():
                dist.all_gather_object(values, value, group=self._on_host)
        return values

    def wait_for_all(self) -> None:
        """Wait for all ranks, as long as one makes progress. Call it after work that may take one rank much longer."""
        self.most(0)

    def on_first(self, work: Callable[[], object], gathered: Iterable[object] = ()) -> None:
        """Run the work on the first rank, and raise its error on all. Every rank helps to produce `gathered`."""
        failure = None
        try:
            if self.is_first:
                work()
        except MegaTrainError as error:
            if not self.is_joined:
                raise
            failure = error
        deque(gathered, maxlen=0)
        if told := self.gather(failure and (str(failure), failure.quoted))[0]:
            raise failure or MegaTrainError(told[0]).quoting(*told[1])

    def most(self, number: int) -> int:
        return int(self._reduce(torch.tensor(number), dist.ReduceOp.MAX))

    def add_up(self, tensor: Tensor) -> Tensor:
        """Sum the tensor over all ranks, in place."""
        return self._reduce(tensor, dist.ReduceOp.SUM)

    def evened(self, groups: list[list[T]]) -> list[list[T]]:
        """Append empty groups, so that every rank has the same number of them."""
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
        """The least that any rank has of each resource, so that all ranks make the same plan."""
        gpu = _uuid(device) if self.is_joined and device.type == "cuda" else None
        if gpu and free.gpu_bytes and "nccl" in dist.get_backend_config():
            taken_bytes = self._connect(device)
            host_bytes = free.host_bytes - (taken_bytes * len(self.neighbours) if free.is_unified else 0)
            free = replace(free, host_bytes=host_bytes, gpu_bytes=free.gpu_bytes - taken_bytes)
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

    def _connect(self, device: torch.device) -> int:
        """NCCL allocates an algorithm's buffers on its first use, so use each now. Returns the bytes that they took."""
        with torch.cuda.device(device):
            before_bytes = torch.cuda.mem_get_info(device)[0]
            self.wait_for_all()
            for size in _WARMING_SIZES:
                whole = torch.zeros(self.count * math.ceil(size / self.count), device=device)
                self.all_gather(whole)
                self.start_sum(whole).wait()
                self.add_up(whole)
            del whole
            torch.cuda.synchronize(device)
            torch.cuda.empty_cache()
            return max(0, before_bytes - torch.cuda.mem_get_info(device)[0])

    def _reduce(self, tensor: Tensor, operation: Any) -> Tensor:
        if self.is_joined:
            with _naming_the_cause():
                if self._patience and not tensor.is_cuda:
                    self._patience.wait(dist.all_reduce(tensor, operation, group=self._on_host, async_op=True))
                else:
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


def join(rank: int, count: int, on_machine: int, store_file: str | None, timeout_seconds: float) -> bool:
    """Ranks meet in `store_file`, or else where their launcher's variables say. Returns whether some share a GPU.

    Call it with the rank's GPU current, and before any long work: only a rank that has joined can show its progress.
    """
    global _own_group
    timeout = timedelta(seconds=timeout_seconds)
    with _naming_the_cause():
        store = open_store(rank, count, store_file, timeout)
        if count > on_machine:
            choose_interface(store, rank, count)
        # Counting devices would not do: Slurm may show each task only its own GPU, as number 0.
        own = _uuid(torch.device("cuda", torch.cuda.current_device())) if torch.cuda.is_available() else None
        gpus = exchange(store, "gpu", rank, count, own)
        share_a_gpu = all(gpus) and len(set(gpus)) < count  # which NCCL refuses
        backend = "cpu:gloo,cuda:nccl" if all(gpus) and not share_a_gpu else "gloo"
        dist.init_process_group(backend, rank=rank, world_size=count, timeout=timeout, store=store)
        _own_group = _OwnGroup(dist.new_group(backend="gloo", timeout=_NEVER), Patience(store, timeout_seconds))
    return share_a_gpu


def _uuid(device: torch.device) -> str:
    return str(torch.cuda.get_device_properties(device).uuid)


@contextmanager
def _naming_the_cause() -> Iterator[None]:
    try:
        yield
    except torch.OutOfMemoryError:
        raise
    except RuntimeError as error:
        # NCCL gives its cause on the last line. gloo begins with a place in its source.
        said = re.sub(r"^\[.*?\] ", "", " ".join(str(error).partition("Exception raised from")[0].split()))[:1000]
        if "connectFullMesh" in said or "Connection refused" in said:
            message = f"The ranks cannot connect. Name the interface between them in GLOO_SOCKET_IFNAME. Cause: {said}"
        elif _PEER_IS_GONE.search(said):
            message = f"Another rank has ended, or did not answer within the timeout: {said}"
        elif "NCCL" in said and "invalid device ordinal" in said:
            message = f"NCCL cannot reach a GPU that this rank does not see. {_SHOW_ALL_GPUS} Cause: {said}"
        else:
            message = f"An exchange between the ranks failed: {said}"
        raise MegaTrainError(message).quoting(*_ADDRESS.findall(said)) from error
