"""Weights & Biases and MLflow, with their real clients and no network."""

import json
import socket
import subprocess
import sys

import pytest

from megatrain.training import trackers
from tests.command import QUICK, ROOT, command_in_process, read_records, write_rows

RUN = (*QUICK, "metrics_dir=metrics", "checkpoint.dir=saves")


@pytest.fixture(autouse=True)
def offline(tmp_path, monkeypatch):
    monkeypatch.setenv("MLFLOW_TRACKING_URI", f"sqlite:///{tmp_path}/mlflow.db")
    monkeypatch.setenv("MLFLOW_DISABLE_TELEMETRY", "true")
    monkeypatch.setenv("WANDB_MODE", "offline")
    monkeypatch.setenv("WANDB_ERROR_REPORTING", "false")
    for name in ("CACHE", "CONFIG", "DATA"):
        monkeypatch.setenv(f"WANDB_{name}_DIR", str(tmp_path / name))


def wandb_history(path):
    from wandb.proto.wandb_internal_pb2 import Record

    stored, place = path.read_bytes(), 7  # a header, then records of one block each: a checksum, a length and a kind
    assert len(stored) < 2**15
    while place < len(stored):
        length = int.from_bytes(stored[place + 4 : place + 6], "little")
        record = Record.FromString(stored[place + 7 : place + 7 + length])
        place += 7 + length
        if record.HasField("history"):
            yield {item.key or item.nested_key[0]: json.loads(item.value_json) for item in record.history.item}


@pytest.mark.slow
def test_a_resumed_run_continues_the_same_curve(tmp_path, capsys):
    mlflow, wandb = pytest.importorskip("mlflow"), pytest.importorskip("wandb")
    for steps in (2, 4):
        command_in_process(tmp_path, *RUN, "trackers=[wandb,mlflow]", f"train.steps={steps}")
    wandb.teardown()
    assert "failed" not in capsys.readouterr().err
    expected = list(enumerate([loss for record in read_records(tmp_path) for loss in record["losses"]], start=1))

    client = mlflow.MlflowClient()
    (run,) = client.search_runs([client.get_experiment_by_name("megatrain").experiment_id])
    assert [(each.step, each.value) for each in client.get_metric_history(run.info.run_id, "loss")] == expected
    assert run.data.params["train.batch_size"] == "4"

    files = sorted(tmp_path.glob("metrics/wandb/offline-run-*/*.wandb"))
    assert len({file.name for file in files}) == 1
    assert [(row["step"], row["loss"]) for file in files for row in wandb_history(file)] == expected


@pytest.mark.slow
def test_trackers_get_no_path_argument_host_or_git_remote(tmp_path, monkeypatch):
    mlflow, wandb = pytest.importorskip("mlflow"), pytest.importorskip("wandb")
    monkeypatch.setattr(socket, "gethostname", lambda: "secret-host")
    git = ["git", "-c", "user.name=a", "-c", "user.email=a@example.org"]
    for words in ("init", "remote add origin secret-remote", "commit --allow-empty -m first"):
        subprocess.run([*git, *words.split()], cwd=tmp_path, check=True, capture_output=True)
    (folder := tmp_path / "secret folder").mkdir()
    rows = write_rows(folder / "rows.jsonl", [{"text": f"The secret is {number}."} for number in range(12)])
    command_in_process(tmp_path, *RUN, "trackers=[wandb,mlflow]", f"data.path=['{rows}']")
    wandb.teardown()

    (offline_run,) = tmp_path.glob("metrics/wandb/offline-run-*")
    sent = [*offline_run.glob("*.wandb"), *offline_run.glob("files/**/*.*")]  # its logs stay on the machine
    client = mlflow.MlflowClient()
    (run,) = client.search_runs([client.get_experiment_by_name("megatrain").experiment_id])
    for held in (
        b"".join(file.read_bytes() for file in sent).decode(errors="ignore"),
        repr([run.data.to_dictionary(), run.info.user_id]),
        json.dumps(read_records(tmp_path)),
    ):
        assert "rows.jsonl" in held
        assert not [private for private in ("secret", str(tmp_path), sys.prefix, str(ROOT)) if private in held]


def test_a_failing_tracker_does_not_end_the_run(tmp_path, monkeypatch, capsys):
    pytest.importorskip("mlflow")
    monkeypatch.setenv("MLFLOW_TRACKING_URI", "nowhere://")
    command_in_process(tmp_path, *RUN, "trackers=mlflow")
    assert "The tracker mlflow failed" in capsys.readouterr().err
    assert read_records(tmp_path)[0]["status"] == "ok"
    assert len((tmp_path / "metrics/metrics.jsonl").read_text().splitlines()) == 3


def test_a_missing_tracker_is_refused_before_the_run(tmp_path, monkeypatch):
    monkeypatch.setattr(trackers.importlib.util, "find_spec", lambda _: None)
    with pytest.raises(Exception, match=r"wandb is not installed.*\[wandb\]"):
        trackers.check_installed(["wandb"])
