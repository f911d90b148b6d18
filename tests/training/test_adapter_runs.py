"""Adapters from the command line: their defaults, outputs, plans and baselines."""

import json
from pathlib import Path

import pytest
import torch
from peft import AutoPeftModelForCausalLM
from safetensors.torch import load_file
from transformers import AutoModelForCausalLM, AutoTokenizer

from megatrain import Batch, InputError, Settings
from megatrain.data.tokenizer import load_tokenizer
from megatrain.hardware.machine import Resources
from megatrain.model.adapters import Adapters
from megatrain.model.decoder import Decoder
from megatrain.model.flops import FlopCounter
from megatrain.optim.formats import layout_for
from megatrain.planning.planner import Planner
from megatrain.training.opening import open_model
from tests.command import command_in_process, composed, run_in_process, write_rows
from tests.data.loading import END
from tests.data.test_chat import reply, user
from tests.reference import cpu_engine, saved_model, small_config

ADAPTER_FILE = "adapter_model.safetensors"


@pytest.fixture
def run(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    saved_model("model", vocab_size=END + 1, eos_token_id=END, num_hidden_layers=2)
    load_tokenizer(None).save_pretrained("model")
    write_rows(tmp_path / "rows.jsonl", [{"messages": [user(f"{n}?"), reply("<ok>")]} for n in range(4)])
    common = ("model.path=model", "data.path=rows.jsonl", "train.dtype=fp32", "train.steps=4", "train.batch_size=2")

    def running(*overrides, template=("data.template=chatml",), status="ok"):
        record = run_in_process(*common, *template, *overrides)
        assert record.status == status, record.error
        return record

    return running


@pytest.mark.slow
def test_new_tokens_train_and_every_export_is_the_same_model(run):
    keys = ("model.lora_rank=4", "model.new_tokens=['<ok>']", "optim.lr=3e-2", "checkpoint.dir=saves")
    record = run(*keys, "train.steps=25", "export_dir=adapter", "export_adapter=true")
    assert record.config["model"]["lora_alpha"] == 8
    assert not Path("adapter/config.json").exists()
    config = json.loads(Path("adapter/adapter_config.json").read_text())
    assert config["trainable_token_indices"] == {"model.embed_tokens": [257, 258, 259], "lm_head": [257, 258, 259]}
    assert config["target_modules"] == ["down_proj", "gate_proj", "k_proj", "o_proj", "q_proj", "up_proj", "v_proj"]
    command_in_process(Path.cwd(), "task=export", "checkpoint.dir=saves", "export_dir=merged")
    command_in_process(Path.cwd(), "task=export", "checkpoint.dir=saves", "export_dir=again", "export_adapter=true")
    torch.testing.assert_close(load_file(f"again/{ADAPTER_FILE}"), load_file(f"adapter/{ADAPTER_FILE}"), rtol=0, atol=0)
    run("model.path=adapter", "optim.lr=0", "export_dir=continued", template=())
    with cpu_engine("adapter") as engine:
        engine.export("library")

    tokenizer = AutoTokenizer.from_pretrained("adapter")
    prompt = tokenizer.apply_chat_template([user("1?")], add_generation_prompt=True, return_tensors="pt")
    adapted = AutoPeftModelForCausalLM.from_pretrained("adapter")
    for folder in ("merged", "continued", "library"):
        model = AutoModelForCausalLM.from_pretrained(folder)
        torch.testing.assert_close(model(**prompt).logits, adapted(**prompt).logits, rtol=1e-4, atol=1e-4)
        assert AutoTokenizer.from_pretrained(folder).encode("<ok>", add_special_tokens=False) == [259]
    generated = AutoModelForCausalLM.from_pretrained("merged").generate(**prompt, max_new_tokens=5)
    assert tokenizer.decode(generated[0, prompt["input_ids"].shape[1] :]) == "<ok><|im_end|>"
    assert "comes from" in run("model.path=adapter", "export_dir=adapter", template=(), status="failed").error


def test_plain_pytorch_trains_the_same_adapters_and_other_baselines_refuse(run):
    keys = ("model.lora_rank=4", "model.lora_targets=[q_proj,mlp.up_proj]", "optim.eps=1e-4", "export_adapter=true")
    ours, theirs = (run(*keys, f"system={name}", f"export_dir={name}") for name in ("megatrain", "native"))
    assert ours.config["optim"]["lr"] == 1e-4
    assert ours.losses == pytest.approx(theirs.losses, rel=1e-5)
    torch.testing.assert_close(*(load_file(f"{name}/{ADAPTER_FILE}") for name in ("megatrain", "native")))
    assert "train adapters" in run(*keys, "system=fsdp", status="unsupported").error


@pytest.mark.slow
def test_dpo_starts_from_its_reference_and_answers_are_scored_with_the_adapters(run, tmp_path):
    write_rows(tmp_path / "pairs.jsonl", [{"prompt": f"{n}?", "chosen": "Yes.", "rejected": "No."} for n in range(2)])
    record = run("model.lora_rank=4", "train.loss=dpo", "data.path=pairs.jsonl", "save=false")
    assert record.config["optim"]["lr"] == 1e-5
    assert record.losses[-1] < record.losses[0] == pytest.approx(0.693147, rel=1e-5)
    scored = ("data.eval_path=rows.jsonl", "measure.exact_match=true", "measure.answer_tokens=8", "train.steps=40")
    for form in ("false", "true"):
        keys = ("model.lora_rank=8", "optim.lr=2e-2", f"export_adapter={form}", f"export_dir=as-{form}")
        assert run(*keys, *scored).exact_match == {"correct": 4, "rows": 4}
    assert run("task=score", "model.path=as-true", *scored[:3], template=()).exact_match == {"correct": 4, "rows": 4}


@pytest.mark.slow
def test_grpo_raises_a_reward_through_the_adapters(run, tmp_path):
    base = AutoModelForCausalLM.from_pretrained("model")
    base.lm_head.weight.data[:128, 0] += 0.5  # a frozen random head could hardly tell these tokens from the others
    base.save_pretrained("model")
    reward = "def share(completion_ids, **_):\n    return [sum(t < 128 for t in r) / len(r) for r in completion_ids]\n"
    (tmp_path / "reward.py").write_text(reward)
    write_rows(tmp_path / "prompts.jsonl", [{"prompt": f"{n}?"} for n in range(4)])
    sampled = ("train.loss=grpo", "train.reward=reward.py:share", "generation.max_tokens=4", "data.path=prompts.jsonl")
    rewards = run(*sampled, "model.lora_rank=8", "optim.lr=5e-3", "train.steps=20", "save=false").metrics["reward"]
    assert sum(rewards[-5:]) / 5 > sum(rewards[:5]) / 5 + 0.1


@pytest.mark.parametrize(
    ("overrides", "message"),
    [
        (["model.lora_alpha=4"], "needs model.lora_rank"),
        (["export_adapter=true", "export_dir=out"], "needs model.lora_rank"),
        (["model.adapter=tuned"], "needs model.path"),
    ],
)
def test_keys_that_lack_another_are_refused(overrides, message):
    with pytest.raises(InputError, match=message):
        composed(*overrides)


def test_flops_count_no_gradient_of_the_base_and_only_the_chosen_experts_adapters():
    config, batch = small_config("mixtral", num_hidden_layers=1), Batch([[1, 2, 3, 4]])
    counter = FlopCounter(Decoder(config, torch.float32, adapters=Adapters(2, 4, ["experts.down_proj", "q_proj"])))
    base, adapters = 2 * 32 * 32 + 2 * 32 * 16 + 8 * 32 + 2 * 3 * 32 * 48, 2 * (32 + 32) + 2 * 2 * (48 + 32)
    assert counter.count(batch) == 4 * (4 * base + 6 * adapters) + 3 * 4 * 97 * 32 + 12 * 32 * 10


@pytest.mark.slow
def test_the_base_of_8b_stays_on_a_large_card_and_fits_a_small_one():
    settings = Settings(batch_size=96, seq_len=1024, dtype="bf16", lora_rank=16)
    decoder = Decoder(open_model(composed("model=8b"))[0], torch.bfloat16, 1024, adapters=Adapters.of(settings))
    assert (decoder.parameters - decoder.trained_parameters, decoder.trained_parameters) == (8_190_735_360, 43_646_976)
    large, small = (
        Planner(decoder.size(), Resources(host_bytes=int(128e9), gpu_bytes=int(size)), layout_for).plan(settings)
        for size in (83e9, 24e9)
    )
    assert large.policy.resident_units == len(decoder.units)
    assert large.policy.uncheckpointed_layers == 36
    assert small.device_bytes < 24e9 and small.host_bytes < 40e9
