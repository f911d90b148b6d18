"""Makes runs that would disturb each other wait."""

import fcntl
import os
import subprocess
import tempfile
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path

from megatrain.hardware.machine import machine_id
from megatrain.launch.launchers import launched_rank


@contextmanager
def exclusive_use(sweep_folder: Path | None, ranks: int | None = None) -> Iterator[None]:
    """Wait for the GPUs of this machine's `ranks`. With no GPU, the jobs of a sweep wait for each other."""
    if launched_rank() is not None and os.environ["LOCAL_RANK"] != "0":
        locks = []  # the machine's first rank holds them all
    elif gpus := _gpus()[: ranks or 1]:
        # Every run takes them in one order, or two could each hold a GPU that the other waits for.
        locks = [Path(tempfile.gettempdir()) / f"megatrain-{gpu}.lock" for gpu in sorted(gpus)]
    else:
        locks = [sweep_folder / f".{machine_id()}.lock"] if sweep_folder else []
    with ExitStack() as held:
        for lock in locks:
            held.enter_context(_holding(lock))
        yield


@contextmanager
def _holding(lock: Path) -> Iterator[None]:
    with suppress(FileExistsError):
        lock.touch(exist_ok=False)
    with lock.open("r+" if os.access(lock, os.W_OK) else "r") as file:  # it may be another user's
        try:
            fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except BlockingIOError:
            print("Waiting for another run to finish.", flush=True)
            fcntl.flock(file, fcntl.LOCK_EX)
        yield


def _gpus() -> list[str]:
    """The UUIDs of the visible GPUs, in order. Their numbers would not do: under Slurm, every job has a number 0."""
    query = ["nvidia-smi", "--query-gpu=index,uuid", "--format=csv,noheader"]
    try:
        lines = subprocess.run(query, capture_output=True, text=True, check=True).stdout.splitlines()
    except (OSError, subprocess.CalledProcessError):
        return []
    uuids = {index: uuid for index, _, uuid in (line.partition(", ") for line in lines)}
    found: list[str] = []
    for name in map(str.strip, os.environ.get("CUDA_VISIBLE_DEVICES", ",".join(uuids)).split(",")):
        named = [uuid for index, uuid in uuids.items() if name and (name == index or uuid.startswith(name))]
        if not named or named[0] in found:
            break  # CUDA ignores the rest of the list too
        found.append(named[0])
    return found
