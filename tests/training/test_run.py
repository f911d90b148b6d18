"""Whole runs, from a composed configuration to a record's fields."""

import json
import math
import re
from types import SimpleNamespace

import pytest
import torch

from megatrain import Batch, StepResult
from megatrain.config.schema import OptimConfig
from megatrain.data.sources import RandomTokens
from megatrain.errors import MegaTrainError
from megatrain.hardware.machine import Resources
from megatrain.kernels.optimizers import adamw_cpu
from megatrain.programs import fitting
from megatrain.training import loop
from megatrain.training.objectives.sft import Supervised
from megatrain.training.schedules import learning_rate
from tests.command import QUICK, composed, run_in_process, write_rows
from tests.reference import PlainTrainer, saved_model


def test_a_saved_model_trains_for_one_epoch_as_in_plain_transformers(tmp_path):
    plain = PlainTrainer(saved_model(tmp_path / "mine"), lr=1e-5)
    rows = [list(range(start, start + 3 + start % 5)) for start in range(11)]
    path = write_rows(tmp_path / "rows.jsonl", [{"input_ids": row} for row in rows])
    record = run_in_process(
        f"model.path={tmp_path / 'mine'}", f"data.path={path}", "data.shuffle=false", "train.dtype=fp32"
    )
    losses, norms, _ = zip(plain.step(Batch(rows[:8])), plain.step(Batch(rows[8:])), strict=True)
    assert record.losses == pytest.approx(losses, rel=1e-5)
    assert record.grad_norms == pytest.approx(norms, rel=1e-4)
    assert (record.config["model"]["name"], record.config["model"]["layers"]) == ("mine", 5)


@pytest.mark.slow
def test_a_refusal_names_overrides_that_work(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(fitting, "free_resources", lambda *_: Resources(650_000_000, None))
    refused = run_in_process(*QUICK, "model.layers=64")
    assert refused.status == "out_of_memory"
    ladder = re.findall(r"^  (\S.*)", refused.error, re.MULTILINE)
    assert "optim.name=adafactor" in ladder[-1]
    for remedy in [*refused.error.partition("It would fit with ")[2].split(", or with "), ladder[0], ladder[-1]]:
        assert run_in_process(*QUICK, "model.layers=64", *remedy.split()).status == "ok"


@pytest.mark.parametrize(
    ("overrides", "status", "message"),
    [
        (["system.update_in_backward=true"], "failed", "needs optim.clip=0"),
        (["system=native", "optim.name=adafactor"], "unsupported", "The baselines run AdamW"),
    ],
)
def test_settings_that_cannot_go_together_are_refused_before_any_data_is_read(overrides, status, message):
    record = run_in_process("data.path=missing/rows.jsonl", *overrides)
    assert (record.status, message in record.error) == (status, True)


def test_an_unsupported_model_is_recorded_as_such(tmp_path):
    (tmp_path / "config.json").write_text(json.dumps({"model_type": "t5"}))
    assert run_in_process(f"model.path={tmp_path}").status == "unsupported"


def test_an_error_in_an_update_thread_fails_the_run(monkeypatch):
    monkeypatch.setattr(adamw_cpu, "update", lambda *_: 1 / 0)
    record = run_in_process(*QUICK, "system.placement=host")
    assert (record.status, record.error) == ("failed", "ZeroDivisionError: division by zero")


def test_a_model_that_keeps_giving_nan_is_reported_and_ends_the_run(tmp_path):
    model = saved_model(tmp_path)
    with torch.no_grad():
        model.model.norm.weight[0] = math.inf
    model.save_pretrained(tmp_path)
    path = write_rows(tmp_path / "rows.jsonl", [{"input_ids": [3, 4, 5]}])
    record = run_in_process(f"model.path={tmp_path}", f"data.path={path}", "train.steps=9")
    assert (record.status, record.skipped_steps) == ("failed", [1, 2, 3])
    assert json.loads(record.write(tmp_path).read_text())["grad_norms"] == [None] * 3


class Scripted:
    """A system on its own clock: a step takes 1 second, and waiting for its update 10."""

    def __init__(self, skips):
        self.now, self.skips = 0, iter(skips)

    def step(self, batch, lr):
        self.now += 1
        return StepResult(1.0, 1.0, skipped=bool(next(self.skips)))

    def flush(self):
        self.now += 10


def scripted_steps(monkeypatch, skips):
    system = Scripted(skips)
    objective = Supervised(system, None)
    monkeypatch.setattr(loop, "time", SimpleNamespace(perf_counter=lambda: system.now))
    return list(loop.train(objective, RandomTokens(9, 1, 2, 0), composed(f"train.steps={len(skips)}")))


@pytest.mark.parametrize(
    ("steps", "expected"), [(4, [(11, False), (1, True), (1, True), (11, True)]), (1, [(11, True)])]
)
def test_the_timed_steps_hold_their_own_updates_and_no_other(monkeypatch, steps, expected):
    assert [(step.seconds, step.timed) for step in scripted_steps(monkeypatch, [0] * steps)] == expected


@pytest.mark.parametrize(("tokens", "first"), [(70, 64), (10, 10)])
def test_a_short_warm_up_leaves_the_timed_steps_whole(tokens, first):
    record = run_in_process(*QUICK, f"measure.warmup_tokens={tokens}")
    assert (record.step_tokens, record.timed_steps) == ([first, *run_in_process(*QUICK).step_tokens[1:]], 2)


def test_only_skipped_steps_in_a_row_end_a_run(monkeypatch):
    assert len(scripted_steps(monkeypatch, [1, 1, 0, 1, 1, 0])) == 6
    with pytest.raises(MegaTrainError, match="up to step 4"):
        scripted_steps(monkeypatch, [0, 1, 1, 1, 0])


@pytest.mark.parametrize(
    ("schedule", "rates"),
    [("constant", [1, 1, 1, 1]), ("linear", [1, 0.75, 0.5, 0.25]), ("cosine", [1, 0.85355, 0.5, 0.14645])],
)
def test_learning_rates(schedule, rates):
    optim = OptimConfig(lr=1.0, schedule=schedule, warmup_steps=2)
    assert [learning_rate(optim, step, 6) for step in range(6)] == pytest.approx([0.5, 1, *rates], abs=1e-5)
