"""Machines that we do not have, simulated by what they report."""

import os
import sys
import threading
from types import SimpleNamespace

import pytest
import torch

from megatrain import SpeedWarning, Unsupported
from megatrain.hardware import devices, host_memory, numa
from megatrain.hardware.machine import free_host_bytes
from megatrain.optim import optimizer
from megatrain.optim.workers import Task, Workers
from megatrain.state import unit_state
from tests.reference import cpu_engine, small_config, uneven_batch, whole_state

GPU = torch.device("cuda", 0)
CORES = sorted(os.sched_getaffinity(0))
needs_two_cores = pytest.mark.skipif(len(CORES) < 2, reason="needs a core for each node")


def pretend_gpu(monkeypatch, name, major, minor, built_for=("sm_75", "sm_80", "sm_90a", "compute_120")):
    properties = SimpleNamespace(name=name, major=major, minor=minor)
    monkeypatch.setattr(torch.cuda, "get_device_properties", lambda _: properties)
    monkeypatch.setattr(torch.cuda, "get_arch_list", lambda: built_for)


def test_a_gpu_without_bf16_is_told_to_use_fp32(monkeypatch):
    pretend_gpu(monkeypatch, "Tesla T4", 7, 5)
    devices.check_gpu(GPU, torch.float32)
    with pytest.raises(Unsupported, match=r"Tesla T4 has no bf16.*train.dtype=fp32"):
        devices.check_gpu(GPU, torch.bfloat16)


def test_a_gpu_that_is_too_old_for_this_pytorch_is_refused(monkeypatch):
    pretend_gpu(monkeypatch, "Tesla V100", 7, 0)
    with pytest.raises(Unsupported, match="no kernels for the Tesla V100"):
        devices.check_gpu(GPU, torch.float32)


def test_triton_without_a_compiler_gets_both_remedies(monkeypatch):
    class Driver:
        @property
        def active(self):
            raise RuntimeError("Failed to find C compiler.")

    monkeypatch.setitem(sys.modules, "triton", SimpleNamespace())
    monkeypatch.setitem(sys.modules, "triton.runtime", SimpleNamespace(driver=Driver()))
    with pytest.raises(Unsupported, match=r"Failed to find C compiler. Install .* system.compile=false"):
        devices.check_triton()


def write_nodes(root, *nodes):
    for number, (cores, free_kb) in enumerate(nodes):
        folder = root / f"sys/devices/system/node/node{number}"
        folder.mkdir(parents=True)
        (folder / "cpulist").write_text(f"{cores}\n")
        (folder / "meminfo").write_text(f"Node {number} MemTotal: 99999999 kB\nNode {number} MemFree:   {free_kb} kB\n")


def test_a_gh200s_gpu_memory_is_not_counted_as_the_hosts(tmp_path, monkeypatch):
    monkeypatch.setattr("psutil.virtual_memory", lambda: SimpleNamespace(total=2**39, available=2**39))
    alone = free_host_bytes(tmp_path)
    write_nodes(tmp_path, ("0-71", 400_000_000), ("", 96_000_000), ("", 0))
    assert alone - free_host_bytes(tmp_path) == 1024 * 96_000_000
    assert numa.cores_by_node(tmp_path) == []


def test_only_the_cores_that_the_process_may_use_make_a_node(tmp_path, monkeypatch):
    write_nodes(tmp_path, ("0-3,8-11", 1), ("4-7,12", 1), ("13-15", 1))
    monkeypatch.setattr(os, "sched_getaffinity", lambda _: {3, 4, 8, 12})
    assert numa.cores_by_node(tmp_path) == [{3, 8}, {4, 12}]


@needs_two_cores
def test_a_part_is_updated_on_its_own_node():
    nodes, in_step, ran_on = [{CORES[0]}, {CORES[1]}], threading.Barrier(2, timeout=20), {}

    def work(part):
        ran_on[part] = os.sched_getaffinity(0)
        in_step.wait()  # so that neither node runs out of parts first

    workers, task = Workers(2, nodes=nodes), Task(0, 8, work)
    workers.submit(task)
    workers.wait(task)
    workers.close()
    assert ran_on == {part: nodes[part % 2] for part in range(8)}
    assert sorted(os.sched_getaffinity(0)) == CORES


@needs_two_cores
def test_a_part_is_first_touched_on_its_own_node():
    nodes, touched = [{CORES[0]}, {CORES[1]}], {}

    def part(number):
        array = SimpleNamespace(fill=lambda _: touched.setdefault(number, os.sched_getaffinity(0)))
        return [SimpleNamespace(numpy=lambda: array)]

    host_memory.zero_on_nodes([part(number) for number in range(5)], nodes)
    assert touched == {number: nodes[number % 2] for number in range(5)}


@pytest.mark.slow
@pytest.mark.parametrize("moments", ["fp32", "int8"])
def test_several_nodes_change_no_result(monkeypatch, moments):
    def trained():
        with cpu_engine(small_config(), placement="host", moments=moments, lr=1e-2) as engine:
            for step in range(2):
                engine.step(uneven_batch(step))
            return whole_state(engine)

    monkeypatch.setattr(optimizer, "CHUNK", 1024)
    monkeypatch.setattr(unit_state, "UPDATE_CHUNK", 1024)
    expected = trained()
    monkeypatch.setattr(numa, "cores_by_node", lambda: [{CORES[0]}, {CORES[-1]}, {CORES[0]}])
    assert torch.equal(trained(), expected)


@pytest.mark.gpu
def test_memory_that_cannot_be_pinned_is_used_all_the_same(monkeypatch):
    def losses():
        with cpu_engine(small_config(), device="cuda", placement="host", share_update=True, lr=1e-2) as engine:
            return [engine.step(uneven_batch(step)).loss for step in range(3)]

    expected, runtime = losses(), torch.cuda.cudart()
    refusing = SimpleNamespace(
        cudaHostRegister=lambda _, size, flags: runtime.cudaHostRegister(0, size, flags),
        cudaHostUnregister=runtime.cudaHostUnregister,
        cudaMemGetInfo=runtime.cudaMemGetInfo,
    )
    monkeypatch.setattr(torch.cuda, "cudart", lambda: refusing)
    with pytest.warns(SpeedWarning, match="could be pinned"):
        assert losses() == pytest.approx(expected, rel=1e-3)
