"""Arrays on disk. They lie in one file without a name, so the system frees it however the process ends."""

import os
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

import torch
from torch import Tensor

from megatrain.errors import MegaTrainError
from megatrain.hardware.disks import BLOCK_BYTES, use_direct_io, whole_blocks
from megatrain.hardware.host_memory import allocate_host


class Disk:
    def __init__(self, folder: str) -> None:
        self._folder = folder
        self._size_bytes = 0
        with self._failing_clearly():
            Path(folder).expanduser().mkdir(parents=True, exist_ok=True)
            self._file = tempfile.TemporaryFile(dir=Path(folder).expanduser(), buffering=0)  # noqa: SIM115
        use_direct_io(self._file.fileno())

    def allocate(self, length: int, dtype: torch.dtype) -> "DiskArray":
        """An array of zeros. Its space is reserved now, so that a disk which fills up later cannot fail a step."""
        offset, size_bytes = self._size_bytes, whole_blocks(length * dtype.itemsize)
        with self._failing_clearly():
            os.posix_fallocate(self._file.fileno(), offset, size_bytes)
        self._size_bytes += size_bytes
        return DiskArray(self, offset, length, dtype)

    def move(self, blocks: Tensor, offset: int, write: bool) -> None:
        """Write these bytes to the file, or read them from it."""
        left = blocks.numpy().data
        with self._failing_clearly():
            while left:
                moved = (os.pwritev if write else os.preadv)(self._file.fileno(), [left], offset)
                if not moved:
                    raise OSError(0, "its file was cut short")
                left, offset = left[moved:], offset + moved

    def close(self) -> None:
        self._file.close()

    @contextmanager
    def _failing_clearly(self) -> Iterator[None]:
        try:
            yield
        except OSError as error:
            raise MegaTrainError(
                f"Cannot keep state in disk_dir={self._folder}: {error.strerror}. Checkpoints are not affected."
            ) from error


class DiskArray:
    """An array in a file. Slicing it reads a copy, and assigning to a slice writes."""

    def __init__(self, disk: Disk, offset: int, length: int, dtype: torch.dtype) -> None:
        self.dtype = dtype
        self._disk, self._offset, self._length = disk, offset, length

    def __len__(self) -> int:
        return self._length

    def __getitem__(self, stretch: slice) -> Tensor:
        return self._around(stretch)[2]

    def __setitem__(self, stretch: slice, values: Tensor) -> None:
        blocks, offset, old = self._around(stretch)
        old.copy_(values)
        self._disk.move(blocks, offset, write=True)

    def part(self, stretch: slice) -> "DiskArray":
        """A view of the same storage. The stretch must start at a block."""
        offset = self._offset + stretch.start * self.dtype.itemsize
        return DiskArray(self._disk, offset, stretch.stop - stretch.start, self.dtype)

    def read(self, stretch: slice, buffer: Tensor) -> Tensor:
        """Read the elements into `buffer`. The stretch must start at a block, and end at one or at the array's end."""
        start, stop, _ = stretch.indices(self._length)
        self._move(start, stop, buffer, write=False)
        return self.within(buffer, stop - start)

    def write(self, stretch: slice, buffer: Tensor) -> None:
        """Write back a `buffer` that `read` filled."""
        self._move(*stretch.indices(self._length)[:2], buffer, write=True)

    def within(self, buffer: Tensor, length: int) -> Tensor:
        return buffer[: length * self.dtype.itemsize].view(self.dtype)

    def _move(self, start: int, stop: int, buffer: Tensor, write: bool) -> None:
        first, last = start * self.dtype.itemsize, stop * self.dtype.itemsize
        assert first % BLOCK_BYTES == 0 and (last % BLOCK_BYTES == 0 or stop == self._length)
        self._disk.move(buffer[: whole_blocks(last - first)], self._offset + first, write)

    def _around(self, stretch: slice) -> tuple[Tensor, int, Tensor]:
        """The blocks that hold the stretch, their place in the file, and the stretch within them."""
        start, stop = (place * self.dtype.itemsize for place in stretch.indices(self._length)[:2])
        first = start - start % BLOCK_BYTES
        blocks = allocate_host(max(whole_blocks(stop) - first, BLOCK_BYTES), pinned=False)
        self._disk.move(blocks, self._offset + first, write=False)
        return blocks, self._offset + first, blocks[start - first : stop - first].view(self.dtype)
