"""`model.new_tokens`, `data.template=chatml` and `model.revision`, from the command to the export."""

import json
import shutil
from pathlib import Path

import huggingface_hub
import pytest
import torch
from safetensors.torch import save_file
from tokenizers import Tokenizer, models
from transformers import (
    CONFIG_MAPPING,
    AutoModelForCausalLM,
    AutoModelForMultimodalLM,
    AutoTokenizer,
    PreTrainedTokenizerFast,
)

from megatrain.config.schema import DataConfig
from megatrain.data.encoding import Encoder
from megatrain.data.new_tokens import extend
from megatrain.data.tokenizer import load_tokenizer, read_template
from megatrain.model.skeleton import load_config
from tests.command import command_in_process, run_in_process, write_rows
from tests.data.loading import END, shown
from tests.data.test_chat import reply, user
from tests.model import survey
from tests.model.small import small
from tests.model.survey import tensors_in
from tests.reference import saved_model

TOKEN = "model.new_tokens=['<ok>']"


@pytest.fixture
def base(tmp_path, monkeypatch):
    """Saves a model without a chat template, and returns a function that tunes it."""
    monkeypatch.chdir(tmp_path)
    write_rows(tmp_path / "rows.jsonl", [{"messages": [user("Bus?"), reply("<ok>")]}])

    def make(family="llama", folder="model", vocab_size=END + 1, **fields):
        saved_model(tmp_path / folder, family, vocab_size=vocab_size, eos_token_id=END, **fields)
        load_tokenizer(None).save_pretrained(tmp_path / folder)
        common = ("model.path=model", "data.path=rows.jsonl", "data.template=chatml", "export_dir=tuned")
        return lambda *overrides: run_in_process(*common, *overrides)

    return make


def answer(folder, question):
    tokenizer = AutoTokenizer.from_pretrained(folder)
    prompt = tokenizer.apply_chat_template([user(question)], add_generation_prompt=True, return_tensors="pt")
    generated = AutoModelForCausalLM.from_pretrained(folder).generate(**prompt, max_new_tokens=12)
    return tokenizer.decode(generated[0, prompt["input_ids"].shape[1] :])


@pytest.mark.parametrize(("tied", "rows", "grown"), [(True, 257, 260), (False, 258, 260), (False, 264, 264)])
def test_new_rows_start_from_their_pieces_and_the_others_stay(base, tied, rows, grown):
    run = base(vocab_size=rows, tie_word_embeddings=tied)(TOKEN, "optim.lr=0", "train.dtype=fp32")
    assert run.status == "ok", run.error
    before, after = tensors_in(Path("model")), tensors_in(Path("tuned"))
    assert before.keys() == after.keys()
    for key in before.keys() & {"model.embed_tokens.weight", "lm_head.weight"}:
        old, new = before[key], after[key]
        assert len(new) == grown
        assert torch.equal(new[:257], old[:257])
        assert torch.equal(new[260:], old[260:])
        torch.testing.assert_close(new[258], old[[END, ord("\n")]].mean(dim=0))
        torch.testing.assert_close(new[259], old[list(b"<ok>")].mean(dim=0))
    assert "megatrain" not in Path("tuned/config.json").read_text()


def test_a_mark_that_the_tokenizer_has_starts_anew_only_if_it_was_never_trained(base):
    tune = base(vocab_size=264, tie_word_embeddings=True)
    tokenizer, before = load_tokenizer(None), tensors_in(Path("model"))
    tokenizer.add_tokens(["<|im_start|>", "<|im_end|>"], special_tokens=True)
    tokenizer.save_pretrained("model")
    old = before["model.embed_tokens.weight"]
    old[258] = 1.01 * old[263]
    save_file(before, "model/model.safetensors")
    assert tune("optim.lr=0", "train.dtype=fp32").error is None
    new = tensors_in(Path("tuned"))["model.embed_tokens.weight"]
    assert (new != old).any(dim=1).nonzero().tolist() == [[258]]
    torch.testing.assert_close(new[258], old[[END, ord("\n")]].mean(dim=0))


@pytest.mark.slow
@pytest.mark.parametrize(
    ("model_type", "keys"),
    [
        *((name, []) for name in ("gemma3", "qwen3_5", "gemma4", "phi", "gpt_oss", "gpt2", "bloom")),
        *((name, ["model.lora_rank=2"]) for name in ("gemma3", "muse_glimmer") if name in CONFIG_MAPPING),
    ],
)
def test_other_families_grow_and_load(tmp_path, base, model_type, keys):
    """These have towers, a table for each layer, a bias in the head, other names, or a scaled or normed embedding."""
    survey.save(small(model_type), tmp_path / "model")
    rows = load_config("model").get_text_config().vocab_size
    words = Tokenizer(models.WordLevel({str(row or "<|endoftext|>"): row for row in range(rows)}, "5"))
    PreTrainedTokenizerFast(tokenizer_object=words).save_pretrained("model")
    write_rows(tmp_path / "ids.jsonl", [{"input_ids": [5, 6, rows, 7, rows]}])
    run = run_in_process("model.path=model", "data.path=ids.jsonl", TOKEN, "export_dir=tuned", "optim.lr=0", *keys)
    assert run.error is None
    assert AutoTokenizer.from_pretrained("tuned").convert_tokens_to_ids("<ok>") == rows
    ids = torch.tensor([[5, 6, rows, 7, rows]])
    loader = AutoModelForMultimodalLM if model_type == "muse_glimmer" else AutoModelForCausalLM
    loss = torch.nn.functional.cross_entropy(loader.from_pretrained("tuned")(ids).logits[0, :-1], ids[0, 1:]).item()
    assert loss == pytest.approx(run.losses[0], abs=1e-4 if keys else 0.02)


@pytest.mark.slow
def test_a_base_model_learns_a_token_and_stops_after_a_resume_and_from_a_checkpoint(tmp_path, base):
    tune = base()
    common = (TOKEN, "optim.lr=1e-2", "checkpoint.dir=saves")
    assert tune(*common, "train.steps=10").status == "ok"
    assert "new tokens" in tune("model.new_tokens=['<no>']", *common[1:], "train.steps=20").error
    assert tune(*common, "train.steps=20").first_step == 10
    assert answer("tuned", "Bus?") == "<ok><|im_end|>"
    command_in_process(tmp_path, "task=export", "checkpoint.dir=saves", "export_dir=again")
    assert answer("again", "Bus?") == "<ok><|im_end|>"


@pytest.mark.parametrize(
    ("override", "message"),
    [
        ("model.new_tokens=['<|endoftext|>']", "has '<|endoftext|>' (id 256) already"),
        ("model.new_tokens=['<a>','<a>']", "twice"),
        ("model.revision=main", "model is a folder"),
    ],
)
def test_bad_input_is_refused_before_the_rows_are_read(base, override, message):
    refused = base()(override)
    assert message in refused.error
    assert not refused.lines


def test_the_template_writes_tools_and_reasoning_in_one_row():
    tokenizer = load_tokenizer(None, read_template("chatml"))
    tokenizer.add_special_tokens({"bos_token": "<s>"})
    tokenizer.add_bos_token = True
    extend(tokenizer, [], is_chatml=True)
    call = {"type": "function", "function": {"name": "bus", "arguments": {"line": 9}}}
    turns = [
        {"role": "system", "content": "Help."},
        user("Bus?"),
        {"role": "assistant", "content": "", "reasoning_content": "Look.", "tool_calls": [call]},
        {"role": "tool", "content": "9:00"},
        reply("Nine."),
        user("Thanks."),
        reply("Bye."),
    ]
    tools = [{"type": "function", "function": {"name": "bus", "description": "Times."}}]
    (row,) = shown(Encoder(DataConfig(), lambda: tokenizer), {"messages": turns, "tools": tools})
    assert row.startswith("<s><|im_start|>system\nHelp.\n\nYou can call these tools:\n<tools>\n" + json.dumps(tools[0]))
    assert row.partition("<|im_end|>\n")[2].rstrip() == (
        "<|im_start|>user\nBus?<|im_end|>\n<|im_start|>assistant\n[[<think>\nLook.\n</think>\n\n<tool_call>\n"
        '{"name": "bus", "arguments": {"line": 9}}\n</tool_call><|im_end|>]]\n<|im_start|>tool\n9:00<|im_end|>\n'
        "<|im_start|>assistant\n[[Nine.<|im_end|>]]\n<|im_start|>user\nThanks.<|im_end|>\n"
        "<|im_start|>assistant\n[[Bye.<|im_end|>]]"
    )


@pytest.mark.parametrize(("revision", "digit"), [("v1", "1"), (None, "2")])
def test_every_file_comes_from_the_revision_that_the_record_names(tmp_path, base, monkeypatch, revision, digit):
    monkeypatch.setattr(huggingface_hub.constants, "HF_HUB_CACHE", str(tmp_path))
    monkeypatch.setattr(huggingface_hub.constants, "HF_HUB_OFFLINE", True)
    (refs := tmp_path / "models--some--model/refs").mkdir(parents=True)
    for ref, number in (("v1", "1"), ("main", "2")):
        (refs / ref).write_text(40 * number)
        tune = base(folder=(folder := refs.parent / "snapshots" / (40 * number)), vocab_size=300 + int(number))
        (folder / "LICENSE").write_text(number)
        tokenizer = load_tokenizer(None)
        tokenizer.add_tokens([f"<{number}>"])
        tokenizer.save_pretrained(folder)
    hub = ("model.path=some/model", "checkpoint.dir=saves")
    run = tune(*hub, *([f"model.revision={revision}"] if revision else []))
    assert (run.error, run.config["model"]["revision"]) == (None, 40 * digit)
    assert "Cannot find model.revision=v9" in tune(*hub, "model.revision=v9").error
    shutil.rmtree("tuned")
    (refs / "main").write_text(40 * "3")
    command_in_process(tmp_path, "task=export", *hub, "export_dir=tuned")
    assert Path("tuned/LICENSE").read_text() == digit
    assert f"<{digit}>" in AutoTokenizer.from_pretrained("tuned").get_vocab()
    assert len(tensors_in(Path("tuned"))["model.embed_tokens.weight"]) == 300 + int(digit)
    assert "base_model: some/model\n" in Path("tuned/README.md").read_text()


@pytest.mark.slow
def test_a_real_base_model_learns_to_reply_with_a_new_token_and_to_stop(tmp_path, monkeypatch):
    name = "distilbert/distilgpt2"
    try:
        huggingface_hub.hf_hub_download(name, "model.safetensors")
    except Exception as error:  # of the hub or the network
        pytest.skip(f"needs {name}: {error}")
    monkeypatch.chdir(tmp_path)
    questions = ["Is it raining?", "Bus times?", "Can you help me?", "Who wrote this?"]
    write_rows(tmp_path / "rows.jsonl", [{"messages": [user(question), reply("<ok>")]} for question in questions])
    keys = ("data.path=rows.jsonl", "data.template=chatml", "export_dir=tuned", "train.steps=12", "optim.lr=3e-4")
    run = run_in_process(f"model.path={name}", TOKEN, *keys)
    assert run.error is None
    assert len(run.config["model"]["revision"]) == 40
    assert answer("tuned", "Where is the station?") == "<ok><|im_end|>"
