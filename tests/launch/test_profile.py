"""The split of a step, and the timeline. Delays are planted, so no test depends on the machine's speed."""

import json
import time
from itertools import pairwise

import pytest
import torch

from megatrain import Engine, Settings
from megatrain.bench.report.report import write_report
from megatrain.hardware import lanes
from megatrain.kernels.optimizers import adamw_cpu
from megatrain.launch.profile import step_split
from megatrain.optim.optimizer import Optimizer
from tests.bench.report.test_report import table
from tests.command import QUICK, command_in_process, read_records, run_in_process
from tests.kernels.optimizers.test_adamw import DEVICES
from tests.reference import ROWS, WIDTH, small_config, uneven_batch
from tests.runtime.test_gpu import delay


def streamed_engine(device, **choices):
    return Engine(small_config(), Settings(batch_size=ROWS, seq_len=WIDTH, placement="host", device=device, **choices))


def longest(spans, *among):
    return max((span for span in spans if span.lane in among), key=lambda span: span.end - span.start)


@pytest.mark.parametrize("device", DEVICES)
def test_a_late_update_is_booked_as_a_wait_for_that_unit(monkeypatch, device):
    update, wait = adamw_cpu.update, Optimizer.wait
    with streamed_engine(device) as engine:
        engine._decoder.embedding.table = None  # or its rows could queue behind the parts that are held back
        engine.step(uneven_batch(0))
        engine.flush()
        head, asked_at = engine._decoder.head, []

        def noted(self, unit, whole=True):
            asked_at.extend([time.perf_counter()] * (unit is head))
            return wait(self, unit, whole)

        def late(state, *span):
            while state is engine._states[head] and not (asked_at and time.perf_counter() > asked_at[0] + 1):
                time.sleep(0.01)
            update(state, *span)

        engine.backward(uneven_batch(1))
        monkeypatch.setattr(adamw_cpu, "update", late)
        monkeypatch.setattr(Optimizer, "wait", noted)
        engine.update()
        engine.backward(uneven_batch(2))
        spans, now = engine.timeline(), time.perf_counter()
    waited = longest(spans, lanes.UPDATE_WAIT)
    assert waited.name == "head"
    assert asked_at[0] + 0.99 < waited.end < now
    assert step_split(spans, 10)["update_wait"] > 0.9
    assert next(span.start for span in spans if span.name == "loss: head") >= waited.end - 1e-4


@pytest.mark.gpu
def test_a_late_upload_is_booked_as_a_wait_for_transfers(monkeypatch):
    with streamed_engine("cuda", overlap_update=False) as engine:
        engine.step(uneven_batch(0))
        delay(monkeypatch, "uploads")
        torch.cuda.synchronize()
        engine.backward(uneven_batch(1))
        split = step_split(engine.timeline(), 10)
    assert split["update_wait"] == 0
    assert split["transfer_wait"] > 0.2


def test_every_step_of_the_engine_is_split_and_no_timeline_is_kept_unasked():
    record = run_in_process(*QUICK, "system.placement=host", "system.overlap_update=false")
    parts = (record.compute_seconds, record.update_wait_seconds, record.transfer_wait_seconds)
    assert [sum(step) for step in zip(*parts, strict=True)] == pytest.approx(record.step_seconds)
    assert min(min(part) for part in parts) > 0
    assert not record.timeline


@pytest.mark.parametrize(
    ("owner", "method", "part"),
    [(torch.optim.AdamW, "step", "update_wait"), (torch.Tensor, "backward", "compute")],
)
def test_a_baselines_delay_is_booked_where_it_happens(monkeypatch, owner, method, part):
    original = getattr(owner, method)

    def late(*arguments, **options):
        time.sleep(0.3)
        return original(*arguments, **options)

    monkeypatch.setattr(owner, method, late)
    record = run_in_process(*QUICK, "system=native")
    assert min(getattr(record, f"{part}_seconds")) > 0.29


@pytest.mark.slow
def test_the_report_does_not_show_a_baselines_unseen_transfers_as_zero(tmp_path):
    command_in_process(tmp_path, *QUICK, "system=native", "measure.timeline=true")
    (record,) = read_records(tmp_path)
    assert {span["lane"] for span in record["timeline"]} == {lanes.COMPUTE, lanes.UPDATE_WAIT}
    write_report(tmp_path / "results")
    (row,) = table(tmp_path / "results", "step_split")
    assert float(row["Waiting for the update"]) == pytest.approx(sum(record["update_wait_seconds"][1:]) / 2, abs=1e-3)
    assert row["Waiting for transfers"] == "not separated"


@pytest.mark.slow
def test_a_timeline_reaches_perfetto_and_the_report(tmp_path, capsys):
    printed = command_in_process(tmp_path, *QUICK, "system.placement=host", "measure.timeline=true")
    (record,), (trace,) = read_records(tmp_path), tmp_path.glob("results/timelines/*.json")
    assert trace.name in printed
    assert {span["step"] for span in record["timeline"]} == {2, 3}
    assert {span["lane"] for span in record["timeline"]} == set(lanes.LANES) - {lanes.GPU_UPDATE}
    spans = [event for event in json.loads(trace.read_text())["traceEvents"] if event["ph"] == "X"]
    assert len(spans) == len(record["timeline"])
    assert all(one["ts"] + one["dur"] <= then["ts"] for one, then in pairwise(spans) if one["tid"] == then["tid"])

    write_report(tmp_path / "results")
    assert "Skipped" not in capsys.readouterr().err
    (row,) = table(tmp_path / "results", "step_split")
    assert float(row["Compute"]) == pytest.approx(sum(record["compute_seconds"][1:]) / 2, abs=1e-3)
    assert lanes.UPDATE_WAIT in (tmp_path / "results/report/step_split.svg").read_text()
