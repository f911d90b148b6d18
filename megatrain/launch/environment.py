"""Describes the machine and the software, without naming the user or the host."""

import json
import logging
import platform
import subprocess
from contextlib import suppress
from importlib import metadata
from pathlib import Path
from typing import Any

import psutil

from megatrain.hardware.machine import processor, usable_cores

PACKAGE_PARENT = Path(__file__).parents[2]

_LIBRARIES = (
    *("megatrain", "torch", "transformers", "numba", "triton"),
    *("deepspeed", "liger-kernel", "fla-core", "trl"),
)


def describe_environment() -> dict[str, Any]:
    """The child process fills in `gpu`, since it is the one that loads PyTorch."""
    versions = {}
    for library in _LIBRARIES:
        with suppress(metadata.PackageNotFoundError):
            versions[library] = metadata.version(library)
    return {
        "gpu": None,
        "cpu": processor("model name") or platform.machine(),
        "cpu_cache": processor("cache size"),
        "cores": usable_cores(),
        "host_memory_gb": psutil.virtual_memory().total / 1e9,
        "python": platform.python_version(),
        "versions": versions,
        "commit": _commit(),
    }


def describe_version() -> str:
    environment = describe_environment()
    versions, commit = environment["versions"], environment["commit"]
    ours = f"megatrain {versions.pop('megatrain', '(not installed)')}" + (f" at {commit}" if commit else "")
    return f"{ours}\nwith {', '.join(f'{name} {version}' for name, version in versions.items())}"


def quiet_torchao() -> None:
    """transformers imports it wherever it is installed, and it then warns of kernels that training never uses."""
    for name in ("torchao", "torch.utils._pytree"):
        logging.getLogger(name).addFilter(lambda record: record.levelno >= logging.ERROR)


def _commit() -> str | None:
    """The commit of a checkout, with "-dirty" if tracked files differ, or the one that pip installed from."""
    with suppress(OSError, subprocess.CalledProcessError, metadata.PackageNotFoundError):
        if (PACKAGE_PARENT / ".git").exists():
            command = ["git", "describe", "--always", "--dirty", "--abbrev=40", "--exclude=*"]
            return subprocess.run(
                command, cwd=PACKAGE_PARENT, capture_output=True, text=True, check=True
            ).stdout.strip()
        origin = json.loads(metadata.distribution("megatrain").read_text("direct_url.json") or "{}")
        return origin.get("vcs_info", {}).get("commit_id")
    return None
