"""Epochs, the optimizer's keys, freezing and the best checkpoint, through a run's configuration."""

import json
import shutil

import pytest
import torch
from transformers import AutoModelForCausalLM

from megatrain import Batch
from tests.command import ROOT, command_in_process, read_records, run_command, run_in_process, write_rows
from tests.reference import PlainTrainer, saved_model, uneven_batch


def weights_in(folder):
    return AutoModelForCausalLM.from_pretrained(folder).state_dict()


def test_epochs_betas_and_a_warm_up_ratio_equal_pytorch(tmp_path):
    model = saved_model(tmp_path / "model")
    model.model.embed_tokens.requires_grad_(False)
    rows = uneven_batch(0, rows=10).input_ids
    record = run_in_process(
        f"model.path={tmp_path / 'model'}",
        f"data.path={write_rows(tmp_path / 'rows.jsonl', [{'input_ids': row.tolist()} for row in rows])}",
        *("data.shuffle=false", "train.batch_size=4", "train.epochs=2.5", "train.dtype=fp32", "model.freeze=*embed*"),
        *("optim.lr=1e-2", "optim.beta1=0.6", "optim.beta2=0.8", "optim.eps=1e-4", "optim.warmup_ratio=0.2"),
    )
    plain, losses = PlainTrainer(model, 1e-2, betas=(0.6, 0.8), eps=1e-4), []
    for step in range(8):  # three steps an epoch, and two of warm-up
        for group in plain.optimizer.param_groups:
            group["lr"] = 1e-2 * min(1, (step + 1) / 2)
        losses.append(plain.step(Batch(rows[step % 3 * 4 :][:4]))[0])
    assert record.losses == pytest.approx(losses, rel=2e-5)


@pytest.mark.slow
def test_with_half_of_the_layers_frozen_memory_falls_as_planned(tmp_path):
    same = ("model=0.5b", "model.layers=8", "model.shape.vocab_size=512", "system.placement=host")
    same += ("train.steps=2", "train.batch_size=1", "train.seq_len=16")
    for more in ([], ["model.freeze=['model.embed_tokens.*','model.layers.[0-3].*']"]):
        assert run_command(tmp_path, *same, *more).returncode == 0
    whole, frozen = read_records(tmp_path)

    def planned_gb(record):
        return record["plan"]["planned_host_gb"] + (0 if record["peak_gpu_gb"] else record["plan"]["planned_device_gb"])

    planned = planned_gb(whole) - planned_gb(frozen)
    assert planned > 0.6
    assert whole["peak_host_gb"] - frozen["peak_host_gb"] == pytest.approx(planned, rel=0.15)


@pytest.mark.slow
def test_the_best_checkpoint_outlives_later_ones_and_exports(tmp_path, job):
    """The rows are random, so the held-out loss soon rises."""
    write_rows(tmp_path / "held.jsonl", [{"input_ids": row.tolist()} for row in uneven_batch(5).input_ids])
    same = ("data.eval_path=held.jsonl", "train.eval_every=1", "optim.lr=0.03", "optim.schedule=constant")
    kept = (*same, "checkpoint.keep=1", "checkpoint.keep_best=true")
    first, resumed = job(*kept, "train.steps=4"), job(*kept, "export_dir=chosen")
    losses = dict(
        zip(first.eval_steps[1:] + resumed.eval_steps, first.eval_losses[1:] + resumed.eval_losses, strict=True)
    )
    best = min(losses, key=losses.get)
    assert best < 4
    assert sorted(path.name for path in tmp_path.glob("saves/step-*")) == [f"step-{best:08d}", "step-00000007"]

    job(*same, f"train.steps={best}", "checkpoint.dir=null", "export_dir=best")
    job(*same, "checkpoint.dir=null", "export_dir=last")
    torch.testing.assert_close(weights_in("chosen"), weights_in("best"), rtol=0, atol=0)
    for step, expected in (("best", "best"), (best, "best"), ("null", "last")):
        command_in_process(tmp_path, "task=export", "checkpoint.dir=saves", f"checkpoint.step={step}", "export_dir=out")
        torch.testing.assert_close(weights_in("out"), weights_in(expected), rtol=0, atol=0)
    with pytest.raises(SystemExit, match=f"no checkpoint of step 6. It has {best}, 7"):
        command_in_process(tmp_path, "task=export", "checkpoint.dir=saves", "checkpoint.step=6", "export_dir=out")


@pytest.mark.parametrize("version", [1, 2])
def test_a_stored_checkpoint_of_each_format_exports(tmp_path, version):
    stored = shutil.copytree(ROOT / f"tests/saving/format_{version}", tmp_path / "stored")
    same = json.loads((stored / "expected.json").read_text())["overrides"]
    same += [f"checkpoint.dir={stored}", f"data.path={stored / 'rows.jsonl'}", "train.steps=2"]
    assert run_in_process(*same, f"export_dir={tmp_path / 'resumed'}").status == "ok"
    command_in_process(tmp_path, *same, "task=export", "export_dir=out")
    torch.testing.assert_close(weights_in(tmp_path / "out"), weights_in(tmp_path / "resumed"), rtol=0, atol=0)
