"""Starts a run's child processes, one for each of its ranks here, and reads their reports."""

import json
import os
import signal
import subprocess
import sys
from contextlib import suppress
from dataclasses import asdict
from pathlib import Path
from typing import Any

import psutil

from megatrain.config.schema import TUNED_BASELINES, Config
from megatrain.launch.environment import PACKAGE_PARENT
from megatrain.launch.launchers import RANK_VARIABLES, cores_for_a_rank, launched_rank
from megatrain.system import Limits


class Child:
    """`local_rank` counts the children of one supervisor. A launcher's supervisor has only one."""

    def __init__(self, config: Config, scratch: str, limits: Limits | None, local_rank: int) -> None:
        launched = launched_rank() if config.parallel.ranks else None
        self.rank = local_rank if launched is None else launched
        self._reading, writing = os.pipe()
        self._unread = b""
        self.process = psutil.Popen(
            # -P keeps the user's folder off the module path, where a file of theirs could shadow a library.
            [sys.executable, "-P", "-Wignore::FutureWarning", "-m", "megatrain.launch.start", str(writing)],
            stdin=subprocess.PIPE,
            pass_fds=[writing],
            env=_environment(config, None if launched is not None else local_rank),
            start_new_session=True,  # Ctrl-C then reaches this process alone, which writes the record
        )
        os.close(writing)
        order = {"config": asdict(config), "scratch": scratch, "limits": limits}
        order["store_file"] = str(Path(scratch, "ranks")) if launched is None else None
        with suppress(BrokenPipeError):
            os.write(self.process.stdin.fileno(), json.dumps(order).encode() + b"\n")

    def fileno(self) -> int:
        return self._reading

    def read(self) -> list[dict[str, Any]] | None:
        """The reports that have come, or None once the process has ended."""
        if not (piece := os.read(self._reading, 2**16)):
            return None
        *lines, self._unread = (self._unread + piece).split(b"\n")
        return list(map(json.loads, lines))

    def kill(self) -> None:
        """Also kills every process that it started."""
        with suppress(ProcessLookupError, PermissionError):
            os.killpg(self.process.pid, signal.SIGKILL)
        self.process.wait()
        self.process.stdin.close()
        os.close(self._reading)


def python_environment() -> dict[str, str]:
    environment = dict(os.environ)
    if (PACKAGE_PARENT / "run.py").exists():  # a checkout, which need not be installed
        environment["PYTHONPATH"] = os.pathsep.join(filter(None, [str(PACKAGE_PARENT), os.environ.get("PYTHONPATH")]))
    return environment


def _environment(config: Config, own_rank: int | None) -> dict[str, str]:
    """Without `own_rank`, the rank's variables stay as a launcher set them."""
    environment = python_environment()
    if not environment.keys() & {"PYTORCH_ALLOC_CONF", "PYTORCH_CUDA_ALLOC_CONF"}:
        environment["PYTORCH_ALLOC_CONF"] = "expandable_segments:True"  # freed activations can then hold gradients
    if config.system.name in TUNED_BASELINES:
        # The engine asks for huge pages itself. The user's tunables come last, and so win.
        tunables = ["glibc.malloc.hugetlb=1", os.environ.get("GLIBC_TUNABLES")]
        environment["GLIBC_TUNABLES"] = ":".join(filter(None, tunables))
    # DeepSpeed looks for ninja on the path, which lacks a virtual environment that was never activated.
    environment["PATH"] = os.pathsep.join([os.environ.get("PATH", os.defpath), str(Path(sys.executable).parent)])
    ranks = config.parallel.ranks
    if ranks or config.system.name != "megatrain":  # the engine's update takes every core, whatever this says
        environment["OMP_NUM_THREADS"] = str(cores_for_a_rank(ranks or 1))
    if ranks:
        if own_rank is not None:
            environment |= zip(RANK_VARIABLES, map(str, (own_rank, own_rank, ranks, ranks)), strict=True)
        if config.parallel.machines == 1:  # nothing should listen beyond this machine
            environment |= {"GLOO_SOCKET_IFNAME": "lo", "NCCL_SOCKET_IFNAME": "lo"}
    return environment
