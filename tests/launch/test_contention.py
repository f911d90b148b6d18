"""Runs on a busy host are known as such, and form no ratio."""

import os
import subprocess
import sys
import time

import psutil
import pytest

from megatrain.bench.report.comparison import comparison_table
from megatrain.bench.report.report import print_comparison
from megatrain.bench.report.runs import find_files, read_runs
from megatrain.hardware import machine
from megatrain.launch.contention import Contention, Sample, cores_lacked
from tests.bench.report.test_report import store


@pytest.mark.parametrize(
    ("own", "pools", "queued", "stolen", "lacked"),
    [
        (20, [(2, 20)], {"1": 30}, 0, 0),  # its threads wait only for each other
        (8, [(2, 20)], {"1": 12}, 0, 1.2),
        (8, [(2, 20)], {}, 0, 1.2),  # on a system that does not count waits
        (10, [(2, 20)], {"1": 0}, 0, 0),  # others took a core that it had no use for
        (20, [(64, 400), (2, 20)], {"1": 9}, 0, 0),  # a quota on a large host with cores to spare
        (5, [(64, 400), (2, 20)], {"1": 15}, 0, 1.5),  # others drew on the same quota
        (15, [(2, 15)], {"1": 0}, 5, 0.5),
    ],
)
def test_only_cores_that_others_took_and_the_run_waited_for_are_lacked(own, pools, queued, stolen, lacked):
    first = Sample(0, 0, [(size, 0) for size, _ in pools], 0, {})
    assert cores_lacked(first, Sample(10, own, pools, stolen, queued), cores=2) == pytest.approx(lacked)


@pytest.mark.skipif(sys.platform != "linux", reason="it binds processes to a core")
def test_a_real_process_on_the_runs_core_is_noticed(monkeypatch):
    allowed = os.sched_getaffinity(0)
    os.sched_setaffinity(0, {min(allowed)})
    monkeypatch.setattr(psutil.Process, "children", lambda *_, **__: [])  # the busy one stands for a stranger
    try:
        with subprocess.Popen([sys.executable, "-Sc", "while True: pass"]) as busy:
            try:
                contention, end = Contention(), time.monotonic() + 0.6
                while time.monotonic() < end:
                    pass
                found = contention.after({"step": {"timed": True}, "last_update_seconds": 0.0})
            finally:
                busy.kill()
        assert machine.usable_cores() == 1
    finally:
        os.sched_setaffinity(0, allowed)
    assert found["cores_lacked"] > 0.25


@pytest.mark.parametrize(
    ("engine", "peer", "speed_up"),
    [
        ([None], [None], "3.00x"),
        ([0.1], [0], "3.00x"),
        ([0], [1.1], None),
        ([0.9], [0], None),
        ([0], [0, 1], "3.00x"),
    ],
)
def test_no_ratio_comes_from_a_run_that_lacked_its_cores(tmp_path, capsys, engine, peer, speed_up):
    for system, seconds, lacked in (("megatrain", 1, engine), ("native", 3, peer)):
        for cores in lacked:
            step = seconds * (40 if (cores or 0) > 0.5 else 1)
            store(tmp_path, f"system={system}", seconds=(step, step), cores_lacked=cores)
    cells = comparison_table(read_runs(find_files(tmp_path))[0]).cells
    assert cells.iloc[1].get("Speed-up, auto") == speed_up
    assert cells["Step seconds"].str.contains("lacked cores").any() == (speed_up is None)
    print_comparison(find_files(tmp_path))
    assert ("lacked their cores" in capsys.readouterr().out) == (speed_up is None)
