"""Checks on the folders that a run will write to, made before it trains."""

import fcntl
import os
import shutil
import tempfile
import weakref
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import TYPE_CHECKING

from megatrain.errors import InputError

if TYPE_CHECKING:  # the supervising process never loads PyTorch
    from megatrain.hardware.ranks import Ranks


def writable(path: str | Path, setting: str) -> Path:
    folder = Path(path).expanduser()
    try:
        folder.mkdir(parents=True, exist_ok=True)
        tempfile.TemporaryFile(dir=folder).close()
    except OSError as error:
        raise InputError(f"Cannot write to {setting}: {error.strerror}.") from error
    return folder


class Claims:
    """Folders that one run has to itself, until it releases them or ends."""

    def __init__(self, ranks: "Ranks | None" = None) -> None:
        self._ranks = ranks
        self._descriptors: dict[Path, int] = {}
        self.release = weakref.finalize(self, _close_all, self._descriptors)

    def claim(self, path: str | Path, setting: str) -> Path:
        """Claim a folder. The first rank does so for all ranks."""
        if self._ranks:
            self._ranks.on_first(lambda: self._lock(path, setting))
        else:
            self._lock(path, setting)
        return Path(path).expanduser()

    def _lock(self, path: str | Path, setting: str) -> None:
        folder = writable(path, setting)
        if (key := folder.resolve()) not in self._descriptors:
            self._descriptors[key] = os.open(folder, os.O_RDONLY)
            try:
                fcntl.flock(self._descriptors[key], fcntl.LOCK_EX | fcntl.LOCK_NB)
            except BlockingIOError as error:
                raise InputError(f"Another run is using {setting}.") from error


@contextmanager
def claimed(path: str | Path, setting: str, ranks: "Ranks | None" = None) -> Iterator[Path]:
    claims = Claims(ranks)
    try:
        yield claims.claim(path, setting)
    finally:
        claims.release()


def _close_all(descriptors: dict[Path, int]) -> None:
    for descriptor in descriptors.values():
        os.close(descriptor)


def require_disk(needs: dict[Path, int]) -> None:
    if lack := lack_of_disk(needs):
        raise InputError(lack)


def lack_of_disk(needs: dict[Path, int]) -> str | None:
    """Folders on one disk share its free space."""
    for folder in needs:
        needed_bytes = sum(size for other, size in needs.items() if other.stat().st_dev == folder.stat().st_dev)
        free_bytes = shutil.disk_usage(folder).free
        if needed_bytes > free_bytes:
            return (
                f"Saving needs {needed_bytes / 1e9:,.3g} GB on the disk of {folder}, which has "
                f"{free_bytes / 1e9:,.3g} GB free."
            )
    return None


def sync(path: Path) -> None:
    """Return once a file, or a folder's list of files, would survive a power cut."""
    descriptor = os.open(path, os.O_RDONLY)
    try:
        os.fsync(descriptor)
    finally:
        os.close(descriptor)
