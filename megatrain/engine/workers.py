"""The update's threads. They always take the most urgent job that is waiting."""

import itertools
import time
from collections.abc import Callable
from concurrent.futures import Future, ThreadPoolExecutor
from queue import PriorityQueue

import torch

Job = Future[tuple[float, float]]  # gives the times at which it started and ended


class Workers:
    def __init__(self, threads: int) -> None:
        self._waiting: PriorityQueue[tuple[int, int, Job, Callable[[], None]]] = PriorityQueue()
        self._numbers = itertools.count()
        # Moments of rarely used rows decay into denormal numbers, which slow the kernel tenfold.
        self._pool = ThreadPoolExecutor(threads, "adamw", initializer=torch.set_flush_denormal, initargs=(True,))

    def submit(self, rank: int, work: Callable[[], None]) -> Job:
        """A lower rank goes first, and equal ones go in order. A job can be cancelled until it starts."""
        job = Job()
        self._waiting.put((rank, next(self._numbers), job, work))
        self._pool.submit(self._run_one)
        return job

    def close(self) -> None:
        self._pool.shutdown(cancel_futures=True)

    def _run_one(self) -> None:
        *_, job, work = self._waiting.get()
        if job.set_running_or_notify_cancel():
            start = time.perf_counter()
            try:
                work()
            except BaseException as error:  # whoever waits for the job raises it
                job.set_exception(error)
            else:
                job.set_result((start, time.perf_counter()))
