"""Checkpoints, resuming, export and metrics."""

import json
import os
import shutil
import signal
from types import SimpleNamespace

import pytest
import torch
from safetensors.torch import load_file
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator
from transformers import AutoModelForCausalLM, AutoTokenizer

from megatrain.training import checkpoints, export
from tests.command import QUICK, ROOT, read_records, run_command, run_in_process, write_rows
from tests.reference import cpu_engine, plain_loss, saved_model, uneven_batch
from tests.test_cli import training


@pytest.fixture
def job(tmp_path, monkeypatch):
    """A model with dropout, and ten rows that make epochs of three steps."""
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr("megatrain.training.job.choose_device", lambda: torch.device("cpu"))
    monkeypatch.setattr("megatrain.engine.engine.choose_device", lambda _: torch.device("cpu"))
    saved_model(tmp_path / "model", "gpt2", resid_pdrop=0.2)
    write_rows(tmp_path / "rows.jsonl", [{"input_ids": row.tolist()} for row in uneven_batch(0, rows=10).input_ids])
    common = ("model.path=model", "data.path=rows.jsonl", "train.batch_size=4", "train.steps=7", "optim.lr=1e-3")
    common += ("optim.schedule=cosine", "optim.warmup_steps=2", "checkpoint.dir=saves")
    return lambda *overrides: run_in_process(*common, *overrides)


def saves(folder):
    return sorted(path.name for path in (folder / "saves").iterdir())


def contents(folder):
    return {str(path.relative_to(folder)): path.read_bytes() for path in folder.rglob("*") if path.is_file()}


@pytest.mark.parametrize("dtype", ["fp32", "bf16"])
@pytest.mark.parametrize("stop", [2, 3])
def test_a_resumed_run_is_bit_identical_under_another_placement(tmp_path, job, stop, dtype):
    same = (f"train.dtype={dtype}", "checkpoint.every=1", "checkpoint.keep=9")
    unbroken = job(*same, "system.placement=auto")
    final = contents(tmp_path / "saves/step-00000007")
    for step in range(stop + 1, 8):
        shutil.rmtree(tmp_path / f"saves/step-{step:08d}")
    resumed = job(*same, "system.placement=host", "system.checkpoint_interval=2", "data.eval_path=rows.jsonl")
    assert (resumed.status, resumed.first_step) == ("ok", stop)
    assert resumed.losses == unbroken.losses[stop:]
    assert contents(tmp_path / "saves/step-00000007") == final


def test_only_the_last_checkpoints_are_kept_and_a_finished_run_can_still_export(tmp_path, job):
    job("checkpoint.every=2")
    assert saves(tmp_path) == ["step-00000006", "step-00000007"]
    again = job("export_dir=tuned")
    assert (again.status, again.losses) == ("ok", [])
    name = "transformer.wte.weight"
    stored = load_file(tmp_path / "saves/step-00000007/part-00000.safetensors")[f"master/{name}"]
    assert torch.equal(AutoModelForCausalLM.from_pretrained(tmp_path / "tuned").get_parameter(name), stored)


def test_a_checkpoint_of_format_1_still_resumes(tmp_path):
    """The stored checkpoint is never written again: it stands for those that users keep."""
    stored = shutil.copytree(ROOT / "tests/training/format_1", tmp_path / "stored")
    expected = json.loads((stored / "expected.json").read_text())
    places = (f"data.path={stored / 'rows.jsonl'}", f"checkpoint.dir={stored}")
    record = run_in_process(*expected["overrides"], *places)
    assert (record.status, record.first_step) == ("ok", 2)
    assert record.losses == pytest.approx(expected["losses"], rel=1e-5)


@pytest.mark.skipif(torch.cuda.is_available(), reason="the CUDA libraries' memory would hide the difference")
def test_saving_loading_and_exporting_take_about_one_unit_of_memory(tmp_path, monkeypatch):
    """24 layers of 13 MB each, in a state of over 1 GB."""
    monkeypatch.setenv("MALLOC_MMAP_THRESHOLD_", "131072")  # freed tensors then leave the process at once
    wide = (
        "model.width=4",
        "model.layers=24",
        "system.placement=host",
        "system.kept_layers=0",
        *QUICK,
        "train.steps=1",
    )
    for extra in ([], ["checkpoint.dir=saves"], ["checkpoint.dir=saves", "train.steps=2", "export_dir=tuned"]):
        assert run_command(tmp_path, *wide, *extra).returncode == 0
    shutil.rmtree(tmp_path / "saves")
    plain, saving, resuming = (record["peak_host_gb"] for record in read_records(tmp_path))
    assert max(saving, resuming) < plain + 0.15


def flip_a_bit(path):
    data = bytearray(path.read_bytes())
    data[-1] ^= 1
    path.write_bytes(data)


def edit(path, old, new):
    path.write_text(path.read_text().replace(old, new))


@pytest.mark.parametrize(
    ("change", "overrides", "message"),
    [
        (lambda saved: flip_a_bit(saved / "part-00004.safetensors"), [], "is damaged: part-00004"),
        (lambda saved: (saved / "part-00002.safetensors").unlink(), [], "is damaged: part-00002"),
        (lambda saved: (saved / "manifest.json").write_text("{"), [], "is damaged: manifest.json"),
        (lambda saved: edit(saved / "manifest.json", '"updates": 2', '"updates": 1'), [], "is damaged: manifest.json"),
        (lambda saved: edit(saved / "manifest.json", 'version": 1', 'version": 2'), [], "newer format 2"),
        (lambda saved: saved_model(saved.parents[1] / "model", "llama"), [], "another model (type was gpt2"),
        (lambda saved: saved_model(saved.parents[1] / "model", "gpt2", initializer_range=1.0), [], "starting weights"),
        (None, ["train.batch_size=5"], "train.batch_size was 4, not 5"),
        (None, ["train.seq_len=5"], "other data (rows was"),
        (None, ["train.steps=1"], "past train.steps=1"),
    ],
)
def test_a_wrong_or_damaged_checkpoint_is_refused_and_left_alone(tmp_path, job, change, overrides, message):
    job("train.steps=2")
    if change:
        change(tmp_path / "saves/step-00000002")
    before = contents(tmp_path / "saves")
    refused = job(*overrides)
    assert (refused.status, refused.plan) == ("failed", None)
    assert message in refused.error
    assert contents(tmp_path / "saves") == before


def test_a_failed_save_keeps_the_checkpoint_before_it(tmp_path, job, monkeypatch):
    job("train.steps=2")

    def disk_full(*_):
        raise OSError("No space left on device")

    monkeypatch.setattr(checkpoints, "save_file", disk_full)
    assert "Earlier checkpoints are kept" in job("checkpoint.keep=1").error
    assert saves(tmp_path) == ["step-00000002"]


def test_too_little_disk_is_found_before_the_model_loads(job, monkeypatch):
    monkeypatch.setattr(shutil, "disk_usage", lambda _: SimpleNamespace(free=100_000))
    refused = job()
    assert refused.plan is None
    assert refused.error.startswith("Saving needs")


def test_a_kill_in_the_middle_of_a_save_loses_only_that_save(tmp_path, monkeypatch):
    (tmp_path / "sitecustomize.py").write_text(
        "import os, safetensors.torch as module\n"
        "save = module.save_file\n"
        "def save_and_die(tensors, path):\n"
        "    save(tensors, path)\n"
        "    if '00000011' in str(path) and path.name.startswith('part-00005'):\n"
        "        os.kill(os.getpid(), 9)\n"
        "module.save_file = save_and_die\n"
    )
    overrides = (*QUICK, "train.steps=12", "checkpoint.dir=saves", "checkpoint.every=1")
    with monkeypatch.context() as patch:
        patch.setenv("PYTHONPATH", os.pathsep.join([str(tmp_path), os.environ.get("PYTHONPATH", "")]))
        assert run_command(tmp_path, *overrides).returncode == 1
    assert saves(tmp_path) == [".step-00000011.partial", "step-00000009", "step-00000010"]
    assert "Resuming after step 10" in run_command(tmp_path, *overrides).stdout
    killed, resumed = read_records(tmp_path)
    assert resumed["losses"][0] == killed["losses"][10]
    assert saves(tmp_path) == ["step-00000011", "step-00000012"]


@pytest.mark.parametrize("stop", [signal.SIGINT, signal.SIGTERM])
def test_stopping_a_run_saves_first(tmp_path, stop):
    with training(tmp_path, "checkpoint.dir=saves", "export_dir=tuned") as (parent, _):
        parent.send_signal(stop)
        parent.communicate(timeout=120)
        assert parent.returncode == 130
    (record,) = read_records(tmp_path)
    assert record["status"] == "interrupted"
    assert saves(tmp_path) == [f"step-{len(record['losses']):08d}"]
    assert not list((tmp_path / "tuned").iterdir())


@pytest.mark.parametrize(("family", "tied"), [("llama", False), ("llama", True), ("gpt_neox", False), ("gemma2", True)])
@pytest.mark.parametrize("dtype", ["fp32", "bf16"])
def test_an_export_loads_in_transformers_with_the_trained_weights(tmp_path, monkeypatch, family, tied, dtype):
    monkeypatch.setattr(export, "SHARD_BYTES", 20_000)
    saved_model(tmp_path / "model", family, tie_word_embeddings=tied)
    folder = export.export_folder(str(tmp_path / "tuned"), [])
    with cpu_engine(tmp_path / "model", dtype=dtype, placement="host", lr=1e-2) as engine:
        engine.step(uneven_batch(0))
        export.export(folder, engine.named_weights(), engine._decoder, None, str(tmp_path / "model"))
        weights, loss = dict(engine.named_weights()), engine.evaluate(uneven_batch(1))
    model, report = AutoModelForCausalLM.from_pretrained(folder, attn_implementation="eager", output_loading_info=True)
    assert not any(report.values())
    assert model.dtype == {"fp32": torch.float32, "bf16": torch.bfloat16}[dtype]
    assert all(torch.equal(parameter, weights[name].to(model.dtype)) for name, parameter in model.named_parameters())
    assert plain_loss(model, uneven_batch(1)).item() == pytest.approx(loss, rel=2e-6 if dtype == "fp32" else 3e-3)
    weight_map = json.loads((folder / "model.safetensors.index.json").read_text())["weight_map"]
    assert len(set(weight_map.values())) > 2
    assert weight_map.keys() == load_file(tmp_path / "model/model.safetensors").keys()


def test_export_replaces_only_its_own_files_and_never_another_model(tmp_path, job, monkeypatch):
    shutil.copytree(tmp_path / "model", tmp_path / "other")
    (tmp_path / "link").symlink_to("model")
    before = contents(tmp_path / "model")
    assert "where the model" in job("export_dir=link").error
    assert "did not write" in job("export_dir=other").error
    assert contents(tmp_path / "model") == contents(tmp_path / "other") == before

    with monkeypatch.context() as patch:
        patch.setattr(export, "SHARD_BYTES", 20_000)
        job("export_dir=tuned")
    (tmp_path / "tuned/notes.txt").write_text("mine")
    assert job("export_dir=tuned").status == "ok"
    assert len(list((tmp_path / "tuned").glob("*.safetensors"))) == 1
    assert (tmp_path / "tuned/notes.txt").exists()
    assert "where the model" in job("model.path=tuned", "export_dir=tuned").error


def test_a_run_evaluates_keeps_metrics_and_exports_a_model_that_generates(tmp_path):
    write_rows(tmp_path / "rows.jsonl", [{"prompt": "ping ", "completion": "pong"}] * 4)
    data = ("data.path=rows.jsonl", "data.eval_path=rows.jsonl", "train.steps=30", "train.eval_every=20")
    done = run_command(tmp_path, *data, "export_dir=tuned", "metrics_dir=metrics")
    assert "ping [[pong<|endoftext|>]]" in done.stdout
    (record,) = read_records(tmp_path)
    assert "pong" not in json.dumps(record)
    lines = [json.loads(line) for line in (tmp_path / "metrics/metrics.jsonl").read_text().splitlines()]
    assert [line["loss"] for line in lines if "loss" in line] == record["losses"]
    evaluations = {line["step"]: line["eval_loss"] for line in lines if "eval_loss" in line}
    assert evaluations == dict(zip([0, 20, 30], record["eval_losses"], strict=True))
    assert evaluations[20] == pytest.approx(record["losses"][20], rel=1e-2)
    board = EventAccumulator(str(tmp_path / "metrics")).Reload()
    assert [event.step for event in board.Tensors("eval_loss")] == [0, 20, 30]

    tokenizer = AutoTokenizer.from_pretrained(tmp_path / "tuned")
    prompt = tokenizer("ping ", add_special_tokens=False, return_tensors="pt")
    generated = AutoModelForCausalLM.from_pretrained(tmp_path / "tuned").generate(**prompt, max_new_tokens=20)
    assert tokenizer.decode(generated[0]) == "ping pong<|endoftext|>"
