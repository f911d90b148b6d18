"""Clusters that the tests cannot reach, with stand-ins for their GPUs, launchers and networks."""

import fcntl
import os
import subprocess
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import nullcontext
from datetime import timedelta
from types import SimpleNamespace

import pytest
import torch
import torch.distributed as dist

from megatrain.errors import InputError, MegaTrainError
from megatrain.hardware import machine, ranks, rendezvous
from megatrain.hardware.machine import Resources
from megatrain.launch import gpu_lock, launchers
from tests.command import wait_for


def launch(monkeypatch, rank, count=4, **more):
    for name, value in {**dict(zip(launchers.RANK_VARIABLES, (rank, rank, count, count), strict=True)), **more}.items():
        monkeypatch.setenv(name, str(value))


@pytest.mark.parametrize(
    ("visible", "count", "local_rank", "expected"),
    [(None, 3, None, "abc"), ("3,1,0", 2, None, "bd"), ("GPU-c", 2, None, "c"), (None, 2, 0, "ab"), (None, 2, 1, "")],
)
def test_the_lock_covers_all_of_a_runs_gpus(tmp_path, monkeypatch, visible, count, local_rank, expected):
    listing = "".join(f"{index}, GPU-{name}\n" for index, name in enumerate("abcd"))
    monkeypatch.setattr(subprocess, "run", lambda *_, **__: SimpleNamespace(stdout=listing))
    monkeypatch.setattr(gpu_lock.tempfile, "gettempdir", lambda: str(tmp_path))
    monkeypatch.delenv("CUDA_VISIBLE_DEVICES", raising=False)
    if visible:
        monkeypatch.setenv("CUDA_VISIBLE_DEVICES", visible)
    if local_rank is not None:
        launch(monkeypatch, local_rank, count)
    with gpu_lock.exclusive_use(None, count):
        locks = sorted(tmp_path.iterdir())
        assert [lock.stem[-1] for lock in locks] == list(expected)
        for lock in locks:
            with lock.open() as file, pytest.raises(BlockingIOError):
                fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB)


@pytest.mark.parametrize(
    ("others", "cores"),
    [([range(12, 24), range(24, 36)], 12), ([range(12)] * 2, 4), ([range(12), range(12, 24), range(12, 24)], 6)],
)
def test_only_cores_that_ranks_share_are_divided(tmp_path, monkeypatch, others, cores):
    monkeypatch.setattr(machine, "allowed_cores", lambda: set(range(12)))
    assert machine.share_of_cores(list(map(set, others)), tmp_path) == cores


@pytest.mark.parametrize(("usable", "tasks", "cores"), [(12, 4, 12), (48, 4, 12), (12, 1, 3)])
def test_a_slurm_task_keeps_its_threads_but_torchruns_ranks_share_theirs(monkeypatch, usable, tasks, cores):
    launch(monkeypatch, 1, SLURM_NTASKS=tasks, SLURM_CPUS_PER_TASK=12)
    monkeypatch.setattr(launchers, "usable_cores", lambda: usable)
    assert launchers.cores_for_a_rank(4) == cores


@pytest.mark.parametrize(("other", "backend"), [("GPU-b", "cpu:gloo,cuda:nccl"), ("GPU-a", "gloo")])
def test_tasks_that_each_see_one_gpu_use_nccl_unless_it_is_the_same(monkeypatch, other, backend):
    store, chosen = dist.HashStore(), []
    store.set("gpu/1", f'"{other}"')
    for name, value in {"is_available": True, "device_count": 1, "current_device": 0}.items():
        monkeypatch.setattr(torch.cuda, name, lambda value=value: value)
    monkeypatch.setattr(torch.cuda, "get_device_properties", lambda _: SimpleNamespace(uuid="GPU-a"))
    monkeypatch.setattr(dist, "init_process_group", lambda name, **_: chosen.append(name))
    monkeypatch.setattr(dist, "new_group", lambda **_: None)
    monkeypatch.setattr(ranks, "open_store", lambda *_: store)
    monkeypatch.setattr(ranks, "Patience", lambda *_: None)
    monkeypatch.setattr(ranks, "_own_group", None)
    assert ranks.join(0, 2, 2, None, 5) == (backend == "gloo")
    assert chosen == [backend]


def test_the_plan_gets_what_nccls_buffers_leave(monkeypatch):
    used, zeros = set(), torch.zeros

    def collective(name, tensor):
        used.add((name, tensor.numel() > 2**20))
        return SimpleNamespace(wait=lambda: None)

    monkeypatch.setattr(ranks, "_all_gather", lambda whole, *_, **__: collective("gather", whole))
    monkeypatch.setattr(ranks, "_reduce_scatter", lambda _, whole, **__: collective("scatter", whole))
    monkeypatch.setattr(dist, "all_reduce", lambda whole, *_, **__: collective("reduce", whole))
    monkeypatch.setattr(dist, "all_gather_object", lambda *_, **__: None)
    monkeypatch.setattr(dist, "get_backend_config", lambda: "cpu:gloo,cuda:nccl")
    monkeypatch.setattr(torch, "zeros", lambda size, device: zeros(size))
    monkeypatch.setattr(torch.cuda, "mem_get_info", lambda _: (9000 - 200 * len(used), 0))
    monkeypatch.setattr(torch.cuda, "get_device_properties", lambda _: SimpleNamespace(uuid="GPU-a"))
    monkeypatch.setattr(torch.cuda, "device", nullcontext)
    monkeypatch.setattr(torch.cuda, "synchronize", lambda _: None)
    joined = ranks.Ranks()
    joined.is_joined = True
    assert joined.least(Resources(10**6, 9000), torch.device("cuda", 1)).gpu_bytes == 9000 - 200 * 6


NCCL = "NCCL error in: /src/NCCLUtils.cpp:77, unhandled system error, NCCL version 2.28.9\nnccl{}.\nLast error:\n{}"


@pytest.mark.parametrize(
    ("said", "words", "blames"),
    [
        (NCCL.format("SystemError", "No space left on device for /dev/shm/nccl-x"), "No space left on device", False),
        (NCCL.format("UnhandledCudaError", "Cuda failure 101 'invalid device ordinal'"), "gpus_per_node", False),
        ("Gloo connectFullMesh failed with timed out connecting: remote=[127.0.1.1]:9", "GLOO_SOCKET_IFNAME", False),
        ("[pair.cc:534] Connection closed by peer [127.0.1.1]:9", "closed by peer", True),
    ],
)
def test_a_failed_collective_keeps_its_cause(said, words, blames):
    with pytest.raises(MegaTrainError, match=words) as caught, ranks._naming_the_cause():
        raise dist.DistBackendError(said)
    assert ("Another rank" in str(caught.value)) == blames
    assert "127.0.1.1" not in caught.value.shareable


@pytest.mark.parametrize("downloads", [True, False])
def test_a_rank_is_awaited_for_as_long_as_it_makes_progress(tmp_path, monkeypatch, downloads):
    monkeypatch.setenv("GLOO_SOCKET_IFNAME", "lo")
    monkeypatch.setattr(rendezvous, "_LEAST_CORES", 100)  # the two ranks are threads of one process
    store, ended, clock = dist.HashStore(), threading.Event(), SimpleNamespace(seconds=0, threads=[])

    def sleep(seconds):
        """Time passes only as the working rank's thread looks for progress, so a busy machine changes nothing."""
        clock.threads.append(threading.current_thread())
        if ended.wait(0.02):
            raise RuntimeError  # ends the thread, which would otherwise slow down every later test
        if clock.threads[0] is threading.current_thread():
            (tmp_path / "shard").write_bytes(bytes(4096 if downloads else 0))
            clock.seconds += seconds

    counted = SimpleNamespace(**vars(time) | {"sleep": sleep, "monotonic": lambda: clock.seconds})
    monkeypatch.setattr(rendezvous, "time", counted)
    patiences = [rendezvous.Patience(store, 0.4)]
    wait_for(lambda: clock.threads)
    patiences.append(rendezvous.Patience(store, 0.4))

    def rank(index):
        group, total = dist.ProcessGroupGloo(store, index, 2, timedelta(seconds=120)), torch.ones(1)
        late_seconds = clock.seconds + 3
        if index == 0:
            wait_for(lambda: ended.is_set() or (downloads and clock.seconds > late_seconds))
        try:
            patiences[index].wait(group.allreduce([total]))
        finally:
            ended.set()
        return total.item()

    with ThreadPoolExecutor(2) as pool:
        _, waiting = (pool.submit(rank, index) for index in range(2))
        with nullcontext() if downloads else pytest.raises(RuntimeError, match="no rank has made progress"):
            assert waiting.result() == 2
    for thread in set(clock.threads):
        thread.join()


@pytest.mark.parametrize(
    ("routes", "name_is_reachable", "expected"),
    [
        ({"first": "192.0.2.7"}, False, "ib0"),
        ({"192.0.2.8": "192.0.2.7"}, False, "ib0"),  # the first machine, whose own name leads to loopback
        ({"first": "192.0.2.7"}, True, None),
        ({}, False, InputError),
    ],
)
def test_gloo_gets_the_interface_that_leads_to_the_other_machines(monkeypatch, routes, name_is_reachable, expected):
    store = dist.HashStore()
    store.set("address/1", '"192.0.2.8"')
    cards = {"lo": [SimpleNamespace(address="127.0.0.1")], "ib0": [SimpleNamespace(address="192.0.2.7")]}
    monkeypatch.setattr(os, "environ", {"MASTER_ADDR": "first"})
    monkeypatch.setattr(rendezvous, "_address_towards", routes.get)
    monkeypatch.setattr(rendezvous, "_name_is_reachable", lambda: name_is_reachable)
    monkeypatch.setattr(rendezvous.psutil, "net_if_addrs", lambda: cards)
    with pytest.raises(InputError, match="GLOO_SOCKET_IFNAME") if expected is InputError else nullcontext():
        rendezvous.choose_interface(store, 0, 2)
        assert os.environ.get("GLOO_SOCKET_IFNAME") == expected
