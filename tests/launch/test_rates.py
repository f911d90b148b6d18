"""DeepSpeed's one-off work in its second step is not held against it."""

import json

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from megatrain.bench.report.runs import read_runs
from megatrain.launch.rates import rates, times_settling
from megatrain.launch.record import Record
from tests.command import ROOT


def fields(system, seconds, tokens=None, warm=1):
    tokens = tokens or [100] * len(seconds)
    return {
        "config": {"system": {"name": system}},
        "paper_flops_per_token": 2 * 10**12,
        "timed_steps": len(seconds) - warm,
        "step_seconds": seconds,
        "step_tokens": tokens,
        "step_flops": [10**12 * count for count in tokens],
    }


@pytest.mark.parametrize(
    ("run", "timed_steps", "speed"),
    [
        (fields("zero3", [9, 8, 2, 2]), 2, 50),
        (fields("reflow", [9, 4, 1, 1, 4]), 3, 50),  # though its last step is as slow
        (fields("reflow", [9, 1, 2, 3]), 3, 50),
        (fields("zero3", [9, 4, 2, 2], tokens=[100, 400, 200, 200]), 3, 100),  # only longer
        (fields("zero3", [9, 8]), 1, 12.5),
        (fields("zero3", [9, 9, 8, 2], warm=2), 2, 20),
        (fields("zero3", [10, 8, 2], warm=0), 3, 15),
        (fields("megatrain", [9, 8, 2, 2]), 3, 25),
        (fields("fsdp", [9, 8, 2, 2]), 3, 25),
    ],
)
def test_only_a_slow_second_step_of_deepspeeds_joins_the_warm_up(run, timed_steps, speed):
    record = Record(environment={}, machine_id="", **run)
    record.compute_rates()
    assert (record.timed_steps, record.tokens_per_second) == (timed_steps, speed)
    assert (record.tflops, record.tflops_paper) == (speed, 2 * speed)


@settings(derandomize=True, deadline=None)
@given(st.lists(st.tuples(st.integers(1, 99), st.integers(1, 99)), min_size=2, max_size=8))
def test_it_never_lowers_a_rate_and_leaves_out_one_step_at_most(steps):
    seconds, tokens = map(list, zip(*steps, strict=True))
    run = fields("zero3", seconds, tokens)
    run |= rates(run)
    assert run["tokens_per_second"] >= sum(tokens[1:]) / sum(seconds[1:])
    assert run["timed_steps"] >= max(1, len(steps) - 2)
    assert not times_settling(run)


def test_the_report_corrects_a_stored_record_that_timed_it():
    [file] = ROOT.glob("tests/launch/stored/*-zero3-*.json")
    stored = json.loads(file.read_text())
    assert stored["timed_steps"] == 4
    [run] = read_runs([file])[0].itertuples()
    seconds = sum(stored["step_seconds"][2:]) / 3
    assert (run.step_seconds, run.tokens_per_second) == pytest.approx((seconds, 7 * 1024 / seconds))
    assert run.compute + run.update_wait == pytest.approx(seconds)
    assert run.tflops / stored["tflops"] == pytest.approx(run.tokens_per_second / stored["tokens_per_second"])
