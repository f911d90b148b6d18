"""The tuned baselines get huge pages, as the engine does."""

import platform
import subprocess
import sys
from pathlib import Path

import pytest

from megatrain.launch.children import _environment
from tests.command import composed

MODE = Path("/sys/kernel/mm/transparent_hugepage/enabled")
LIBC, VERSION = platform.libc_ver()

pytestmark = pytest.mark.skipif(
    not (MODE.exists() and "[madvise]" in MODE.read_text() and LIBC == "glibc")
    or tuple(map(int, VERSION.split("."))) < (2, 35),
    reason="needs glibc 2.35, and a kernel that gives huge pages only on request",
)


def asks_for_huge_pages(system):
    script = "state = bytearray(2**26); print(open('/proc/self/smaps').read())"
    maps = subprocess.check_output(
        [sys.executable, "-c", script], env=_environment(composed(f"system={system}"), 0), text=True
    )
    return any("hg" in line.split() for line in maps.splitlines() if line.startswith("VmFlags:"))


@pytest.mark.parametrize(("system", "expected"), [("zero3_tuned", True), ("reflow", True), ("zero3", False)])
def test_only_tuned_baselines_ask_for_huge_pages(system, expected, monkeypatch):
    monkeypatch.delenv("GLIBC_TUNABLES", raising=False)
    assert asks_for_huge_pages(system) == expected


@pytest.mark.parametrize(("tunables", "expected"), [("glibc.malloc.hugetlb=0", False), ("glibc.malloc.check=0", True)])
def test_the_users_own_tunables_come_on_top(tunables, expected, monkeypatch):
    monkeypatch.setenv("GLIBC_TUNABLES", tunables)
    assert asks_for_huge_pages("zero3_tuned") == expected
