"""The hours and the disk that task=plan gives for a run's own rows."""

import re
from dataclasses import replace
from statistics import fmean

import pytest

from megatrain.bench.forecasts import projection, table
from megatrain.config.parsing import parse_config
from publishing.projections import HOST_RATES, project_whole_run
from publishing.records import host_of, records_in
from tests.command import composed, run_in_process, write_rows

pytestmark = pytest.mark.usefixtures("without_ladder")


@pytest.fixture
def seconds(monkeypatch):
    """Plans a run, and returns the parts of its time."""
    monkeypatch.setattr(projection, "baseline_estimates", lambda *_: [])
    return lambda config: (planned := projection.project(config)).whole.seconds(planned.chosen)


@pytest.mark.slow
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


def test_a_run_that_samples_is_planned_for_its_longest_replies(tmp_path, capsys):
    path = write_rows(tmp_path / "rows.jsonl", [{"question": f"{number}?", "answer": "1"} for number in range(8)])
    keys = ("train.loss=grpo", "train.reward=exact_match", "generation.max_tokens=8", "train.epochs=3")
    table.print_plan(composed("task=plan", f"data.path={path}", f"results_dir={tmp_path}", *keys))
    printed = " ".join(capsys.readouterr().out.split())
    assert f"has 3 steps and up to {3 * 8 * 8 * 8:,} new tokens" in printed
    assert re.search(r"sampling \S+ s", printed) and "Hours" in printed


@pytest.mark.slow
def test_sampling_takes_no_less_than_moving_the_weights_for_each_token(seconds):
    keys = ("model=7b", "model.lora_rank=16", "train.loss=grpo", "train.reward=random", "train.steps=1")
    keys += ("train.batch_size=4", "card=rtx4090", "memory.host_gb=64")
    held, streamed = (seconds(composed(*keys, f"memory.gpu_gb={gpu_gb}")).sampling for gpu_gb in (24, 12))
    assert 1 < held / (512 * 14.1 / 840) < 1.6  # the layers and the head, at the rate of the card's memory
    assert 1 < streamed / (512 * (15.2 - 12) / 20) < 4  # what cannot fit, at the rate of the link


@pytest.mark.slow
def test_the_time_is_close_to_that_of_measured_runs_that_adapt_sample_or_distil():
    for record in records_in("post-training*").values():
        if record["config"]["task"] == "train" and record["config"]["system"]["name"] == "megatrain":
            step, whole = project_whole_run(record)
            assert step == pytest.approx(fmean(record["step_seconds"][1:]), rel=0.15)
            if record.get("total_seconds"):
                assert whole == pytest.approx(record["total_seconds"], rel=0.2)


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
            monkeypatch.setattr(projection, "_rates", lambda *_, record=record: HOST_RATES[host_of(record)])
            memory = replace(config.memory, gpu_gb=record["environment"]["gpu_memory_gb"] - 2, host_gb=125)
            projected = seconds(replace(config, memory=memory, results_dir=str(tmp_path)))
            steady = record["step_seconds"][1:]
            ratios.append(projected.steps / config.train.steps / (sum(steady) / len(steady)))
            ratios.append(sum(projected) / (record["startup_seconds"] + sum(record["step_seconds"])))
    assert ratios
    assert ratios == pytest.approx([1] * len(ratios), abs=0.2)
