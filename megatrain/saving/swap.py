"""Replaces several files of a folder at one instant, so that a kill leaves all the old ones or all the new ones.

The folder itself cannot be renamed: it may be a mount point, and it may hold the user's files. So each name first
becomes a symbolic link that leads, through one shared link, to its old content. Turning the shared link switches them
all. The real files then take the links' places.
"""

import os
import shutil
from collections.abc import Collection, Iterator
from contextlib import contextmanager
from pathlib import Path

from transformers.utils import SAFE_WEIGHTS_INDEX_NAME

from megatrain.saving.folders import sync

_WORK = ".megatrain-partial-swap"
_LEFT_OVER = ".megatrain-partial-*"


@contextmanager
def staging(folder: Path) -> Iterator[Path]:
    """An empty hidden folder for the new files."""
    _settle(folder)
    try:
        (new := folder / _WORK / "new").mkdir(parents=True)
        yield new
    finally:
        _settle(folder)


def files_in(folder: Path) -> list[str]:
    return sorted(path.relative_to(folder).as_posix() for path in folder.rglob("*") if path.is_file())


def swap(folder: Path, old_names: Collection[str]) -> None:
    """Put the staged files in place of `old_names`. Call it inside `staging`, whose end removes the links."""
    work = folder / _WORK
    new_names = files_in(work / "new")
    for name in new_names:
        sync(work / "new" / name)
        (folder / name).parent.mkdir(exist_ok=True)
    sync(work / "new")
    try:
        _link(work / "current", "old", work)
        (work / "old").mkdir()
        for name in old_names:
            (work / "old" / name).parent.mkdir(exist_ok=True)
            (work / "old" / name).hardlink_to(folder / name)
    except OSError:  # the file system has no links
        _move(work / "new", folder, new_names, old_names)
        return
    sync(work / "old")
    sync(work)
    for name in sorted({*old_names, *new_names}):
        _link(folder / name, os.path.relpath(work / "current" / name, (folder / name).parent), work)
    sync(folder)
    _link(work / "current", "new", work)
    sync(work)


def _link(path: Path, target: str, work: Path) -> None:
    (work / "link").symlink_to(target)
    (work / "link").replace(path)


def _settle(folder: Path) -> None:
    """Replace each link with the file that it points to, and remove what an export has left behind."""
    for path in [*folder.glob("*"), *folder.glob("[!.]*/*")]:
        if path.is_symlink() and _WORK in path.readlink().parts:
            if path.exists():
                path.resolve().replace(path)
            else:
                path.unlink()
    sync(folder)
    for left_over in folder.glob(_LEFT_OVER):
        shutil.rmtree(left_over)


def _move(new: Path, folder: Path, new_names: list[str], old_names: Collection[str]) -> None:
    """Without its index the folder does not load, so a kill in between cannot pass for a model of mixed shards."""
    for name in sorted(old_names, key=lambda name: (name != SAFE_WEIGHTS_INDEX_NAME, name.startswith("."))):
        (folder / name).unlink()
    # The hidden listing goes last and comes first, so that no file is ever there without it.
    for name in sorted(new_names, key=lambda name: (name == SAFE_WEIGHTS_INDEX_NAME, not name.startswith("."))):
        (new / name).replace(folder / name)
