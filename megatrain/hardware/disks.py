"""Finds a local disk for state that fits nowhere else. A folder in RAM or on a network is never taken."""

import fcntl
import mmap
import os
import re
import struct
import tempfile
import time
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from functools import cache, partial
from pathlib import Path
from typing import NamedTuple

from megatrain.hardware.machine import free_disk_bytes

BLOCK_BYTES = 4096  # direct I/O moves whole blocks, to and from memory that starts at one

_LOCAL = ("ext2", "ext3", "ext4", "xfs", "btrfs", "f2fs", "zfs", "bcachefs")
_NOT_A_DISK = re.compile(r"/dev/(nbd|rbd|drbd|z?ram)")
_FIEMAP = 0xC020660B  # asks which blocks of a device hold a file
_PROBE_THREADS, _PROBE_BLOCK_BYTES, _PROBE_BLOCKS, _PROBE_SECONDS = 8, 2**24, 8, 1.0


class LocalDisk(NamedTuple):
    folder: str
    free_bytes: int
    measure: Callable[[], float]  # takes up to two seconds, and returns the disk's bytes a second


def find_local_disk(mounts: Path = Path("/proc/mounts")) -> LocalDisk | None:
    """The roomiest of the usual places for temporary files."""
    places = (tempfile.gettempdir(), "/var/tmp", ".", os.path.expanduser("~/.cache"))  # noqa: PTH111
    folders = [folder for folder in map(os.path.realpath, places) if _is_local(Path(folder), mounts)]
    if not folders:
        return None
    folder = max(folders, key=lambda folder: free_disk_bytes(folder) >> 30)
    return LocalDisk(folder, free_disk_bytes(folder), partial(_measure, folder))


def use_direct_io(descriptor: int) -> None:
    """Direct I/O keeps the page cache out of the memory budget. Without it, a run only uses more cache."""
    with suppress(OSError):
        fcntl.fcntl(descriptor, fcntl.F_SETFL, fcntl.fcntl(descriptor, fcntl.F_GETFL) | os.O_DIRECT)


def whole_blocks(size_bytes: int) -> int:
    return -(-size_bytes // BLOCK_BYTES) * BLOCK_BYTES


def _is_local(folder: Path, mounts: Path) -> bool:
    try:
        listed = [line.split()[:3] for line in mounts.read_text().splitlines()]
        around = [(point, kind, source) for source, point, kind in listed if _lies_in(folder, point)]
        _, kind, source = max(reversed(around), key=lambda mount: len(mount[0]))  # a later mount hides an earlier one
        with tempfile.TemporaryFile(dir=folder, buffering=0) as file:
            if kind == "overlay":  # a container's root, which may lie on anything. Only a disk's files have blocks
                fcntl.ioctl(file, _FIEMAP, struct.pack("QQIIII", 0, 1, 0, 0, 0, 0))
    except (OSError, ValueError):
        return False
    return kind in (*_LOCAL, "overlay") and not _NOT_A_DISK.match(source)


def _lies_in(folder: Path, mount_point: str) -> bool:
    return folder.is_relative_to(mount_point.replace("\\040", " "))


@cache
def _measure(folder: str) -> float:
    noise = os.urandom(_PROBE_BLOCK_BYTES)  # some file systems would compress zeros

    def move(call: Callable[..., int], thread: int, blocks: int) -> int:
        """Returns how many of its blocks a thread moved in the time."""
        deadline = time.perf_counter() + _PROBE_SECONDS
        for block in range(blocks):
            call(file.fileno(), [buffer], (thread * _PROBE_BLOCKS + block) * _PROBE_BLOCK_BYTES)
            if time.perf_counter() > deadline:
                return block + 1
        return blocks

    with (
        tempfile.TemporaryFile(dir=folder, buffering=0) as file,
        mmap.mmap(-1, _PROBE_BLOCK_BYTES) as buffer,
        ThreadPoolExecutor(_PROBE_THREADS) as pool,
    ):
        buffer.write(noise)
        use_direct_io(file.fileno())
        threads, start = range(_PROBE_THREADS), time.perf_counter()
        try:
            os.posix_fallocate(file.fileno(), 0, _PROBE_THREADS * _PROBE_BLOCKS * _PROBE_BLOCK_BYTES)
            written = list(pool.map(partial(move, os.pwritev), threads, [_PROBE_BLOCKS] * _PROBE_THREADS))
            os.fdatasync(file.fileno())
            read = list(pool.map(partial(move, os.preadv), threads, written))
        except OSError:
            return 1.0
        return (sum(written) + sum(read)) * _PROBE_BLOCK_BYTES / (time.perf_counter() - start)
