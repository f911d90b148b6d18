"""Hosts whose memory is divided among NUMA nodes."""

import os
import re
from pathlib import Path

_NODES = "sys/devices/system/node"


def cores_by_node(root: Path = Path("/")) -> list[set[int]]:
    """The cores that this process may use, for each node that has some. Empty unless there are several such nodes."""
    nodes = [cores & os.sched_getaffinity(0) for _, cores in _nodes(root)]
    nodes = list(filter(None, nodes))
    return nodes if len(nodes) > 1 else []


def free_bytes_without_cores(root: Path = Path("/")) -> int:
    """The free memory of nodes without a processor. A GH200 shows its GPU's memory as one, among the host's."""
    listings = ((node / "meminfo").read_text() for node, cores in _nodes(root) if not cores)
    return sum(1024 * int(free) for listing in listings for free in re.findall(r"MemFree:\s*(\d+) kB", listing))


def _nodes(root: Path) -> list[tuple[Path, set[int]]]:
    found = []
    for listing in sorted((root / _NODES).glob("node*/cpulist")):
        spans = re.findall(r"(\d+)(?:-(\d+))?", listing.read_text())
        found.append((listing.parent, {core for low, high in spans for core in range(int(low), int(high or low) + 1)}))
    return found
