from types import SimpleNamespace

import psutil
import pytest

from megatrain.hardware.machine import free_host_bytes, out_of_memory_kills, usable_cores

GIB = 2**30


def container(root, listing, files):
    for name, text in {"proc/self/cgroup": listing, **{f"sys/fs/cgroup/{k}": v for k, v in files.items()}}.items():
        (root / name).parent.mkdir(parents=True, exist_ok=True)
        (root / name).write_text(f"{text}\n")
    return root


@pytest.mark.parametrize(
    ("listing", "files", "free_gib"),
    [
        ("0::/", {"memory.max": "max", "memory.current": GIB}, 1022),
        ("0::/", {"memory.max": 8 * GIB, "memory.current": 3 * GIB, "memory.stat": f"inactive_file {2 * GIB}"}, 6.875),
        ("0::/job/step", {"job/step/memory.max": "max", "job/memory.max": 8 * GIB, "job/memory.current": GIB}, 6.875),
        ("4:memory:/hidden", {"memory/memory.limit_in_bytes": 8 * GIB, "memory/memory.usage_in_bytes": 2 * GIB}, 5.875),
    ],
)
def test_a_containers_memory_limit_counts_less_a_margin(tmp_path, monkeypatch, listing, files, free_gib):
    monkeypatch.setattr(psutil, "virtual_memory", lambda: SimpleNamespace(available=1024 * GIB, total=1024 * GIB))
    assert free_host_bytes(container(tmp_path, listing, files)) == free_gib * GIB


@pytest.mark.parametrize(("share", "cores"), [("250000 100000", 3), ("max 100000", 64)])
def test_a_containers_share_of_cores_counts(tmp_path, monkeypatch, share, cores):
    monkeypatch.setattr("os.sched_getaffinity", lambda _: range(64), raising=False)
    assert usable_cores(container(tmp_path, "0::/", {"cpu.max": share})) == cores


def test_kills_for_memory_are_counted_in_the_container_or_else_on_the_machine(tmp_path):
    container(tmp_path, "0::/job", {}).joinpath("proc/vmstat").write_text("pgfault 9\noom_kill 5\n")
    assert out_of_memory_kills(tmp_path) == 5
    assert out_of_memory_kills(container(tmp_path, "0::/job", {"job/memory.events": "oom 3\noom_kill 2"})) == 2
