"""Starting weights, and the parameters that stay in fp32."""

import warnings

import pytest
import torch
from safetensors.torch import save_file
from transformers import AutoModelForCausalLM
from transformers.models.qwen3_moe import modeling_qwen3_moe

from megatrain import Batch, Unsupported
from megatrain.errors import Notice
from megatrain.model import stored
from megatrain.model.decoder import Decoder
from megatrain.model.weights import RandomWeights
from tests.model import survey
from tests.model.small import small
from tests.programs.test_exactness import force_policy
from tests.reference import cpu_engine, saved_model, small_config, uneven_batch

TABLE, HEAD, ROUTER = "model.embed_tokens.weight", "lm_head.weight", "model.layers.2.mlp.gate.weight"


@pytest.mark.parametrize("tied", [False, True])
def test_rows_of_untrained_tokens_start_from_the_mean_of_the_others(tmp_path, tied):
    saved_model(tmp_path, tie_word_embeddings=tied)
    tensors = survey.tensors_in(tmp_path)
    zeroed = {TABLE: [0, 40, 41, 42]} | ({} if tied else {HEAD: [40, 41, 50]})  # row 0 is for padding
    for name, rows in zeroed.items():
        tensors[name][rows] = 0
    tensors[TABLE][41] = 1e-21
    save_file(tensors, tmp_path / "model.safetensors")
    with pytest.warns(Notice, match=r"3 of its tokens \(40, 41, 42\)"), cpu_engine(tmp_path) as engine:
        weights = dict(engine.named_weights())
        assert engine.step(Batch([[40, 41, 5, 6]])).grad_norm < 100
    for name, rows in zeroed.items():
        others = [row for row in range(len(tensors[name])) if row not in rows]
        tensors[name][[row for row in rows if 40 <= row <= 42]] = tensors[name][others].mean(dim=0)
        torch.testing.assert_close(weights[name], tensors[name])


def test_a_padding_row_of_zeros_is_no_cause_for_a_notice(tmp_path):
    AutoModelForCausalLM.from_config(small_config()).save_pretrained(tmp_path)
    with warnings.catch_warnings():
        warnings.simplefilter("error", Notice)
        with cpu_engine(tmp_path) as engine:
            assert not dict(engine.named_weights())[TABLE][0].any()


def test_a_random_start_is_the_same_after_a_library_has_replaced_the_class_of_the_experts(monkeypatch):
    decoder = Decoder(small("qwen3_moe"), torch.float32)
    unit, weights = decoder.layers[0], RandomWeights(decoder, seed=0)
    before, after = torch.zeros(2, unit.size)
    weights.fill(unit, before)
    monkeypatch.setattr(modeling_qwen3_moe, "Qwen3MoeExperts", torch.nn.Bilinear)
    weights.fill(unit, after)
    assert torch.equal(before, after)
    assert modeling_qwen3_moe.Qwen3MoeExperts is torch.nn.Bilinear


def test_a_changed_hook_for_the_layout_of_files_is_noticed_before_training(tmp_path, monkeypatch):
    saved_model(tmp_path)
    monkeypatch.setattr(stored, "revert_weight_conversion", lambda model, tensors: tensors)
    with pytest.raises(Unsupported, match="has changed _weight_conversions"):
        cpu_engine(tmp_path)


@pytest.mark.parametrize("model_type", ["ernie4_5_moe", "deepseek_v3", "nemotron_h", "qwen3_next"])
def test_parameters_have_the_types_that_transformers_loads_them_in(tmp_path, model_type):
    survey.save(small(model_type), tmp_path)
    theirs = AutoModelForCausalLM.from_pretrained(tmp_path, dtype=torch.bfloat16).state_dict()
    ours = Decoder(small(model_type), torch.bfloat16).model.state_dict()
    assert {name: each.dtype for name, each in ours.items()} == {name: each.dtype for name, each in theirs.items()}


@pytest.mark.parametrize(
    "settings",
    [
        {"placement": "auto"},
        {"placement": "host", "uncheckpointed_layers": 4},
        {"placement": "host", "policy": {"optimizer_on_disk": 5, "weights_on_disk": 5}},
        {"placement": "host", "freeze": ["*.gate.weight"]},
    ],
)
def test_an_fp32_router_is_never_rounded(tmp_path, monkeypatch, settings):
    source = tmp_path / "model"
    survey.save(small("ernie4_5_moe"), source)
    start, seen = survey.tensors_in(source)[ROUTER], []
    settings = settings | {"dtype": "bf16", "lr": 1e-3, "disk_dir": str(tmp_path)}
    force_policy(monkeypatch, **settings.pop("policy", {}))
    with cpu_engine(source, **settings) as engine:
        router = engine._decoder.model.get_submodule(ROUTER.removesuffix(".weight"))
        router.register_forward_pre_hook(lambda module, _: seen.append(module.weight.detach().clone()))
        engine.step(uneven_batch(0))
        assert torch.equal(seen[-1], start)
        weights = dict(engine.named_weights(None))
        assert (weights[ROUTER].dtype, weights[TABLE].dtype) == (torch.float32, torch.bfloat16)
        assert torch.equal(weights[ROUTER], start) == ("freeze" in settings)
        state = {key: values.clone() for part in engine.state_parts(2**20) for key, values in part.items()}
        assert torch.equal(state[f"master/{ROUTER}"], weights[ROUTER])
        engine.step(uneven_batch(1))
        engine.load_state(state.__getitem__, steps=1, updates=1)
        engine.step(uneven_batch(1))
        assert torch.equal(seen[-1], weights[ROUTER])
        engine.export(tmp_path / "tuned")
        assert torch.equal(survey.tensors_in(tmp_path / "tuned")[ROUTER], dict(engine.named_weights())[ROUTER])
