"""Decodes the images of the next batches in threads, while the device works on the current one."""

import threading
import time
from collections import deque
from collections.abc import Iterable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import closing, suppress
from dataclasses import dataclass, field
from functools import partial
from typing import Any, TypeVar

import torch
from torch import Tensor

from megatrain.batch import Batch
from megatrain.data.pictures import Picture
from megatrain.data.processor import Processor
from megatrain.hardware.machine import usable_cores
from megatrain.model.size import DECODED_AHEAD_BYTES

_MOST_THREADS = 8

Tensors = dict[str, Tensor]
_Batch = TypeVar("_Batch", bound=Batch)


@dataclass
class Load:
    """An image's `load`. It decodes in the caller's thread, unless its batch comes from `decoded_ahead`."""

    picture: Picture
    processor: Processor
    window: "_Window | None" = None
    waited_seconds: float = 0.0  # by its callers

    def __call__(self) -> Tensors:
        asked = time.perf_counter()
        tensors = self.window.take(self) if self.window else self.decode()
        self.waited_seconds += time.perf_counter() - asked
        return tensors

    def __reduce__(self) -> tuple[Any, ...]:
        """A DataLoader's worker sends the tensors, so it is the one that decodes."""
        return partial, (dict, self())

    def decode(self) -> Tensors:
        return self.processor.tensors(self.picture)


def decoded_ahead(
    batches: Iterable[_Batch], dtype: torch.dtype = torch.float32, most_bytes: int = DECODED_AHEAD_BYTES
) -> Iterator[_Batch]:
    """The same batches. Asking for one frees the images of the one before, and starts on those of the one after.

    Decoding pauses while `most_bytes` are waiting. Each thread may add one image to that. The threads also give the
    pixels the model's `dtype` and pin them, since the GPU stands still while they are uploaded.
    """
    batches = iter(batches)
    with closing(_Window(dtype, most_bytes)) as window:
        window.add(current := next(batches, None))
        while current is not None:
            window.hurry(current)
            window.add(following := next(batches, None))
            yield current
            window.remove(current)
            current = following


def waited_seconds(batch: Batch) -> float:
    """How long the batch's step stood still for images that were not decoded yet."""
    return sum(load.waited_seconds for load in _loads(batch))


@dataclass
class _Entry:
    load: Load
    users: int = 0  # the images of the window's batches that show this picture
    future: Future[Tensors] | None = None
    size_bytes: int = 0  # once it is decoded
    is_waiting: bool = True  # for a thread
    is_due: bool = False  # its step has begun


@dataclass
class _Window:
    """Pictures are decoded in the order of their rows. One that was taken stays until the next ones need its room.

    The next batch gets only as many threads as it needs to be ready in time. Each takes Python's interpreter lock from
    the thread that feeds the GPU.
    """

    dtype: torch.dtype
    most_bytes: int
    _entries: dict[str, _Entry] = field(default_factory=dict)
    _waiting: deque[_Entry] = field(default_factory=deque)
    _taken: dict[str, _Entry] = field(default_factory=dict)  # oldest first
    _held_bytes: int = 0
    _running: int = 0
    _threads_ahead: int = 1

    def __post_init__(self) -> None:
        self._threads = max(1, min(_MOST_THREADS, usable_cores() // 2))
        self._pool = ThreadPoolExecutor(self._threads, "decoding")
        self._lock = threading.Lock()

    def add(self, batch: Batch | None) -> None:
        with self._lock:
            for load in _loads(batch):
                entry = self._entries.setdefault(load.picture.digest, _Entry(load))
                if not entry.users or not (entry.future or entry.is_waiting):
                    entry.is_waiting = True
                    self._waiting.append(entry)
                entry.users += 1
                load.window = self
            self._start_more()

    def hurry(self, batch: Batch) -> None:
        with self._lock:
            for load in _loads(batch):
                self._entries[load.picture.digest].is_due = True
            self._start_more()

    def remove(self, batch: Batch) -> None:
        with self._lock:
            if self._running and self._waiting:  # the next batch is late, and not for lack of room
                self._threads_ahead = min(2 * self._threads_ahead, self._threads)
            for load in _loads(batch):
                load.window, entry = None, self._entries[load.picture.digest]
                entry.users -= 1
                if not entry.users:
                    self._free(self._entries.pop(load.picture.digest))
            self._start_more()

    def take(self, load: Load) -> Tensors:
        with self._lock:
            entry = self._entries.get(load.picture.digest) or _Entry(load)
            future, entry.is_waiting = entry.future, False
        if future is None:
            return load.decode()
        tensors = future.result()
        with self._lock:
            self._taken[load.picture.digest] = entry
            self._start_more()
        return dict(tensors)

    def close(self) -> None:
        with self._lock:
            self._waiting.clear()
            while self._entries:
                self._free(self._entries.popitem()[1])
        self._pool.shutdown(wait=False)

    def _start_more(self) -> None:
        while self._waiting and self._running < (self._threads if self._waiting[0].is_due else self._threads_ahead):
            if not self._waiting[0].is_waiting:
                self._waiting.popleft()
            elif self._held_bytes < self.most_bytes:
                entry = self._waiting.popleft()
                self._running += 1
                entry.is_waiting, entry.future = False, self._pool.submit(self._decode, entry)
            elif self._taken:
                self._free(next(iter(self._taken.values())))
            else:
                return

    def _decode(self, entry: _Entry) -> Tensors:
        """A fault is raised in the step that needs the picture."""
        tensors: Tensors = {}
        try:
            tensors = entry.load.decode()
            tensors["pixel_values"] = _for_uploading(tensors["pixel_values"], self.dtype)
        finally:
            with self._lock:
                self._running -= 1
                if entry.future:  # it is still wanted
                    entry.size_bytes = sum(map(_held_bytes, tensors.values()))
                    self._held_bytes += entry.size_bytes
                self._start_more()
        return tensors

    def _free(self, entry: _Entry) -> None:
        self._held_bytes -= entry.size_bytes
        self._taken.pop(entry.load.picture.digest, None)
        entry.future, entry.size_bytes, entry.is_waiting = None, 0, False


def _for_uploading(pixels: Tensor, dtype: torch.dtype) -> Tensor:
    if torch.cuda.is_initialized():
        with suppress(RuntimeError):  # some systems limit how much can be pinned
            return torch.empty_like(pixels, dtype=dtype, pin_memory=True).copy_(pixels)
    return pixels.to(dtype)


def _held_bytes(tensor: Tensor) -> int:
    """PyTorch pins a power of two."""
    return 1 << (tensor.nbytes - 1).bit_length() if tensor.is_pinned() else tensor.nbytes


def _loads(batch: Batch | None) -> Iterator[Load]:
    rows = batch.images or () if batch else ()
    return (image.load for row in rows for image in row if isinstance(image.load, Load))
