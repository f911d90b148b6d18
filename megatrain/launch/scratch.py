"""A run's scratch folder. One that a killed run left behind is removed by the next."""

import fcntl
import shutil
import tempfile
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path

_PREFIX = ".scratch-"
_IN_USE = "in-use"  # locked for as long as its run lives


@contextmanager
def scratch_folder(parent: Path) -> Iterator[str]:
    for folder in parent.glob(f"{_PREFIX}*"):
        with suppress(OSError), (folder / _IN_USE).open("r+") as lock:
            fcntl.flock(lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
            shutil.rmtree(folder)
    with ExitStack() as stack:
        scratch = stack.enter_context(tempfile.TemporaryDirectory(prefix=_PREFIX, dir=parent))
        unlocked = Path(scratch, "new")
        fcntl.flock(stack.enter_context(unlocked.open("w")), fcntl.LOCK_EX)
        unlocked.rename(unlocked.with_name(_IN_USE))  # after locking, or another run could think it abandoned
        yield scratch
