"""An export works wherever its source did."""

import json
import os
import shutil
import subprocess
import sys

import pytest
import torch
from safetensors.torch import load_file
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator
from transformers import AutoConfig, AutoModelForCausalLM, AutoTokenizer

from megatrain.saving import export
from megatrain.saving.folders import Claims
from tests.command import QUICK, command_in_process, read_records, run_in_process, write_rows
from tests.data.loading import tokenizer_for
from tests.data.test_chat import PLAIN, reply, user
from tests.model.survey import tensors_in
from tests.reference import cpu_engine, plain_loss, saved_model, uneven_batch
from tests.saving.test_checkpoints import contents


@pytest.mark.parametrize(("family", "tied"), [("llama", False), ("llama", True), ("gpt_neox", False), ("gemma2", True)])
@pytest.mark.parametrize("dtype", ["fp32", "bf16"])
def test_an_export_loads_in_transformers_with_the_trained_weights(tmp_path, monkeypatch, family, tied, dtype):
    monkeypatch.setattr(export, "SHARD_BYTES", 20_000)
    saved_model(tmp_path / "model", family, tie_word_embeddings=tied)
    folder = tmp_path / "tuned"
    with cpu_engine(tmp_path / "model", dtype=dtype, placement="host", lr=1e-2) as engine:
        engine.step(uneven_batch(0))
        engine.export(folder)
        weights, loss = dict(engine.named_weights()), engine.evaluate(uneven_batch(1))
    model, report = AutoModelForCausalLM.from_pretrained(folder, attn_implementation="eager", output_loading_info=True)
    assert not any(report.values())
    assert model.dtype == {"fp32": torch.float32, "bf16": torch.bfloat16}[dtype]
    assert all(torch.equal(parameter, weights[name].to(model.dtype)) for name, parameter in model.named_parameters())
    assert plain_loss(model, uneven_batch(1)).item() == pytest.approx(loss, rel=2e-6 if dtype == "fp32" else 3e-3)
    weight_map = json.loads((folder / "model.safetensors.index.json").read_text())["weight_map"]
    assert len(set(weight_map.values())) > 2
    assert weight_map.keys() == load_file(tmp_path / "model/model.safetensors").keys()


def test_a_random_start_exports_in_the_published_layout(tmp_path):
    shape = "+model.shape={model_type:mixtral,num_local_experts:4}"
    assert run_in_process(*QUICK, shape, f"export_dir={tmp_path}").status == "ok"
    assert "model.layers.0.block_sparse_moe.experts.3.w1.weight" in tensors_in(tmp_path)
    assert not any(AutoModelForCausalLM.from_pretrained(tmp_path, output_loading_info=True)[1].values())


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
    printed = command_in_process(tmp_path, *data, "export_dir=tuned", "metrics_dir=metrics")
    assert "ping [[pong<|endoftext|>]]" in printed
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


@pytest.fixture
def chat(tmp_path, monkeypatch):
    """A model whose end-of-sequence token is not the one that its template ends a reply with."""
    monkeypatch.chdir(tmp_path)
    tokenizer = tokenizer_for(PLAIN)
    saved_model(tmp_path / "model", "llama", vocab_size=len(tokenizer), eos_token_id=tokenizer.eos_token_id)
    tokenizer.save_pretrained(tmp_path / "model")
    write_rows(tmp_path / "rows.jsonl", [{"messages": [user("Bus?"), reply("Nine.")]}])
    return lambda *overrides: run_in_process("model.path=model", "data.path=rows.jsonl", "export_dir=tuned", *overrides)


def edit_json(path, **changes):
    fields = json.loads(path.read_text()) | changes
    path.write_text(json.dumps({key: value for key, value in fields.items() if value is not ...}))


@pytest.mark.slow
@pytest.mark.parametrize(
    "template", [PLAIN, PLAIN.replace("{{ m.role }} ", "{{ m.role }}: ").replace("assistant ", "assistant: ")]
)
def test_an_export_has_the_template_that_it_was_trained_with_and_stops_generating(tmp_path, chat, template):
    (tmp_path / "mine.jinja").write_text(template)
    assert chat("train.steps=60", "optim.lr=1e-2", *["data.template=mine.jinja"] * (template != PLAIN)).status == "ok"
    tokenizer = AutoTokenizer.from_pretrained("tuned")
    assert tokenizer.chat_template == template
    prompt = tokenizer.apply_chat_template([user("Bus?")], add_generation_prompt=True, return_tensors="pt")
    generated = AutoModelForCausalLM.from_pretrained("tuned").generate(prompt["input_ids"], max_new_tokens=20)
    assert tokenizer.decode(generated[0, prompt["input_ids"].shape[1] :]) == "Nine.<|end|>"


def test_generation_settings_that_would_not_load_are_refused_before_training(tmp_path, chat):
    edit_json(tmp_path / "model/generation_config.json", num_return_sequences=3)
    refused = chat()
    assert (refused.status, refused.plan) == ("failed", None)
    assert "num_return_sequences" in refused.error


def test_the_sources_side_files_are_kept_and_its_other_weights_are_not(tmp_path, chat):
    for name in ("tokenizer.model", "LICENSE", "README.md", "pytorch_model.bin"):
        (tmp_path / "model" / name).write_text(name)
    (tmp_path / "tuned").mkdir()
    (tmp_path / "tuned/README.md").write_text("mine")
    assert chat().status == "ok"
    source, tuned = contents(tmp_path / "model"), contents(tmp_path / "tuned")
    assert all(
        source[name] == tuned[name]
        for name in ("tokenizer.model", "LICENSE", "tokenizer.json", "tokenizer_config.json")
    )
    assert (tuned["README.md"], "pytorch_model.bin" in tuned) == (b"mine", False)


def test_changes_to_the_model_are_written_in_the_form_of_its_config(tmp_path, chat):
    older = {
        "rope_parameters": ...,
        "rope_theta": 5000.0,
        "rope_scaling": None,
        "dtype": ...,
        "torch_dtype": "bfloat16",
    }
    edit_json(tmp_path / "model/config.json", **older)
    assert chat("model.layers=2", "model.rope_type=linear", "model.rope_factor=2", "train.dtype=fp32").status == "ok"
    written = json.loads((tmp_path / "tuned/config.json").read_text())
    assert not written.keys() & {"rope_parameters", "dtype"}
    assert (written["rope_theta"], written["rope_scaling"]) == (5000, {"rope_type": "linear", "factor": 2})
    loaded = AutoConfig.from_pretrained("tuned")
    assert (loaded.num_hidden_layers, loaded.dtype, loaded.rope_parameters["factor"]) == (2, torch.float32, 2)


def test_a_second_run_with_the_same_export_dir_is_refused(chat):
    first = Claims()
    first.claim("tuned", "")
    assert chat().error == "Another run is using export_dir=tuned."
    first.release()
    assert chat("checkpoint.dir=tuned").status == "ok"


LOGITS = """
import sys, torch, transformers
tokens = transformers.AutoTokenizer.from_pretrained("tuned").apply_chat_template(
    [{"role": "user", "content": "When is high tide?"}], return_tensors="pt", return_dict=True)
model = transformers.AutoModelForCausalLM.from_pretrained("tuned")
torch.save((transformers.__version__, model(**tokens).logits), sys.argv[1])
"""


@pytest.mark.hub
@pytest.mark.slow
def test_an_export_gives_the_same_logits_in_transformers_4(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    older = (
        "transformers==4.57.1",
        "tokenizers==0.22.*",
        "huggingface_hub<1",
        "requests",
        "urllib3",
        "charset-normalizer",
    )
    subprocess.run(
        [sys.executable, "-m", "pip", "install", "-q", "--no-deps", "--no-compile", "--target", "site", *older],
        check=True,
    )
    rows = write_rows(tmp_path / "rows.jsonl", [{"text": "The tide is high at noon."}])
    real = ("model.path=HuggingFaceTB/SmolLM2-135M-Instruct", "model.layers=2", "train.dtype=fp32")
    assert run_in_process(*real, f"data.path={rows}", "train.steps=1", "export_dir=tuned").status == "ok"
    for name, site in (("old.pt", "site"), ("new.pt", "")):
        subprocess.run([sys.executable, "-c", LOGITS, name], env={**os.environ, "PYTHONPATH": site}, check=True)
    (version, old), (_, new) = torch.load("old.pt"), torch.load("new.pt")
    assert version == "4.57.1"
    torch.testing.assert_close(old, new)
