"""The update's threads. They always take the next part of the most urgent task.

GPU threads, which have the GPU do a part, take from the same tasks. So each side gets the share that its speed
earns. A part is only a number: an object for each would delay the next forward pass, and set off the garbage collector.

Their many PyTorch calls compete for the GIL, and make the caller queue its arithmetic up to ten times as slowly.
So they pause whenever the caller has something new to queue, until it waits for a task again.

With several NUMA nodes, a task's parts lie on them in turn. A CPU thread stays on one node, and takes another's part
only when its own has none left.
"""

import os
import threading
import time
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from dataclasses import dataclass, field

import torch

from megatrain.hardware.threads import bind_thread

Work = Callable[[int], None]  # is given the number of a part

_CPU, _GPU, _DISK = range(3)  # the kinds of thread
PAUSE_SECONDS = 0.1  # the GPU threads' longest pause outside `queueing`, where the caller may never wait


@dataclass
class Share:
    """The parts of a task that one side did, and when."""

    parts: int = 0
    start: float = float("inf")
    end: float = float("-inf")


@dataclass(eq=False)
class Task:
    priority: int  # a lower one goes first, and equal ones go in order
    parts: int
    work: Work | None  # for the CPU threads
    on_gpu: Work | None = None
    on_disk: Work | None = None  # for threads of their own, which mostly wait, and start while the others are busy
    left: list[range] = field(default_factory=list)  # the parts that no thread has taken, by node
    shares: tuple[Share, ...] = field(default_factory=lambda: (Share(), Share(), Share()))  # by kind of thread
    done: threading.Event = field(default_factory=threading.Event)
    error: BaseException | None = None

    def wait(self) -> None:
        self.done.wait()
        if self.error:
            raise self.error


class Workers:
    def __init__(
        self,
        threads: int,
        gpu_threads: int = 0,
        disk_threads: int = 0,
        nodes: Sequence[set[int]] = (),
        device: torch.device | None = None,
    ) -> None:
        self._nodes = nodes
        self._lock = threading.Lock()
        self._open: list[Task] = []  # with parts left to take, the most urgent first
        # Each thread's kind and node. The nodes get CPU threads in proportion to their cores.
        cores: list[int | None] = [node for node, its_cores in enumerate(nodes) for _ in its_cores]
        cores = cores or [None]
        self._resting: list[tuple[int, int | None]] = [(_CPU, cores[n * len(cores) // threads]) for n in range(threads)]
        self._resting += [(_GPU, None)] * gpu_threads + [(_DISK, None)] * disk_threads
        self._awaited = threading.Event()
        self._pause_ends = 0.0
        self._is_queueing = False
        self._pool = ThreadPoolExecutor(len(self._resting), "update", _prepare_thread, (device,))

    def submit(self, *tasks: Task) -> None:
        """Queue the tasks. Each must have at least one part."""
        self._pause_gpu_threads()
        lanes = len(self._nodes) or 1
        for task in tasks:
            task.left = [range(node, task.parts, lanes) for node in range(lanes)]
        with self._lock:
            self._open = sorted([*self._open, *tasks], key=lambda task: task.priority)
            waking, self._resting = self._resting, []
        for kind, node in waking:
            self._pool.submit(self._serve, kind, node)

    def wait(self, task: Task) -> None:
        """Wait for the task, and let the GPU threads work meanwhile."""
        if task.done.is_set():
            task.wait()
        else:
            self._awaited.set()
            task.wait()
            self._pause_gpu_threads()

    @contextmanager
    def queueing(self) -> Iterator[None]:
        """Inside this context, paused GPU threads resume only when the caller waits for a task."""
        self._is_queueing = True
        try:
            yield
        finally:
            self._is_queueing = False

    def close(self) -> None:
        """Parts that no thread has taken are dropped."""
        with self._lock:
            self._open.clear()
        self._awaited.set()
        self._pool.shutdown()

    def _pause_gpu_threads(self) -> None:
        self._pause_ends = time.perf_counter() + PAUSE_SECONDS
        self._awaited.clear()

    def _serve(self, kind: int, node: int | None) -> None:
        if self._nodes:
            os.sched_setaffinity(0, set().union(*self._nodes) if node is None else self._nodes[node])
        while taken := self._take(kind, node):
            task, work, part = taken
            start = time.perf_counter()
            try:
                work(part)
            except BaseException as error:  # whoever waits for the task raises it
                task.error = error
            with self._lock:
                share = task.shares[kind]
                share.parts, share.start, share.end = share.parts + 1, min(share.start, start), time.perf_counter()
                if sum(share.parts for share in task.shares) == task.parts:
                    task.done.set()

    def _sit_out_pause(self) -> None:
        self._awaited.wait(max(0, self._pause_ends - time.perf_counter()))
        while self._is_queueing and not self._awaited.wait(PAUSE_SECONDS):
            pass

    def _take(self, kind: int, node: int | None) -> tuple[Task, Work, int] | None:
        if kind == _GPU:
            self._sit_out_pause()
        with self._lock:
            for wanted in (None,) if node is None else (node, None):
                for task in self._open:
                    work, left = (task.work, task.on_gpu, task.on_disk)[kind], task.left
                    lane = left.index(max(left, key=len)) if wanted is None else wanted
                    if work and left[lane]:
                        part, left[lane] = left[lane][0], left[lane][1:]
                        if not any(left):
                            self._open.remove(task)
                        return task, work, part
            self._resting.append((kind, node))
            return None


def _prepare_thread(device: torch.device | None) -> None:
    torch.set_flush_denormal(True)  # moments of rarely used rows decay into denormals, which slow the kernel tenfold
    bind_thread(device)
