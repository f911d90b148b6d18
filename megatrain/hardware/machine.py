"""What this process may really use of the machine, with container limits counted."""

import hashlib
import math
import os
import platform
import re
import shutil
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from fractions import Fraction
from pathlib import Path
from typing import Any

import psutil

from megatrain.hardware.numa import free_bytes_without_cores

# The files that hold a control group's limit and use, and the prefix of its totals in memory.stat: version 2, then 1.
_MEMORY_FILES = (("memory.max", "memory.current", ""), ("memory.limit_in_bytes", "memory.usage_in_bytes", "total_"))


@dataclass(frozen=True)
class Resources:
    """Free memory. Without a GPU the host also plays the compute device, and pays for both."""

    host_bytes: int
    gpu_bytes: int | None
    disk_bytes: int = 0
    ranks: int = 1  # that share the host's memory, cores and disk. Each has `gpu_bytes` to itself
    is_unified: bool = False  # the GPU has no memory of its own, so both come out of host_bytes


def free_host_bytes(root: Path = Path("/")) -> int:
    """The memory that can still be taken, less a margin in which a run can be stopped before the kernel kills it."""
    machine = psutil.virtual_memory()
    free_bytes = machine.available - free_bytes_without_cores(root) - _margin_bytes(machine.total)
    for group in _control_groups(root, "memory"):
        for limit_file, usage_file, prefix in _MEMORY_FILES:
            limit = _words(group / limit_file)
            if limit and limit != ["max"]:
                words = _words(group / "memory.stat")
                stat = dict(zip(words[::2], words[1::2], strict=True))
                # Cached files count as used, but the kernel drops them before it kills.
                cache_bytes = sum(int(stat.get(f"{prefix}{state}_file", 0)) for state in ("active", "inactive"))
                used_bytes = sum(map(int, _words(group / usage_file))) - cache_bytes
                free_bytes = min(free_bytes, int(limit[0]) - used_bytes - _margin_bytes(int(limit[0])))
    return max(0, free_bytes)


def free_disk_bytes(folder: str | None) -> int:
    """The free space on the disk of the folder, or of the working directory, less a margin for other files."""
    path = Path(folder or ".").expanduser().absolute()
    usage = shutil.disk_usage(next(place for place in (path, *path.parents) if os.path.exists(place)))  # noqa: PTH110
    return max(0, usage.free - min(usage.free // 16, 2**31))


def out_of_memory_kills(root: Path = Path("/")) -> int:
    """How many processes the kernel has killed for memory: in this control group, or else on the machine."""
    groups = list(_control_groups(root, "memory"))
    files = [group / name for group in groups for name in ("memory.events", "memory.oom_control")]
    for file in [*files, root / "proc/vmstat"]:
        if "oom_kill" in (words := _words(file)):
            return int(words[words.index("oom_kill") + 1])
    return 0


def allowed_cores() -> set[int]:
    """The numbers of the cores that this process may run on."""
    return os.sched_getaffinity(0) if hasattr(os, "sched_getaffinity") else set(range(os.cpu_count() or 1))


def usable_cores(root: Path = Path("/")) -> int:
    return share_of_cores([], root)


def share_of_cores(others: Sequence[set[int]], root: Path = Path("/")) -> int:
    """How many cores this process gets, given the allowed cores of `others`. All of them share any quota."""
    bound = sum(Fraction(1, 1 + sum(core in other for other in others)) for core in allowed_cores())
    quotas = (math.ceil(cores) // (1 + len(others)) for _, cores in _cpu_quotas(root))
    return max(1, min([int(bound), *quotas]))


def core_pools(root: Path = Path("/")) -> list[tuple[float, float]]:
    """The allowed cores, and each quota on them: its size in cores, and the CPU seconds that anyone has drawn on it."""
    times = _core_times()
    pools = [(float(len(times)), sum(each.user + each.nice + each.system for each in times))]
    for group, cores in _cpu_quotas(root):
        if "usage_usec" in (words := _words(group / "cpu.stat")):
            pools.append((cores, int(words[words.index("usage_usec") + 1]) / 1e6))
        elif words := _words(group / "cpuacct.usage"):
            pools.append((cores, int(words[0]) / 1e9))
    return pools


def stolen_seconds() -> float:
    """For how long the allowed cores have had work while the hypervisor ran another machine."""
    return sum(getattr(each, "steal", 0) for each in _core_times())


def machine_id() -> str:
    """Virtual machines restored from one snapshot share a boot id, so the processor and the GPUs are hashed too."""
    files = [*Path("/proc/sys/kernel/random").glob("boot_id"), *Path("/proc/driver/nvidia/gpus").glob("*/information")]
    facts = [file.read_text() for file in sorted(files)] or [platform.node(), str(psutil.boot_time())]
    return hashlib.sha256(repr([facts, processor("model name")]).encode()).hexdigest()[:16]


def processor(key: str) -> str | None:
    info = Path("/proc/cpuinfo")
    found = re.search(rf"^{key}\s*: (.*)$", info.read_text(), re.MULTILINE) if info.exists() else None
    return found[1] if found else None


def _core_times() -> list[Any]:
    allowed = allowed_cores()
    return [times for core, times in enumerate(psutil.cpu_times(percpu=True)) if core in allowed]


def _cpu_quotas(root: Path) -> Iterator[tuple[Path, float]]:
    for group in _control_groups(root, "cpu"):
        share = _words(group / "cpu.max") or _words(group / "cpu.cfs_quota_us") + _words(group / "cpu.cfs_period_us")
        if share and share[0].isdigit():
            yield group, int(share[0]) / int(share[1])


def _margin_bytes(total_bytes: int) -> int:
    return min(total_bytes // 64, 2**31)


def _control_groups(root: Path, controller: str) -> Iterator[Path]:
    """The folders of this process's control group and of its ancestors, whose limits bind it too."""
    listing = root / "proc/self/cgroup"
    for line in listing.read_text().splitlines() if listing.exists() else []:
        _, controllers, name = line.split(":", 2)
        if not controllers or controller in controllers.split(","):
            group = Path(name.lstrip("/"))
            yield from (root / "sys/fs/cgroup" / controllers / folder for folder in (group, *group.parents))


def _words(file: Path) -> list[str]:
    return file.read_text().split() if file.exists() else []
