"""Experiments, and sweeps that meet trouble."""

import csv
import functools
import os
import re
import subprocess
from datetime import datetime, timedelta

import psutil
import pytest

from megatrain.cli.sweep import ONLY_FITTING
from megatrain.launch import process, supervisor
from megatrain.launch.requests import request_id
from tests.command import (
    QUICK,
    ROOT,
    assert_compared,
    command,
    command_in_process,
    composed,
    read_records,
    run_command,
    wait_for,
    write_rows,
)

GROUP_OPTIONS = [f"{file.parent.name}={file.stem}" for file in sorted((ROOT / "conf").glob("*/*.yaml"))]

# Each experiment keeps the axis that makes it what it is, and is otherwise cut down to a toy.
TOY = ("model=tiny", "train.steps=2", "train.batch_size=2", "train.seq_len=32", "system=megatrain")
EXPERIMENTS = {
    "ablation": (["system.compile=false", "ablation=none,one_weight_slot,interval_4"], 3),
    "depth": (["model.layers=1,3"], 2),
    "width": (["model.width=1,1.5", "model.layers=2"], 2),
    "long_context": (["train.seq_len=32,64"], 2),
    "context_reach": (["system=megatrain,native"], 2),
    "small_gpu": (["system=native"], 2),
    "host_memory": ([], 1),
    "capacity": (["system=megatrain_disk,megatrain_adafactor_bf16"], 2),
    "throughput": (["system=megatrain,megatrain_auto"], 2),
    "chat": (["system=megatrain,native", "train.seq_len=700"], 2),
    "agent": (["system=megatrain,native", "train.seq_len=3100", "model.layers=1"], 2),
    "moe": (["system=megatrain,native", "model.layers=2"], 2),
    "rl": (["generation.max_tokens=8", "train.samples=2", "model.layers=1", "train.seq_len=32"], 1),
    "headline": (["system=megatrain,native"], 2),
}

ONE_OF_EACH_GROUP = {option.partition("=")[0]: option for option in GROUP_OPTIONS}.values()

composed_once = functools.cache(composed)


def slow_except(cases, *fast):
    return [case if case in fast else pytest.param(case, marks=pytest.mark.slow) for case in cases]


@pytest.mark.parametrize("option", slow_except(GROUP_OPTIONS, *ONE_OF_EACH_GROUP))
def test_every_configuration_file_composes(option):
    data = () if option in ("experiment=chat", "experiment=agent") else ("data.path=rows.jsonl", "data.holdout=0.5")
    data += ("train.teacher=tiny", "train.loss=distil") if option == "recipe=distil" else ()
    changed = composed(option, *data) != composed_once(*data)
    assert changed != (option in ("system=megatrain", "system=megatrain_auto", "model=tiny", "ablation=none"))


def test_a_request_keeps_its_id_when_keys_are_added():
    assert request_id(composed("experiment=headline", "model=reference", "train.steps=4")) == "6ba2d3a9e8645f29"
    assert request_id(composed("data.pack=true")) != request_id(composed())


def test_every_experiment_has_a_toy_run():
    assert {f"experiment={name}" for name in [*EXPERIMENTS, "accuracy", "convergence", "paper"]} == {
        o for o in GROUP_OPTIONS if o.startswith("experiment=")
    }


@pytest.mark.parametrize("name", slow_except(EXPERIMENTS, "headline"))
def test_an_experiment_runs_at_toy_size_and_is_reported(tmp_path, name):
    overrides, runs = EXPERIMENTS[name]
    assert "Tokens/s" in command_in_process(tmp_path, "-m", f"experiment={name}", *TOY, *overrides)
    records = read_records(tmp_path)
    assert [(record["status"], record["config"]["experiment"]) for record in records] == [("ok", name)] * runs
    assert len({record["request_id"] for record in records}) == runs
    command_in_process(tmp_path, "task=report")
    table = "comparison" if name in ("headline", "chat", "agent", "moe", "rl") else name
    assert "tiny" in (tmp_path / f"results/report/{table}.csv").read_text()


@pytest.mark.slow
def test_convergence_takes_each_settings_best_rate_and_shows_the_spread_between_seeds(tmp_path):
    write_rows(tmp_path / "rows.jsonl", [{"text": f"The bus leaves at {number}."} for number in range(200)])
    toy = ("-m", "experiment=convergence", "model=tiny", *QUICK, "data.path=rows.jsonl", "data.tokenizer=null")
    assert "Gap to native" in command_in_process(tmp_path, *toy, "optim.warmup_steps=0", "system=native,megatrain")
    command_in_process(
        tmp_path, *toy, "optim.warmup_steps=0", "system=megatrain_adafactor", "train.seed=0", "optim.lr=0.01,0.00001"
    )
    command_in_process(tmp_path, "task=report")
    with (tmp_path / "results/report/convergence.csv").open() as file:
        exact, adafactor, native = csv.DictReader(file)
    first, second = (r["eval_losses"][-1] for r in read_records(tmp_path) if r["config"]["system"]["name"] == "native")
    assert native["Final loss"] == exact["Final loss"] == f"{first:.4f}"
    assert native["Spread between seeds"] == f"{max(first, second) / min(first, second) - 1:.2%}"
    assert (adafactor["Learning rate"], adafactor["Rates tried"]) == ("0.01", "2")
    assert "adafactor" in (tmp_path / "results/report/convergence.svg").read_text()
    assert not (tmp_path / "results/report/comparison.csv").exists()


@pytest.mark.slow
def test_capacity_names_the_largest_model_that_trained_and_whether_it_is_the_limit(tmp_path):
    toy = ("-m", "experiment=capacity", *QUICK, "train.steps=1", "memory.host_gb=3")
    command_in_process(tmp_path, *toy, "system=megatrain", "model=tiny,3b")
    command_in_process(tmp_path, *toy, "system=megatrain_int8", "model=tiny")
    command_in_process(tmp_path, "task=report")
    with (tmp_path / "results/report/capacity.csv").open() as file:
        rows = [(row["Exact"], row["Largest model"]) for row in csv.DictReader(file)]
    assert rows == [("yes", "tiny"), ("no", "tiny or more")]


def test_experiments_use_host_placement_and_the_papers_batches():
    assert composed("experiment=throughput").system.placement == "host"
    assert composed("experiment=throughput", "system=megatrain_auto").system.placement == "auto"
    batches = [composed("experiment=long_context", f"train.seq_len={2**n}").train.batch_size for n in (10, 13, 15, 19)]
    assert batches == [158, 25, 6, 1]
    reach = [composed("experiment=context_reach", "model=7b", f"train.seq_len={2**n}") for n in (15, 17, 19)]
    assert [(each.train.batch_size, each.measure.warmup_tokens) for each in reach] == [(6, None), (1, None), (1, 65536)]
    assert composed("experiment=small_gpu", "model=7b").train.batch_size == 5
    assert composed("experiment=ablation", "ablation=interval_4").system.checkpoint_interval == 4


@pytest.mark.slow
def test_several_experiments_each_keep_their_own_sweep(tmp_path):
    toy = ("model=tiny", "system=megatrain", "measure.timeout_seconds=0")
    assert run_command(tmp_path, "-m", "experiment=depth,small_gpu", *toy).returncode == 0
    configs = [record["config"] for record in read_records(tmp_path) if record["status"] == "timeout"]
    assert [config["model"]["layers"] for config in configs] == [28, 42, 56, 84, 132, 180, 4, 4]
    assert [config["memory"]["gpu_gb"] for config in configs[6:]] == [48, 24]


@pytest.mark.parametrize("override", ["train.batch_size=4,0", "system=megatrain,zero4", "experiment=depth,dpeth"])
def test_a_sweep_with_one_bad_job_starts_none(tmp_path, capsys, override):
    with pytest.raises(SystemExit) as refusal:
        command_in_process(tmp_path, "-m", override)
    assert len(refusal.value.code.splitlines()) == 1
    assert not capsys.readouterr().err
    assert not read_records(tmp_path)


@pytest.mark.slow
def test_a_sweep_survives_a_timeout_and_a_memory_limit_and_a_rerun_skips_them(tmp_path):
    """No job has both limits, since either could then be met first."""
    sweeps = [
        ("-m", *QUICK, "system=native", each) for each in ("memory.host_gb=0.1,null", "measure.timeout_seconds=0,null")
    ]
    assert [run_command(tmp_path, *sweep, "skip_done=true").returncode for sweep in sweeps] == [0, 0]
    assert [record["status"] for record in read_records(tmp_path)] == ["out_of_memory", "ok", "timeout"]
    assert "above memory.host_gb=0.1" in read_records(tmp_path)[0]["error"]
    for sweep in sweeps:
        again = command_in_process(tmp_path, *sweep, "skip_done=true")
        assert again.count("Already done") == 2
        assert "Tokens/s" in again
    assert len(read_records(tmp_path)) == 3


def test_a_child_is_stopped_before_the_machine_runs_out_of_memory(tmp_path, monkeypatch):
    monkeypatch.setattr(process, "free_host_bytes", lambda: 0)
    supervisor.supervise(composed(f"results_dir={tmp_path / 'results'}"), in_sweep=False)
    (record,) = read_records(tmp_path)
    assert record["status"] == "out_of_memory"
    assert "the machine had no more" in record["error"]


@pytest.mark.slow
def test_a_baseline_that_runs_out_of_gpu_memory_starts_again_with_fewer_rows(tmp_path, monkeypatch):
    (tmp_path / "sitecustomize.py").write_text(
        "import torch\n"
        "embed = torch.nn.Embedding.forward\n"
        "def small_gpu(self, ids):\n"
        "    if len(ids) > 3:\n"
        "        raise torch.OutOfMemoryError('CUDA out of memory')\n"
        "    return embed(self, ids)\n"
        "torch.nn.Embedding.forward = small_gpu\n"
    )
    monkeypatch.setenv("PYTHONPATH", os.pathsep.join([str(tmp_path), os.environ.get("PYTHONPATH", "")]))
    supervisor.supervise(composed(*QUICK, "system=native", f"results_dir={tmp_path / 'results'}"), in_sweep=False)
    (record,) = read_records(tmp_path)
    assert (record["status"], record["micro_batches_too_large"], record["plan"]["micro_batch_size"]) == ("ok", [4], 2)


def assert_one_after_the_other(records):
    first, second = sorted(records, key=lambda record: record["started"])
    assert first["status"] == second["status"] == "ok"
    between = datetime.fromisoformat(second["started"]) - datetime.fromisoformat(first["started"])
    assert first["total_seconds"] > first["startup_seconds"] + sum(first["step_seconds"])
    assert between > timedelta(seconds=first["total_seconds"] - 1)


@pytest.mark.slow
def test_runs_that_share_a_gpu_wait_for_each_other(tmp_path, monkeypatch):
    tool = tmp_path / "nvidia-smi"
    tool.write_text("#!/bin/sh\necho '0, GPU-test'\n")
    tool.chmod(0o755)
    monkeypatch.setenv("PATH", f"{tmp_path}{os.pathsep}{os.environ['PATH']}")
    monkeypatch.setenv("TMPDIR", str(tmp_path))
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "0")
    start = functools.partial(psutil.Popen, command(*QUICK), cwd=tmp_path, stdout=subprocess.PIPE, text=True)
    first = start()
    wait_for(lambda: list(tmp_path.rglob(".scratch-*")))
    first.suspend()  # so that it still holds the GPU, however long the second takes to start
    try:
        second = start()
        assert any("Waiting for another run" in line for line in second.stdout)
    finally:
        first.resume()
    assert "Waiting for another run" not in first.communicate(timeout=300)[0]
    second.communicate(timeout=300)
    assert_one_after_the_other(read_records(tmp_path))


@pytest.mark.slow
def test_a_sweep_goes_through_the_submitit_launcher(tmp_path):
    done = run_command(tmp_path, "-m", "hydra/launcher=submitit_local", "system=megatrain,native", *QUICK)
    assert done.returncode == 0, done.stderr
    assert_compared(done.stdout)
    assert_one_after_the_other(read_records(tmp_path))


def test_the_slurm_launcher_asks_for_a_gpu(tmp_path):
    shown = command_in_process(tmp_path, "hydra/launcher=slurm", "--cfg", "hydra", "-p", "hydra.launcher")
    assert "SlurmLauncher" in shown
    assert "gpus_per_node: 1" in shown


@pytest.mark.slow
def test_the_jobs_of_a_sweep_have_folders_of_their_own_and_a_longer_sweep_finds_them(tmp_path):
    folders = ("checkpoint.dir=saves", "export_dir=tuned", "metrics_dir=m${optim.lr}")
    command_in_process(tmp_path, "-m", "optim.lr=0.01,0.02", *QUICK, *folders)
    first, second = read_records(tmp_path)
    assert (len(first["losses"]), len(second["losses"])) == (3, 3)
    for name in ("saves/optim.lr={}/step-00000003", "tuned/optim.lr={}/config.json", "m{}/metrics.jsonl"):
        assert all((tmp_path / name.format(lr)).exists() for lr in ("0.01", "0.02"))
    command_in_process(tmp_path, "-m", "optim.lr=0.03,0.01", *QUICK, *folders)
    assert [record["first_step"] for record in read_records(tmp_path)[2:]] == [0, 3]
    with pytest.raises(SystemExit, match="would share checkpoint"):
        command_in_process(tmp_path, "-m", "optim.lr=0.01,0.01", *folders)


@pytest.mark.slow
def test_experiments_in_one_command_share_no_folder(tmp_path):
    command_in_process(tmp_path, "-m", "experiment=host_memory,throughput", *TOY, "checkpoint.dir=saves")
    assert sorted(path.name for path in (tmp_path / "saves").iterdir()) == [
        "experiment=host_memory",
        "experiment=throughput",
    ]


@pytest.mark.slow
def test_a_run_is_done_only_while_its_data_is_the_same(tmp_path):
    for text, done in (("a", False), ("a", True), ("b", False)):
        write_rows(tmp_path / "rows.jsonl", [{"text": text}])
        assert ("Already done" in command_in_process(tmp_path, *QUICK, "data.path=*.jsonl", "skip_done=true")) == done


@pytest.mark.slow
def test_repeats_take_turns_are_pooled_and_are_each_done_once(tmp_path):
    sweep = ("-m", "experiment=headline", *TOY, "system=megatrain,native", "skip_done=true")
    assert "will run 4 of 4 jobs" in command_in_process(tmp_path, *sweep, "measure.repeats=2")
    printed = command_in_process(tmp_path, *sweep, "measure.repeats=3")
    assert "will run 2 of 6 jobs" in printed and printed.count("it has a record") == 4
    assert printed.count("; 3 runs)") == 2
    assert [record["config"]["system"]["name"] for record in read_records(tmp_path)] == ["megatrain", "native"] * 3
    with pytest.raises(SystemExit, match="Add -m"):
        command_in_process(tmp_path, "measure.repeats=2")


@pytest.mark.slow
def test_the_paper_runs_what_fits_says_what_it_skips_and_reports(tmp_path, monkeypatch):
    monkeypatch.setenv("HF_HUB_OFFLINE", "1")
    toy = (*TOY, "model.layers=1", "model.width=1", "ablation=none", "memory.gpu_gb=24")
    printed = command_in_process(
        tmp_path,
        "experiment=paper",
        *toy,
        "model.path=null",
        "data.path=null",
        "data.holdout=null",
        "measure.exact_match=false",
    )
    assert len({record["config"]["experiment"] for record in read_records(tmp_path)}) == printed.count("will run") == 8
    assert (tmp_path / "results/report/depth.pdf").exists()

    large = (
        "-m",
        "model=tiny,72b",
        "system=megatrain,native",
        "memory.host_gb=8",
        *QUICK,
        "results_dir=large",
        ONLY_FITTING,
    )
    printed = command_in_process(tmp_path, *large)
    assert re.search(r"skip  model=72b system=megatrain: it needs about [\d,]+ GB of host memory", printed)
    assert len(list(tmp_path.glob("large/records/*.json"))) == 2
