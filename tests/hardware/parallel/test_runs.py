"""Whole runs on several ranks, as a user starts them."""

import json
import signal
import socket
import subprocess
import sys
import time

import psutil
import pytest
import torch
from transformers import AutoModelForCausalLM

from tests.command import ROOT, command, command_in_process, read_records, run_command, run_in_process, write_rows
from tests.reference import saved_model, uneven_batch

RUN = ("model.path=model", "data.path=rows.jsonl", "data.eval_path=rows.jsonl", "train.batch_size=4", "train.steps=4")
RUN += ("train.dtype=fp32", "optim.lr=1e-2", "optim.eps=1e-4")
ENDLESS = ("parallel.ranks=2", "train.steps=100000", "train.batch_size=2", "train.seq_len=16", "metrics_dir=metrics")
ENDLESS += ("checkpoint.dir=saves", "checkpoint.every=2")


@pytest.fixture
def alone(tmp_path, monkeypatch):
    """The run in one process. Its nine rows leave a step of one."""
    monkeypatch.chdir(tmp_path)
    saved_model("model", "qwen2")
    write_rows(tmp_path / "rows.jsonl", [{"input_ids": row.tolist()} for row in uneven_batch(0, rows=9).input_ids])
    return run_in_process(*RUN, "export_dir=expected")


def assert_same_run(record, alone, first_step=0):
    assert record["status"] == "ok", record["error"]
    assert record["losses"] == pytest.approx(alone.losses[first_step:], rel=2e-5)
    assert record["grad_norms"] == pytest.approx(alone.grad_norms[first_step:], rel=1e-4)
    assert record["eval_losses"][-1] == pytest.approx(alone.eval_losses[-1], rel=2e-5)
    assert record["step_tokens"] == alone.step_tokens[first_step:]
    ours, expected = (AutoModelForCausalLM.from_pretrained(name).state_dict() for name in ("tuned", "expected"))
    torch.testing.assert_close(ours, expected, rtol=0, atol=1e-4)


@pytest.mark.slow
def test_two_ranks_resume_one_and_leave_one_record_and_one_export(tmp_path, alone):
    run_in_process(*RUN, "train.steps=1", "checkpoint.dir=saves")
    done = run_command(tmp_path, *RUN, "parallel.ranks=2", "checkpoint.dir=saves", "export_dir=tuned")
    assert done.stdout.count("step 4/4") == 1, done.stderr
    (record,) = read_records(tmp_path)
    assert_same_run(record, alone, first_step=1)
    assert record["peak_host_gb"] == sum(rank["peak_host_gb"] for rank in record["ranks"])
    assert len(record["ranks"]) == 2


@pytest.mark.slow
@pytest.mark.parametrize("system", ["zero3", "fsdp"])
def test_baselines_run_on_two_ranks(tmp_path, alone, system):
    run_command(tmp_path, *RUN, "parallel.ranks=2", f"system={system}", "train.micro_batch_size=1", "export_dir=tuned")
    assert_same_run(read_records(tmp_path)[0], alone)


@pytest.mark.slow
def test_two_torchrun_nodes_make_one_run(tmp_path, alone, monkeypatch):
    monkeypatch.setenv("GLOO_SOCKET_IFNAME", "lo")
    with socket.create_server(("127.0.0.1", 0)) as free:
        port = free.getsockname()[1]
    torchrun = [
        sys.executable,
        "-m",
        "torch.distributed.run",
        "--nnodes=2",
        "--master-addr=127.0.0.1",
        f"--master-port={port}",
    ]
    arguments = [ROOT / "run.py", *RUN, "export_dir=tuned", "checkpoint.dir=saves"]
    nodes = [subprocess.Popen([*torchrun, f"--node-rank={node}", *arguments]) for node in range(2)]
    assert [node.wait(300) for node in nodes] == [0, 0]
    (record,) = read_records(tmp_path)
    assert_same_run(record, alone)
    assert (record["config"]["parallel"]["ranks"], record["config"]["parallel"]["machines"]) == (1, 2)


@pytest.mark.slow
def test_the_tasks_of_a_submitit_job_make_one_run_of_dpo(tmp_path, alone):
    pytest.importorskip("submitit")
    write_rows(
        tmp_path / "pairs.jsonl", [{"prompt": f"{n}?", "chosen": "Yes", "rejected": "No" * n} for n in range(1, 6)]
    )
    dpo = ("data.path=pairs.jsonl", "train.loss=dpo", "train.steps=3", "train.batch_size=2", "train.dtype=fp32")
    dpo += ("model.freeze=*.layers.1.*", "optim.eps=1e-4")
    done = run_command(tmp_path, "-m", *dpo, "hydra/launcher=submitit_local", "hydra.launcher.tasks_per_node=2")
    (record,) = read_records(tmp_path)
    assert len(record["ranks"]) == 2, done.stderr
    assert record["losses"] == pytest.approx(run_in_process(*dpo).losses, rel=1e-3)


def in_mid_run(folder, *overrides):
    """The supervisor and its ranks, once a checkpoint has been saved."""
    run = psutil.Popen(
        command(*ENDLESS, *overrides), cwd=folder, stdout=subprocess.DEVNULL, stderr=subprocess.PIPE, text=True
    )
    while not any(folder.glob("saves/step-*")):
        assert run.poll() is None, run.stderr.read()
        time.sleep(0.05)
    return run, sorted(run.children(), key=lambda child: child.environ().get("RANK", "none"))[:2]


@pytest.mark.slow
@pytest.mark.parametrize(
    ("sent", "status", "cause"),
    [
        (signal.SIGKILL, "killed", "Rank 1: The run was killed from outside"),
        (signal.SIGSTOP, "failed", "Rank 1 hung"),
        (signal.SIGTERM, "interrupted", "Interrupted after step"),
    ],
)
def test_a_signal_to_one_rank_ends_all_and_leaves_a_whole_checkpoint(tmp_path, sent, status, cause):
    run, ranks = in_mid_run(tmp_path, "parallel.timeout_seconds=15")
    listening = {each.laddr.ip for rank in ranks for each in rank.net_connections() if each.status == "LISTEN"}
    assert listening <= {"127.0.0.1", "::1"}
    ranks[1].send_signal(sent)
    assert run.wait(120) != 0
    assert (cause in run.stderr.read()) == (sent != signal.SIGTERM)  # a clean stop is no error
    assert not any(rank.is_running() for rank in ranks)
    (record,) = read_records(tmp_path)
    assert record["status"] == status and cause in record["error"]
    saved = json.loads((max(tmp_path.glob("saves/step-*")) / "manifest.json").read_text())["step"]
    if sent == signal.SIGTERM:
        assert saved == len(record["losses"])
    resumed = run_in_process(*ENDLESS[2:4], f"checkpoint.dir={tmp_path / 'saves'}", f"train.steps={saved + 1}")
    assert (resumed.status, resumed.first_step) == ("ok", saved)


@pytest.mark.slow
@pytest.mark.usefixtures("without_ladder")
def test_the_plan_counts_ranks_machines_and_their_links(tmp_path):
    def host_row(*overrides):
        printed = command_in_process(
            tmp_path, "task=plan", "model=32b", "model.layers=16", "memory.host_gb=100", *overrides
        )
        return next(line for line in printed.splitlines() if line.startswith("megatrain host  "))

    assert "no: host" in host_row("parallel.ranks=2")
    fast, slow = (host_row("parallel.machines=2", f"rates.network_gb={rate}") for rate in (25, 1))
    assert "yes" in fast and "GPU arithmetic" in fast
    assert "transfers" in slow
