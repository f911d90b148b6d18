"""Checks on the folders that a run will write to, made before it trains."""

import os
import shutil
import tempfile
from pathlib import Path

from megatrain.errors import InputError


def writable(path: str | Path, setting: str) -> Path:
    folder = Path(path).expanduser()
    try:
        folder.mkdir(parents=True, exist_ok=True)
        tempfile.TemporaryFile(dir=folder).close()
    except OSError as error:
        raise InputError(f"Cannot write to {setting}: {error.strerror}.") from error
    return folder


def require_disk(needs: dict[Path, int]) -> None:
    """Folders on one disk share its free space."""
    for folder in needs:
        needed_bytes = sum(size for other, size in needs.items() if other.stat().st_dev == folder.stat().st_dev)
        free_bytes = shutil.disk_usage(folder).free
        if needed_bytes > free_bytes:
            raise InputError(
                f"Saving needs {needed_bytes / 1e9:,.3g} GB on the disk of {folder}, which has "
                f"{free_bytes / 1e9:,.3g} GB free."
            )


def sync(path: Path) -> None:
    """Return once a file, or a folder's list of files, would survive a power cut."""
    descriptor = os.open(path, os.O_RDONLY)
    try:
        os.fsync(descriptor)
    finally:
        os.close(descriptor)
