"""Checkpoints and resuming."""

import json
import os
import shutil
from datetime import datetime, timedelta
from types import SimpleNamespace

import pytest
import torch
from safetensors.torch import load_file
from transformers import AutoModelForCausalLM

from megatrain.data import encoding
from megatrain.saving import checkpoint, checkpoints, writing
from tests.command import QUICK, ROOT, read_records, run_command, run_in_process, write_rows
from tests.data.test_chat import PLAIN
from tests.programs.test_exactness import force_policy
from tests.reference import saved_model


def saves(folder):
    return sorted(path.name for path in (folder / "saves").iterdir())


def contents(folder):
    return {str(path.relative_to(folder)): path.read_bytes() for path in folder.rglob("*") if path.is_file()}


@pytest.mark.parametrize(
    ("stop", "dtype"),
    [
        (2, "fp32"),
        (3, "bf16"),
        pytest.param(2, "bf16", marks=pytest.mark.slow),
        pytest.param(3, "fp32", marks=pytest.mark.slow),
    ],
)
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


@pytest.mark.parametrize(
    "storing",
    [
        ["system.moments=int8", "system.weights=bf16"],
        pytest.param(["system.moments=int8", "system.update_in_backward=true", "optim.clip=0"], marks=pytest.mark.slow),
        pytest.param(["optim.name=adafactor"], marks=pytest.mark.slow),
        ["optim.name=adafactor", "system.weights=bf16", "system.update_in_backward=true", "optim.clip=0"],
    ],
)
def test_a_run_with_fewer_bytes_resumes_bit_identically_from_pieces_onto_disk(tmp_path, job, monkeypatch, storing):
    monkeypatch.setattr(checkpoints, "PART_ELEMENTS", 3000)
    same = (*storing, "train.dtype=bf16", "train.steps=4", "checkpoint.every=2")
    unbroken = job(*same)
    final = contents(tmp_path / "saves/step-00000004")
    assert any(b"@3000" in stored for stored in final.values())
    shutil.rmtree(tmp_path / "saves/step-00000004")
    force_policy(monkeypatch, resident_units=0, optimizer_on_disk=4, weights_on_disk=2)
    resumed = job(*same, "system.disk_dir=offload", "export_dir=tuned")
    assert (resumed.status, resumed.losses) == ("ok", unbroken.losses[2:])
    assert contents(tmp_path / "saves/step-00000004") == final


def test_only_the_last_checkpoints_are_kept_and_a_finished_run_can_still_export(tmp_path, job):
    job("checkpoint.every=2")
    assert saves(tmp_path) == ["step-00000006", "step-00000007"]
    again = job("export_dir=tuned")
    assert (again.status, again.losses) == ("ok", [])
    name = "transformer.wte.weight"
    stored = load_file(tmp_path / "saves/step-00000007/part-00000.safetensors")[f"master/{name}"]
    assert torch.equal(AutoModelForCausalLM.from_pretrained(tmp_path / "tuned").get_parameter(name), stored)


@pytest.mark.parametrize("version", range(1, checkpoint.FORMAT_VERSION + 1))
def test_a_checkpoint_of_every_format_still_resumes(tmp_path, version):
    """A stored checkpoint is never written again: it stands for those that users keep."""
    stored = shutil.copytree(ROOT / f"tests/saving/format_{version}", tmp_path / "stored")
    expected = json.loads((stored / "expected.json").read_text())
    places = (f"data.path={stored / 'rows.jsonl'}", f"checkpoint.dir={stored}")
    record = run_in_process(*expected["overrides"], *places)
    assert (record.status, record.first_step) == ("ok", 2)
    assert record.losses == pytest.approx(expected["losses"], rel=1e-5)


@pytest.mark.skipif(torch.cuda.is_available(), reason="the CUDA libraries' memory would hide the difference")
@pytest.mark.slow
def test_saving_loading_and_exporting_take_about_one_unit_of_memory(tmp_path, monkeypatch):
    """24 layers of 13 MB each, in a state of over 1 GB."""
    monkeypatch.setenv("MALLOC_MMAP_THRESHOLD_", "131072")  # freed tensors then leave the process at once
    wide = (
        "model.width=4",
        "model.layers=24",
        "system.placement=host",
        "system.uncheckpointed_layers=0",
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


@pytest.mark.mostly_slow(3)
@pytest.mark.parametrize(
    ("change", "overrides", "message"),
    [
        (lambda saved: flip_a_bit(saved / "part-00004.safetensors"), [], "is damaged: part-00004"),
        (lambda saved: (saved / "part-00002.safetensors").unlink(), [], "is damaged: part-00002"),
        (lambda saved: (saved / "manifest.json").write_text("{"), [], "is damaged: manifest.json"),
        (lambda saved: edit(saved / "manifest.json", '"updates": 2', '"updates": 1'), [], "is damaged: manifest.json"),
        (lambda saved: edit(saved / "manifest.json", 'version": 2', 'version": 3'), [], "newer format 3"),
        (lambda saved: saved_model(saved.parents[1] / "model", "llama"), [], "another model (type was gpt2"),
        (lambda saved: saved_model(saved.parents[1] / "model", "gpt2", initializer_range=1.0), [], "starting weights"),
        (lambda saved: edit(saved.parents[1] / "model/config.json", "gelu_new", "relu"), [], "was gelu_new, not relu"),
        (lambda saved: edit(saved.parents[1] / "model/config.json", 'head": 4', 'head": 2'), [], "n_head was 4, not 2"),
        (None, ["train.batch_size=5"], "train.batch_size was 4, not 5"),
        (None, ["system.moments=int8"], "another optimizer (system.moments was fp32, not int8)"),
        (None, ["optim.name=adafactor"], "optim.name was adamw, not adafactor"),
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

    monkeypatch.setattr(writing, "_pieces", disk_full)
    assert "Earlier checkpoints are kept" in job("checkpoint.keep=1").error
    assert saves(tmp_path) == ["step-00000002"]


def test_too_little_disk_is_found_before_the_model_loads(job, monkeypatch):
    monkeypatch.setattr(shutil, "disk_usage", lambda _: SimpleNamespace(free=100_000))
    refused = job()
    assert refused.plan is None
    assert refused.error.startswith("Saving needs")


@pytest.mark.slow
def test_a_kill_in_the_middle_of_a_save_loses_only_that_save(tmp_path, monkeypatch):
    (tmp_path / "sitecustomize.py").write_text(
        "import os\n"
        "sync = os.fsync\n"
        "def sync_or_die(descriptor):\n"
        "    if '00000011.partial/part-00005' in os.readlink(f'/proc/self/fd/{descriptor}'):\n"
        "        os.kill(os.getpid(), 9)\n"
        "    sync(descriptor)\n"
        "os.fsync = sync_or_die\n"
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


def test_other_rope_settings_are_another_model(tmp_path):
    same = (*QUICK, f"checkpoint.dir={tmp_path}")
    run_in_process(*same)
    assert "'rope_theta': 500.0" in run_in_process(*same, "model.rope_theta=500").error


def test_a_template_that_writes_the_date_resumes_on_a_later_day_with_the_same_rows(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "dated.jinja").write_text("{{ strftime_now('%d') }}" + PLAIN)
    write_rows(tmp_path / "rows.jsonl", [{"question": "Bus?", "answer": "Nine."}])
    same = ("data.path=rows.jsonl", "data.template=dated.jinja", "results_dir=results")
    unbroken = run_in_process(*same, "train.steps=3")
    run_in_process(*same, "train.steps=1", "checkpoint.dir=saves")
    monkeypatch.setattr(encoding, "datetime", SimpleNamespace(now=lambda zone: datetime.now(zone) + timedelta(days=1)))
    assert run_in_process(*same, "train.steps=3", "checkpoint.dir=saves").losses == unbroken.losses[1:]
    assert run_in_process(*same, "train.steps=3").losses != unbroken.losses


def test_a_checkpoint_of_wrongly_encoded_rows_says_so_and_goes_on(tmp_path):
    """Its release ignored masks, so it encoded these rows as the stored ones. Other ids are still other data."""
    stored = shutil.copytree(ROOT / "tests/saving/format_1", tmp_path / "stored")
    same = (*json.loads((stored / "expected.json").read_text())["overrides"], f"checkpoint.dir={stored}")
    rows = [json.loads(line) for line in (stored / "rows.jsonl").read_text().splitlines()]
    other = write_rows(tmp_path / "other.jsonl", rows[::-1])
    assert "other data" in run_in_process(*same, f"data.path={other}").error
    masked = write_rows(tmp_path / "masked.jsonl", [{**row, "completion_mask": [0, 0, 0, 1, 1, 1]} for row in rows])
    record = run_in_process(*same, f"data.path={masked}")
    assert (record.status, record.first_step) == ("ok", 2)
    assert "earlier release" in record.warnings[0]
    assert "other data" in run_in_process(*same, f"data.path={stored / 'rows.jsonl'}").error
