"""Which models load, from what, and which are refused."""

import json

import pytest
import torch
from safetensors.torch import load_file, save_file
from transformers import AutoConfig, AutoModelForCausalLM, AutoTokenizer

from megatrain import Batch, InputError, Unsupported
from megatrain.model.decoder import Decoder
from megatrain.model.skeleton import with_depth
from megatrain.training.opening import own_limit
from tests.model.small import small
from tests.reference import FAMILIES, PlainTrainer, assert_same_gradients, cpu_engine, saved_model, small_config


def weights_of(model, **settings):
    with cpu_engine(model, **settings) as engine:
        return dict(engine.named_weights())


def assert_holds(folder, model, **settings):
    torch.testing.assert_close(weights_of(folder, **settings), dict(model.named_parameters()), rtol=0, atol=0)


@pytest.mark.parametrize("dtype", ["fp32", "bf16"])
def test_sharded_fp32_weights_load_without_loss(tmp_path, dtype):
    model = saved_model(tmp_path / "whole")
    model.save_pretrained(tmp_path / "sharded", max_shard_size="20KB")
    assert len(list((tmp_path / "sharded").glob("*.safetensors"))) > 3
    assert_holds(tmp_path / "sharded", model, dtype=dtype, placement="host")


def test_weights_saved_without_the_head_prefix_load(tmp_path):
    model = saved_model(tmp_path / "whole", "gpt2")
    model.transformer.save_pretrained(tmp_path / "base")
    assert_holds(tmp_path / "base", model)


@pytest.mark.slow
@pytest.mark.hub
def test_a_real_pretrained_model_equals_plain_transformers():
    name = "HuggingFaceTB/SmolLM2-135M-Instruct"
    texts = [
        "The capital of France is Paris, and the river Seine runs through it.",
        "Two and two make four.",
    ] * 3
    batch = Batch(AutoTokenizer.from_pretrained(name)(texts).input_ids)
    plain = AutoModelForCausalLM.from_pretrained(name, dtype=torch.float32, attn_implementation="eager").train()
    loss, _, gradients = PlainTrainer(plain, lr=0).step(batch)
    with cpu_engine(name, seq_len=32, placement="host", checkpoint_interval=4) as engine:
        assert engine.backward(batch).loss == pytest.approx(loss, rel=1e-5)
        assert_same_gradients(dict(engine.named_gradients()), gradients, tolerance=1e-4)


@pytest.mark.parametrize("family", FAMILIES)
def test_a_random_start_is_the_models_own_initialisation(family):
    enough_draws = {"num_attention_heads": 256, "num_local_experts": 256} if family == "gpt_oss" else {}
    config = small_config(family, hidden_size=64, **enough_draws)
    torch.manual_seed(0)
    ours = weights_of(config)
    for name, parameter in AutoModelForCausalLM.from_config(config).named_parameters():
        assert ours[name].abs().mean() == pytest.approx(parameter.abs().mean().item(), rel=0.2), name


def test_a_random_start_depends_on_the_seed_alone():
    first = weights_of(small_config(), seed=1)
    torch.testing.assert_close(
        weights_of(small_config(), seed=1, placement="host", dtype="bf16"), first, rtol=0, atol=0
    )
    name = "model.layers.{}.mlp.up_proj.weight"
    assert not torch.equal(first[name.format(0)], first[name.format(1)])
    assert not torch.equal(first[name.format(0)], weights_of(small_config(), seed=2)[name.format(0)])


@pytest.mark.parametrize(
    ("family", "changes", "reason"),
    [
        ("t5", {}, "not a decoder-only"),
        ("bert", {}, "not causal"),
        ("opt", {"layerdrop": 0.1}, "layerdrop"),
        ("llama", {"quantization_config": {"quant_method": "awq"}}, "quantized"),
        ("rwkv", {"num_hidden_layers": 2}, "share state"),
    ],
)
def test_what_is_not_supported_is_refused_by_name(family, changes, reason):
    with pytest.raises(Unsupported, match=f"'{family}' is not supported: .*{reason}"):
        Decoder(AutoConfig.for_model(family, **changes), torch.float32)


@pytest.mark.parametrize(
    ("family", "changes", "limit"),
    [("gpt2", {}, 64), ("opt", {}, 64), ("roberta", {"pad_token_id": 1}, 62), ("gptj", {}, 64), ("mpt", {}, 64)],
)
def test_rows_end_where_the_models_table_of_positions_does(family, changes, limit):
    config = small(family, **changes)
    with pytest.raises((IndexError, RuntimeError)):
        AutoModelForCausalLM.from_config(config)(torch.full((1, limit + 1), 5))
    with pytest.raises(InputError, match=f"has {limit} positions"):
        cpu_engine(config, seq_len=limit + 1)
    assert own_limit(config) == limit
    with cpu_engine(config, seq_len=limit, batch_size=1) as engine:
        assert engine.step(Batch([[5] * limit])).loss > 0


def test_another_depth_repeats_the_pattern_of_layers():
    assert [kind[0] for kind in with_depth(small_config("qwen2"), 7).layer_types] == list("sfsfssf")


def test_a_models_own_code_is_never_run(tmp_path):
    (tmp_path / "own.py").write_text(f"open({str(tmp_path / 'ran')!r}, 'w')")
    (tmp_path / "config.json").write_text(json.dumps({"model_type": "own", "auto_map": {"AutoConfig": "own.Config"}}))
    with pytest.raises(Unsupported, match="code of its own"):
        cpu_engine(tmp_path)
    assert not (tmp_path / "ran").exists()


@pytest.mark.parametrize(
    ("damage", "message"),
    [
        (lambda file: file.rename(file.with_name("pytorch_model.bin")), "no safetensors weights"),
        (lambda file: file.write_bytes(file.read_bytes()[:-100]), "Cannot read the weights"),
        (lambda file: save_file({"model.norm.weight": torch.ones(32)}, file), "lack model.embed_tokens.weight"),
        (lambda file: save_file({"model.norm.weight": torch.ones(3)}, file), r"has the shape \[3\]"),
        (lambda file: save_file({**load_file(file), "lm_head.weight": torch.ones(97, 32)}, file), "weights differ"),
        (lambda file: file.with_name("config.json").unlink(), "no config.json"),
        (lambda file: file.with_name("config.json").write_text("{"), "Cannot load the model"),
    ],
)
def test_a_damaged_folder_gets_a_message(tmp_path, damage, message):
    saved_model(tmp_path, tie_word_embeddings=True)
    damage(tmp_path / "model.safetensors")
    with pytest.raises(InputError, match=message):
        cpu_engine(tmp_path)


def test_a_mistyped_folder_that_looks_like_a_hub_name_is_called_both(monkeypatch):
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_OFFLINE", True)
    with pytest.raises(InputError, match="out/tnued, which is no folder here, from the hub"):
        cpu_engine("out/tnued")
