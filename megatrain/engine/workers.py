"""The update's threads. Those that compute on the CPU always take the most urgent job that is waiting.

Helper threads, which have the GPU do a job, take from the same jobs. So each side gets the share that its speed earns.
"""

import itertools
import threading
import time
from collections.abc import Callable
from concurrent.futures import Future, ThreadPoolExecutor
from queue import PriorityQueue
from typing import NamedTuple

import torch

Work = Callable[[], None]


class Done(NamedTuple):
    start: float
    end: float
    by_helper: bool


class Job(Future[Done]):
    def __init__(self) -> None:
        super().__init__()
        self._claim = threading.Lock()

    def attempt(self, work: Work, by_helper: bool) -> None:
        """Do nothing if another thread has taken the job, or if it was cancelled."""
        if self._claim.acquire(blocking=False) and self.set_running_or_notify_cancel():
            start = time.perf_counter()
            try:
                work()
            except BaseException as error:  # whoever waits for the job raises it
                self.set_exception(error)
            else:
                self.set_result(Done(start, time.perf_counter(), by_helper))


class Workers:
    def __init__(self, threads: int, helpers: int = 0) -> None:
        self._waiting: PriorityQueue[tuple[int, int, Job, Work]] = PriorityQueue()
        self._numbers = itertools.count()
        self._pool = _pool(threads, "adamw")
        self._helpers = _pool(helpers, "adamw-helper") if helpers else None

    def submit(self, rank: int, work: Work, as_helper: Work | None = None) -> Job:
        """A lower rank goes first, and equal ones go in order. A job can be cancelled until it starts."""
        job = Job()
        self._waiting.put((rank, next(self._numbers), job, work))
        self._pool.submit(self._attempt_first)
        if self._helpers and as_helper:
            self._helpers.submit(job.attempt, as_helper, True)
        return job

    def close(self) -> None:
        for pool in filter(None, (self._pool, self._helpers)):
            pool.shutdown(cancel_futures=True)

    def _attempt_first(self) -> None:
        *_, job, work = self._waiting.get()
        job.attempt(work, False)


def _pool(threads: int, name: str) -> ThreadPoolExecutor:
    # Moments of rarely used rows decay into denormal numbers, which slow the kernel tenfold.
    return ThreadPoolExecutor(threads, name, initializer=torch.set_flush_denormal, initargs=(True,))
