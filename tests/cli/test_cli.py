"""The command line, as a user runs it."""

import getpass
import json
import os
import pty
import signal
import socket
import subprocess
import time
from contextlib import contextmanager, suppress

import psutil
import pytest

from tests.command import QUICK, command, command_in_process, read_records, run_command, write_rows


def test_the_default_run_learns_offline_and_leaves_one_whole_record(tmp_path, monkeypatch):
    monkeypatch.setenv("HF_HUB_OFFLINE", "1")
    (tmp_path / "numpy.py").write_text("raise SystemExit('a file of the user shadowed a library')")
    done = run_command(tmp_path, f"results_dir={tmp_path / 'results'}")
    assert (done.returncode, done.stderr) == (0, "")
    assert "tokens a second" in done.stdout
    (record,) = read_records(tmp_path)
    assert (record["schema_version"], record["kind"], record["status"], record["error"]) == (1, "measured", "ok", None)
    assert len(record["losses"]) == len(record["grad_norms"]) == len(record["step_seconds"]) == 40
    assert record["losses"][-1] < record["losses"][0] / 2
    assert record["tokens_per_second"] == sum(record["step_tokens"][1:]) / sum(record["step_seconds"][1:])
    assert (record["config"]["system"]["name"], record["config"]["model"]["layers"]) == ("megatrain", 4)
    for private in ('"/', f'"{socket.gethostname()}"', f'"{getpass.getuser()}"'):
        assert private not in json.dumps(record)
    assert sorted(path.name for path in tmp_path.iterdir()) == ["numpy.py", "results"]


@pytest.mark.parametrize(
    ("override", "message"),
    [
        ("train.stpes=3", "Did you mean train.steps?"),
        ("lr=3", "Did you mean optim.lr?"),
        ("+stpes=3", "Bad setting stpes"),
        ("train.steps=many", "could not be converted"),
        ("train.batch_size=0", "train.batch_size must be between 1"),
        ("optim.lr=nan", "optim.lr must be a finite number"),
        ("system.placement=gpu", "one of auto, host"),
        ("system.wave_size=2", "system.wave_size is now system.accumulation_size."),
        ("+system.kept_layers=2", "is now system.uncheckpointed_layers."),
        ("system.lend_state=true", "had no effect, and was removed"),
        ("train.loss=ppo", "sft, dpo, grpo, distil, or FILE.py:NAME"),
        ("model=9b", "Choose from"),
        ("model.layers=1000000000", "model.layers must be between"),
        ("data.path=", "data.path is empty"),
        ("data.path=[", "Cannot read data.path=["),
        ("results_dir=/dev/null/results", "Cannot write to results_dir"),
    ],
)
def test_a_bad_setting_gets_one_line(tmp_path, capsys, override, message):
    with pytest.raises(SystemExit) as refusal:
        command_in_process(tmp_path, override)
    (line,) = refusal.value.code.splitlines()  # Python prints such a message, and exits with 1
    assert message in line
    assert not capsys.readouterr().err


def test_a_refusal_exits_with_one_line_and_without_importing_torch(tmp_path, monkeypatch):
    (tmp_path / "torch.py").write_text("raise SystemExit('the supervising process imported torch')")
    monkeypatch.setenv("PYTHONPATH", os.pathsep.join([str(tmp_path), os.environ.get("PYTHONPATH", "")]))
    done = run_command(tmp_path, "results_dir=/dev/null/results")
    (line,) = done.stderr.splitlines()
    assert done.returncode == 1 and "Cannot write to results_dir" in line


@pytest.mark.slow
def test_a_failed_run_exits_with_its_cause_and_leaves_a_record(tmp_path):
    path = write_rows(tmp_path / "rows.jsonl", [{"input_ids": [1, 2]}, {"input_ids": [1, 9999]}])
    done = run_command(tmp_path, f"data.path={path}")
    assert done.returncode == 1
    assert done.stderr == f"error: {path}, line 2: Token 9999 is outside the model's vocabulary of 512 tokens.\n"
    (record,) = read_records(tmp_path)
    assert record["status"] == "failed"
    assert record["error"].startswith("rows.jsonl, line 2")


@pytest.mark.slow
def test_a_sweep_goes_on_after_a_refusal_and_each_run_has_its_own_peak(tmp_path):
    done = run_command(tmp_path, "-m", "model.shape.vocab_size=2000000000,500000,512", *QUICK)
    assert done.returncode == 0
    refused, large, small = read_records(tmp_path)
    assert [record["status"] for record in (refused, large, small)] == ["out_of_memory", "ok", "ok"]
    assert refused["peak_host_gb"] < large["peak_host_gb"]
    assert small["peak_host_gb"] < large["peak_host_gb"] - 0.5
    assert refused["machine_id"] == small["machine_id"]


@pytest.mark.slow
def test_a_terminal_gets_a_progress_bar(tmp_path):
    ours, theirs = pty.openpty()
    shown = b""
    with subprocess.Popen(command(*QUICK), cwd=tmp_path, stdout=theirs, env={**os.environ, "TERM": "xterm"}):
        os.close(theirs)
        with suppress(OSError):
            while piece := os.read(ours, 4096):
                shown += piece
    for part in ("━", "3/3", "loss ", "tokens/s", " left"):
        assert part in shown.decode()


@contextmanager
def training(folder, *overrides):
    """An endless run that has finished its second step, and its child."""
    endless = command(*QUICK, "train.steps=1000000", *overrides)
    with subprocess.Popen(endless, cwd=folder, stdout=subprocess.PIPE, stderr=subprocess.PIPE, text=True) as parent:
        try:
            next(line for line in parent.stdout if line.startswith("step 2/"))
            yield parent, psutil.Process(parent.pid).children()[0]
        finally:
            parent.kill()


@pytest.mark.slow
@pytest.mark.parametrize("stop", [signal.SIGINT, pytest.param(signal.SIGHUP, marks=pytest.mark.exhaustive)])
def test_stopping_a_run_leaves_a_record_and_no_process(tmp_path, stop):
    with training(tmp_path) as (parent, child):
        parent.send_signal(stop)
        assert "Traceback" not in parent.communicate(timeout=60)[1]
        assert parent.returncode == 130
        assert not child.is_running()
    (record,) = read_records(tmp_path)
    assert record["status"] == "interrupted"
    assert len(record["losses"]) >= 2
    assert record["tokens_per_second"] is None


@pytest.mark.slow
@pytest.mark.parametrize(("death", "status"), [(signal.SIGKILL, "killed"), (signal.SIGSEGV, "failed")])
def test_a_child_that_dies_leaves_a_record(tmp_path, death, status):
    with training(tmp_path) as (parent, child):
        child.send_signal(death)
        parent.communicate(timeout=60)
        assert parent.returncode == 1
    (record,) = read_records(tmp_path)
    assert record["status"] == status
    assert len(record["losses"]) >= 2


@pytest.mark.slow
def test_the_child_ends_when_the_parent_is_killed(tmp_path):
    with training(tmp_path) as (parent, child):
        parent.kill()
    with suppress(psutil.NoSuchProcess):
        for _ in range(600):
            if child.status() == psutil.STATUS_ZOMBIE:
                return
            time.sleep(0.1)
        child.kill()
        pytest.fail("the child outlived its parent")
