"""The hours and the disk that task=plan gives for a run's own rows."""

import re
from dataclasses import replace

import pytest

from megatrain.bench.forecasts import table
from megatrain.bench.forecasts.whole_run import WholeRun
from megatrain.config.parsing import parse_config
from publishing.projections import HOST_RATES
from publishing.records import host_of, records_in
from tests.command import composed, run_in_process, write_rows

pytestmark = pytest.mark.usefixtures("without_ladder")


@pytest.fixture
def seconds(monkeypatch):
    """Plans a run, and returns the parts of its time."""
    found = []
    monkeypatch.setattr(WholeRun, "time_and_disk", lambda run, estimate: found.append(run.seconds(estimate)) or "")
    monkeypatch.setattr(table, "baseline_estimates", lambda *_: [])
    return lambda config: table.print_plan(config) or found[-1]


def test_the_steps_tokens_share_and_disk_are_those_of_the_run(tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    for name, count in (("a", 12), ("b", 3)):
        rows = [{"prompt": f"{'Be brief. ' * 12}{name}{n}?", "completion": "Yes. " * (n + 1)} for n in range(count)]
        write_rows(tmp_path / f"{name}.jsonl", rows)
    keys = ("data.path=[a.jsonl,b.jsonl]", "data.weights=[1,1]", "train.epochs=1", "train.dtype=fp32")
    keys += ("data.share_prefixes=true", "checkpoint.dir=saves", "checkpoint.every=1", "export_dir=tuned")
    table.print_plan(composed("task=plan", "card=h100", *keys))
    printed = " ".join(capsys.readouterr().out.split())
    assert not (tmp_path / "saves").exists()
    run = run_in_process(*keys)
    assert f"has {len(run.losses)} steps and {sum(run.step_tokens):,} tokens" in printed
    assert f"computes about {sum(run.computed_tokens) / sum(run.step_tokens):.0%} of them" in printed
    one, kept, export = map(float, re.search(r"takes (\S+) GB of disk.*?(\S+) GB.*?(\S+) GB", printed).groups())
    for size_gb, files in ((one, "saves/step-00000003/*"), (kept / 3, "saves/*2/*"), (export, "tuned/*")):
        assert 1e9 * size_gb == pytest.approx(sum(path.stat().st_size for path in tmp_path.glob(files)), rel=0.03)


def test_a_run_that_samples_gets_its_steps_and_no_hours(tmp_path, capsys):
    path = write_rows(tmp_path / "rows.jsonl", [{"question": f"{number}?", "answer": "1"} for number in range(8)])
    keys = ("train.loss=grpo", "train.reward=exact_match", "generation.max_tokens=8", "train.epochs=3")
    table.print_plan(composed("task=plan", f"data.path={path}", f"results_dir={tmp_path}", *keys))
    printed = capsys.readouterr().out
    assert "has 3 steps" in printed
    assert "Hours" not in printed


@pytest.mark.slow
def test_one_long_row_does_not_slow_every_step_and_evaluations_count(tmp_path, seconds):
    rows = [{"input_ids": [number, *range(499)]} for number in range(1000)]
    keys = ("task=plan", "model=7b", "model.layers=4", "card=h200", "memory.host_gb=200", f"results_dir={tmp_path}")
    keys += ("train.epochs=1", "train.seq_len=16384", "data.holdout=0.1", f"data.path={tmp_path}/rows.jsonl")
    write_rows(tmp_path / "rows.jsonl", rows)
    even, often = seconds(composed(*keys)), seconds(composed(*keys, "train.eval_every=2"))
    assert often.evaluation == pytest.approx(3 * even.evaluation)
    assert 0.25 < even.evaluation / 2 / (even.steps / 9) < 0.4
    write_rows(tmp_path / "rows.jsonl", [{"input_ids": list(range(16000))}, *rows])
    assert even.steps < seconds(composed(*keys)).steps < 1.12 * even.steps


@pytest.mark.slow
def test_the_time_is_close_to_that_of_measured_runs_on_uneven_rows(seconds, tmp_path, monkeypatch):
    ratios = []
    for record in records_in("chat").values():
        config = parse_config(record["config"])
        if config.system.name == "megatrain" and config.data.pack:
            monkeypatch.setattr(table, "_rates", lambda *_, record=record: HOST_RATES[host_of(record)])
            memory = replace(config.memory, gpu_gb=record["environment"]["gpu_memory_gb"] - 2, host_gb=125)
            projected = seconds(replace(config, memory=memory, results_dir=str(tmp_path)))
            steady = record["step_seconds"][1:]
            ratios.append(projected.steps / config.train.steps / (sum(steady) / len(steady)))
            ratios.append(sum(projected) / (record["startup_seconds"] + sum(record["step_seconds"])))
    assert ratios
    assert ratios == pytest.approx([1] * len(ratios), abs=0.2)
