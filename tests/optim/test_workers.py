"""The update's threads."""

import gc
import threading
from collections import Counter

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from megatrain.kernels.optimizers import adamw_cpu
from megatrain.optim import optimizer
from megatrain.optim.workers import Task, Workers
from megatrain.runtime.models import update_threads
from tests.reference import cpu_engine, small_config, uneven_batch


def occupy(workers):
    """Keep the only CPU thread busy until the returned event is set."""
    busy, gate = threading.Event(), threading.Event()
    workers.submit(Task(0, 1, lambda _: busy.set() or gate.wait(60)))
    busy.wait(60)
    return gate


def test_the_lowest_priority_number_goes_first_and_equal_ones_in_order():
    workers, order = Workers(1), []
    gate = occupy(workers)
    tasks = [Task(int(name[0]), 2, lambda part, name=name: order.append(name)) for name in ("2", "1a", "0", "1b")]
    for task in tasks:
        workers.submit(task)
    gate.set()
    tasks[0].wait()
    workers.close()
    assert order == ["0", "0", "1a", "1a", "1b", "1b", "2", "2"]


def test_gpu_threads_take_what_busy_threads_leave_but_only_what_is_meant_for_them():
    workers, done = Workers(1, gpu_threads=2), []
    gate = occupy(workers)
    own = Task(1, 1, lambda _: done.append("own"))
    shared = Task(2, 9, lambda _: done.append("cpu"), lambda _: done.append("gpu"))
    workers.submit(own, shared)
    shared.wait()
    gate.set()
    own.wait()
    workers.close()
    assert done == ["gpu"] * 9 + ["own"]
    assert [share.parts for share in shared.shares] == [0, 9, 0]


def test_gpu_threads_pause_until_the_caller_waits_and_again_after_it(monkeypatch):
    monkeypatch.setattr("megatrain.optim.workers.PAUSE_SECONDS", 60)
    workers, began, proceed = Workers(1, gpu_threads=1), threading.Event(), threading.Event()
    first, second = (Task(priority, 1, None, lambda _: began.set()) for priority in (0, 2))
    between = Task(1, 1, None, lambda _: proceed.wait(60))  # or the second could be taken before the caller wakes
    workers.submit(first, between, second)
    assert not began.wait(0.2)
    workers.wait(first)
    assert began.is_set()
    proceed.set()
    assert not second.done.wait(0.2)
    workers.wait(second)
    workers.close()
    assert second.shares[1].parts == 1


def test_a_pause_ends_though_the_caller_never_waits():
    workers, task = Workers(1, gpu_threads=1), Task(0, 3, None, lambda _: None)
    workers.submit(task)
    assert task.done.wait(60)
    workers.close()


def test_a_pause_lasts_while_the_caller_is_queueing(monkeypatch):
    monkeypatch.setattr("megatrain.optim.workers.PAUSE_SECONDS", 0.01)
    workers, (first, second) = Workers(1, gpu_threads=1), (Task(0, 3, None, lambda _: None) for _ in range(2))
    with workers.queueing():
        workers.submit(first)
        assert not first.done.wait(0.2)
        workers.wait(first)
        workers.submit(second)
    assert second.done.wait(60)
    workers.close()


@pytest.mark.parametrize(
    ("cores", "device", "shares", "threads"),
    [
        (16, "cpu", False, 16),
        (16, "cuda", False, 15),
        (16, "cuda", True, 12),
        (8, "cuda", True, 6),
        (1, "cuda", True, 1),
    ],
)
def test_the_update_leaves_cores_to_the_threads_that_drive_the_gpu(cores, device, shares, threads):
    assert update_threads(cores, torch.device(device), shares) == threads


@given(st.integers(1, 4), st.integers(0, 3), st.lists(st.tuples(st.integers(0, 2), st.integers(1, 30), st.booleans())))
def test_every_part_is_done_once_whenever_tasks_come(threads, gpu_threads, shapes):
    workers, done, tasks = Workers(threads, gpu_threads), [], []
    for number, (priority, parts, shared) in enumerate(shapes):

        def work(part, number=number):
            done.append((number, part))

        tasks.append(Task(priority, parts, work, work if shared else None))
        workers.submit(tasks[-1])
    assert all(task.done.wait(60) for task in tasks)
    workers.close()
    assert Counter(done) == Counter((number, part) for number, task in enumerate(tasks) for part in range(task.parts))


def test_starting_an_update_makes_no_object_for_each_part(monkeypatch):
    gate = threading.Event()
    monkeypatch.setattr(optimizer, "CHUNK", 8)  # over 5,000 parts
    monkeypatch.setattr(adamw_cpu, "update", lambda *_: gate.wait(60))
    with cpu_engine(small_config(), placement="host") as engine:
        engine.backward(uneven_batch(0))
        gc.collect()
        before = len(gc.get_objects())
        engine.update()
        made = len(gc.get_objects()) - before
        gate.set()
    assert made < 2000
