"""Every stop that can be caught saves, and a killed run leaves nothing for good."""

import json
import os
import shlex
import signal
import subprocess

import psutil
import pytest
from tensorboard.backend.event_processing.plugin_event_accumulator import EventAccumulator

from megatrain import InputError
from megatrain.launch import process, supervisor
from megatrain.training.metrics import Metrics
from tests.cli.test_cli import training
from tests.command import QUICK, command, command_in_process, composed, read_records, wait_for


def assert_saved(folder):
    (record,) = read_records(folder)
    assert record["status"] == "interrupted"
    assert [path.name for path in (folder / "saves").iterdir()] == [f"step-{len(record['losses']):08d}"]


@pytest.mark.parametrize(
    "stop",
    [
        *(pytest.param(each, marks=pytest.mark.slow) for each in (signal.SIGINT, signal.SIGTERM)),
        pytest.param(signal.SIGHUP, marks=pytest.mark.exhaustive),  # the next test saves at a hangup
        signal.SIGUSR1,
    ],
)
def test_a_signal_saves_first_and_a_schedulers_warning_requeues(tmp_path, monkeypatch, stop):
    (tmp_path / "scontrol").write_text('#!/bin/sh\necho "$@" $(ls saves) > asked\n')
    (tmp_path / "scontrol").chmod(0o755)
    monkeypatch.setenv("PATH", f"{tmp_path}{os.pathsep}{os.environ['PATH']}")
    monkeypatch.setenv("SLURM_JOB_ID", "41")
    with training(tmp_path, "checkpoint.dir=saves", "export_dir=tuned") as (parent, child):
        for each in [parent, child] if stop == signal.SIGUSR1 else [parent]:  # Slurm may signal every process
            each.send_signal(stop)
        parent.communicate(timeout=120)
        assert parent.returncode == 130
    assert_saved(tmp_path)
    assert not list((tmp_path / "tuned").iterdir())
    assert [file.read_text()[:15] for file in tmp_path.glob("asked")] == (
        ["requeue 41 step"] if stop == signal.SIGUSR1 else []
    )


@pytest.mark.slow
@pytest.mark.parametrize("more", [[], ["train.seed=3,4", "-m"], ["parallel.ranks=2"]])
def test_a_hangup_without_a_checkpoint_dir_prints_a_command_that_resumes(tmp_path, more):
    with training(tmp_path, "export_dir=tuned", *more) as (parent, _):
        parent.send_signal(signal.SIGHUP)
        printed, errors = parent.communicate(timeout=120)
    assert "error" not in errors
    steps = len(read_records(tmp_path)[0]["losses"])
    resuming = [*shlex.split(printed.splitlines()[-1]), f"train.steps={steps + 1}"]
    subprocess.run(resuming, cwd=tmp_path, check=True, timeout=300)
    assert read_records(tmp_path)[1]["first_step"] == steps
    assert len(list(tmp_path.glob("tuned/**/config.json"))) == 1
    assert not list(tmp_path.glob("results/runs/*"))


@pytest.mark.slow
@pytest.mark.parametrize("with_ctrl_c", [False, True])
def test_a_closed_output_saves(tmp_path, with_ctrl_c):
    with training(tmp_path, "checkpoint.dir=saves") as (parent, _):
        parent.stdout.close()
        parent.stderr.close()
        if with_ctrl_c:
            parent.send_signal(signal.SIGINT)
        parent.wait(timeout=120)
    assert_saved(tmp_path)


DAWDLING = """
import glob, time
from megatrain.training.objectives.sft import Supervised

class Dawdling(Supervised):
    def step(self, batch, lr):
        time.sleep(0 if glob.glob("saves/step-*") else 1)  # the run cannot end before the signal comes
        return super().step(batch, lr)
"""


@pytest.mark.slow
def test_at_submitits_time_limit_a_job_saves_is_requeued_and_goes_on(tmp_path):
    def steps_shown():
        return sum(log.read_text().count("\nstep ") for log in tmp_path.rglob("*_log.out"))

    (tmp_path / "own.py").write_text(DAWDLING)
    job = (*QUICK, "train.steps=150", "checkpoint.dir=saves", f"train.loss={tmp_path / 'own.py'}:Dawdling")
    sweep = command("-m", "hydra/launcher=submitit_local", *job)
    with subprocess.Popen(sweep, cwd=tmp_path, stdout=subprocess.DEVNULL) as launcher:
        wait_for(steps_shown)
        below = psutil.Process(launcher.pid).children(recursive=True)
        next(each for each in below if "submitit.core._submit" in each.cmdline()).send_signal(signal.SIGUSR2)
        assert launcher.wait(timeout=300) == 0
    stopped, resumed = read_records(tmp_path)
    assert (stopped["status"], resumed["status"]) == ("interrupted", "ok")
    assert resumed["first_step"] == len(stopped["losses"]) == 150 - len(resumed["losses"])


@pytest.mark.slow
def test_after_a_kill_the_next_run_removes_the_scratch_and_repeats_no_step(tmp_path):
    same = ("checkpoint.dir=saves", "checkpoint.every=5", "metrics_dir=metrics")
    with training(tmp_path, *same) as (parent, child):
        next(line for line in parent.stdout if line.startswith("step 8/"))
        child.suspend()
        parent.kill()
        child.kill()
    assert list(tmp_path.rglob(".scratch-*"))
    last = int(max((tmp_path / "saves").glob("step-*")).name[5:]) + 7
    command_in_process(tmp_path, *QUICK, *same, f"train.steps={last}")
    assert not list(tmp_path.rglob(".scratch-*"))
    lines = (tmp_path / "metrics/metrics.jsonl").read_text().splitlines()
    board = EventAccumulator(str(tmp_path / "metrics")).Reload().Tensors("loss")
    assert [json.loads(line)["step"] for line in lines] == [event.step for event in board] == list(range(1, last + 1))


def test_training_goes_on_when_the_disk_of_the_metrics_is_full(tmp_path, capsys):
    (tmp_path / "metrics").mkdir()
    (tmp_path / "metrics/metrics.jsonl").symlink_to("/dev/full")
    command_in_process(tmp_path, *QUICK, "metrics_dir=metrics")
    assert [(record["status"], len(record["losses"])) for record in read_records(tmp_path)] == [("ok", 3)]
    assert capsys.readouterr().err.count("No space left on device") == 1


def test_a_folder_of_metrics_has_one_run_at_a_time_and_loses_no_earlier_line(tmp_path):
    (tmp_path / "metrics.jsonl").write_text('{"step": 1, "loss": 2.0}\n')
    first = Metrics(tmp_path)
    with pytest.raises(InputError, match="another run is using it"):
        Metrics(tmp_path)
    first.add({"first_step": 0})
    first.close()
    assert [(tmp_path / f"{name}.jsonl").read_text() for name in ("metrics", "replaced")] == [
        "",
        '{"step": 1, "loss": 2.0}\n',
    ]


def test_a_child_that_the_kernel_killed_ran_out_of_memory(tmp_path, monkeypatch):
    (tmp_path / "sitecustomize.py").write_text("import os\nos.kill(os.getpid(), 9)\n")
    monkeypatch.setenv("PYTHONPATH", str(tmp_path))
    monkeypatch.setattr(process, "out_of_memory_kills", iter([3, 4]).__next__)
    assert supervisor.supervise(composed(f"results_dir={tmp_path}"), in_sweep=False)[0] == "out_of_memory"
