"""Multimodal checkpoints, hybrids, latent attention and mixtures of experts, against plain transformers."""

import json

import pytest
import torch
import transformers
from safetensors.torch import load_file, save_file
from torch._dynamo.utils import counters
from transformers import AutoConfig, AutoModelForImageTextToText, AutoTokenizer

from megatrain import Batch, Unsupported
from megatrain.model import experts
from megatrain.model.decoder import Decoder
from megatrain.model.families import FAMILIES
from megatrain.model.skeleton import with_depth
from tests.command import run_in_process, write_rows
from tests.model import survey
from tests.model.small import small
from tests.reference import assert_same_gradients, assert_same_loss_and_gradients, cpu_engine, uneven_batch
from tests.runtime.test_compiled import fresh_compiler, full_batch, without_code_generation  # noqa: F401

COMMON = """qwen3_5 qwen3_5_moe qwen3_next qwen3_vl qwen4_exp gemma3 gemma4 mistral3 llama4 glm4_moe glm4_moe_lite
    deepseek_v2 deepseek_v3 nemotron_h granitemoehybrid lfm2_moe""".split()  # noqa: SIM905
QUICKLY = ("qwen3_5", "gemma4", "deepseek_v3")  # a hybrid, a model with links, and latent attention with experts
CASES = [name if name in QUICKLY else pytest.param(name, marks=pytest.mark.slow) for name in COMMON]
FOUND = json.loads(survey.FINDINGS.read_text())


@pytest.fixture
def saved(tmp_path):
    def save(model_type, **changes):
        survey.save(small(model_type, **changes), tmp_path / "model")
        return tmp_path / "model"

    return save


def run_on(source, *overrides):
    rows = write_rows(source.with_name("rows.jsonl"), [{"input_ids": list(range(3, 12))}] * 2)
    return run_in_process(f"model.path={source}", f"data.path={rows}", "train.steps=2", "optim.lr=1e-2", *overrides)


@pytest.mark.parametrize("model_type", CASES)
def test_losses_gradients_and_exports_equal_plain_training(saved, model_type):
    survey.assert_agrees(saved(model_type))


@pytest.mark.slow
@pytest.mark.parametrize(
    "model_type",
    # Neighbours by name are mostly versions of one architecture.
    [
        *survey.MODEL_TYPES[::2],
        *(pytest.param(name, marks=pytest.mark.exhaustive) for name in survey.MODEL_TYPES[1::2]),
    ],
)
def test_every_model_agrees_or_is_refused_as_the_docs_say(tmp_path, model_type):
    found = survey.examine(model_type, tmp_path)
    if transformers.__version__ == FOUND["transformers"]:
        stated = FOUND["models"][model_type]
        assert found.keys() == stated.keys()
        assert found == stated or "untried" in found  # whose cause is in another library's words


@pytest.mark.skipif("ergo" not in survey.MODEL_TYPES, reason="older versions of transformers have no such experts")
def test_a_norm_after_each_expert_is_applied_and_an_unknown_option_is_refused(saved, monkeypatch):
    survey.assert_agrees(saved("ergo"))
    monkeypatch.setattr(experts, "_KNOWN_OPTIONS", ("has_gate", "is_transposed"))
    with pytest.raises(Unsupported, match=r"interface for experts \(has_post_expert_norm\)"):
        Decoder(small("ergo"), torch.float32)


def test_attention_with_a_learned_bias_is_found_causal_in_bf16():
    assert Decoder(small("inkling_text"), torch.bfloat16).layers


def test_an_unlisted_mixture_of_experts_trains(saved):
    assert "minimax_m2" not in FAMILIES
    survey.assert_agrees(saved("minimax_m2", output_router_logits=True, router_aux_loss_coef=0.5))


@pytest.mark.slow
@pytest.mark.parametrize(
    "settings",
    [
        {"uncheckpointed_layers": 6, "depth_first_size": 2},
        {"uncheckpointed_layers": 0, "checkpoint_interval": 4, "accumulation_size": 2, "offloaded_layers": 3},
        {"uncheckpointed_layers": 5, "placement": "auto", "pack": True},
    ],
)
def test_gemma_4s_shared_keys_and_layer_inputs_get_their_gradients_under_any_plan(saved, settings):
    source = saved("gemma4_text")
    with cpu_engine(source, **{"placement": "host", "micro_batch_size": 2} | settings) as engine:
        wiring = engine._decoder.structure.wiring
        assert len(wiring.learned) == 6 and any(wiring.written.values())
        assert_same_loss_and_gradients(engine, survey.load(source), uneven_batch(0))


@pytest.mark.slow
@pytest.mark.usefixtures("without_code_generation")
@pytest.mark.parametrize("model_type", ["gemma4_text", "deepseek_v3", "lfm2_moe"])
def test_compiled_layers_equal_eager_ones(saved, model_type):
    source, gradients = saved(model_type), []
    for compiled in (False, True):
        with cpu_engine(source, compile=compiled, uncheckpointed_layers=3, dtype="bf16") as engine:
            engine.backward(full_batch(0))
            gradients.append(dict(engine.named_gradients()))
    assert_same_gradients(*gradients, tolerance=2e-2)
    assert not counters["graph_break"]


@pytest.mark.parametrize(
    ("model_type", "system"), [("qwen3_5", "megatrain"), ("mistral3", "megatrain"), ("gemma3", "native")]
)
def test_towers_and_prediction_layers_take_no_state_and_are_exported_unchanged(saved, tmp_path, model_type, system):
    source = saved(model_type)
    before = {**survey.tensors_in(source), "mtp.fc.weight": torch.randn(4, 4).half()}
    save_file(before, source / "model.safetensors")
    record = run_on(source, f"export_dir={tmp_path / 'tuned'}", f"system={system}", "train.dtype=bf16")
    after = survey.tensors_in(tmp_path / "tuned")
    text = {key for key in before if "language_model" in key or "lm_head" in key}
    assert record.parameters == sum(before[key].numel() for key in text)
    assert after.keys() == before.keys() > text
    for key, tensor in before.items():
        assert (after[key].dtype == tensor.dtype and torch.equal(after[key], tensor)) == (key not in text), key
    configs = [AutoConfig.from_pretrained(folder) for folder in (source, tmp_path / "tuned")]
    assert (configs[1].architectures, configs[1].dtype) == (configs[0].architectures, torch.bfloat16)
    _, report = AutoModelForImageTextToText.from_pretrained(tmp_path / "tuned", output_loading_info=True)
    assert not report["missing_keys"]


def test_a_multimodal_model_that_is_cut_and_stretched_exports_as_such(saved, tmp_path):
    changes = ("model.layers=2", "model.rope_type=linear", "model.rope_factor=2")
    assert run_on(saved("mistral3"), *changes, f"export_dir={tmp_path / 'tuned'}").status == "ok"
    model, report = AutoModelForImageTextToText.from_pretrained(tmp_path / "tuned", output_loading_info=True)
    assert not any(report.values())
    assert (model.config.text_config.num_hidden_layers, model.config.text_config.rope_parameters["factor"]) == (2, 2)


@pytest.mark.hub
@pytest.mark.slow
def test_a_real_multimodal_model_learns_text_and_still_sees_as_it_did(tmp_path):
    name = "HuggingFaceTB/SmolVLM-256M-Instruct"
    turns = [{"role": "user", "content": "When is high tide?"}, {"role": "assistant", "content": "At nine."}]
    rows = write_rows(tmp_path / "rows.jsonl", [{"messages": turns}])
    steps = ("train.steps=4", "optim.lr=1e-4", "train.dtype=fp32")
    record = run_in_process(f"model.path={name}", f"data.path={rows}", *steps, f"export_dir={tmp_path / 'tuned'}")
    assert record.losses[-1] < record.losses[0] / 4
    source, tuned = map(AutoModelForImageTextToText.from_pretrained, (name, tmp_path / "tuned"))
    assert type(tuned) is type(source)
    torch.testing.assert_close(
        tuned.model.vision_model.state_dict(), source.model.vision_model.float().state_dict(), rtol=0, atol=0
    )
    tokenizer = AutoTokenizer.from_pretrained(tmp_path / "tuned")
    prompt = tokenizer("<|im_start|>User: When is high tide?<end_of_utterance>\nAssistant:", return_tensors="pt")
    assert tokenizer.decode(tuned.generate(**prompt, max_new_tokens=9)[0]).endswith("At nine.<end_of_utterance>")


def test_a_routers_bias_stays_as_it_was_to_the_last_fp32_digit(saved, tmp_path):
    source = saved("deepseek_v3")
    assert run_on(source, f"export_dir={tmp_path / 'tuned'}", "train.dtype=bf16").status == "ok"
    key = "model.layers.2.mlp.gate.e_score_correction_bias"
    assert torch.equal(survey.tensors_in(tmp_path / "tuned")[key], load_file(source / "model.safetensors")[key])


def test_a_layer_that_looks_ahead_is_refused_whatever_it_says_of_itself(monkeypatch):
    layer = transformers.models.llama.modeling_llama.LlamaMLP
    monkeypatch.setattr(layer, "forward", lambda self, hidden: hidden.flip(1))
    with pytest.raises(Unsupported, match="not causal"):
        Decoder(small("llama"), torch.float32)


@pytest.mark.slow
@pytest.mark.parametrize("model_type", [name for name in COMMON if name != "qwen4_exp"])
def test_a_random_start_of_another_depth_trains(model_type):
    with cpu_engine(with_depth(small(model_type), 3), lr=1e-2) as engine:
        losses = [engine.step(Batch([range(3, 12)])).loss for _ in range(3)]
        assert len(engine._decoder.layers) == 3
    assert losses[2] < losses[0] - 0.2
