"""LoRA, against PEFT on plain transformers."""

import json
from functools import partial

import pytest
import torch
from peft import LoraConfig, PeftModel, get_peft_model, get_peft_model_state_dict
from safetensors.torch import load_file
from transformers import CONFIG_MAPPING, AutoModelForCausalLM

from megatrain import KL, Batch, Engine, InputError, Settings
from megatrain.errors import Notice, Unsupported
from tests.model.small import small
from tests.reference import (
    PlainTrainer,
    assert_same_gradients,
    cpu_engine,
    plain_loss,
    saved_model,
    small_config,
    uneven_batch,
    whole_state,
)

SMALL = {"num_hidden_layers": 3}
EXPERTS = ["experts.gate_up_proj", "experts.down_proj"]
TOKENS = torch.arange(97).view(1, -1)[:, 40:]
slow = pytest.mark.slow


def plain_name(name):
    return name.removeprefix("base_model.model.").replace(".default", "")


def load(folder):
    plainest = {"attn_implementation": "eager", "experts_implementation": "eager"}
    return AutoModelForCausalLM.from_pretrained(folder, **plainest)


def peft_adapter(tmp_path, family="llama", changes=SMALL, **options):
    """Saves a base and an adapter with no weight at zero, and returns PEFT's model."""
    saved_model(tmp_path / "base", family, **changes)
    options = {"r": 4, "lora_alpha": 6, "target_modules": "all-linear", "task_type": "CAUSAL_LM", **options}
    model = get_peft_model(load(tmp_path / "base"), LoraConfig(**options)).train()
    with torch.no_grad():
        for parameter in model.parameters():
            parameter.add_(0.05 * parameter.requires_grad * torch.randn_like(parameter))
    model.save_pretrained(tmp_path / "adapter")
    return model


def assert_trains_like_peft(engine, model, steps=3, batches=uneven_batch):
    """Each side takes its own steps. The large `eps` keeps Adam from making a step of a gradient's rounding."""
    settings = engine.settings
    plain = PlainTrainer(model, settings.lr, settings.weight_decay, settings.clip, eps=settings.eps)
    before = dict(engine.named_weights())
    for step in range(steps):
        loss, norm, gradients = plain.step(batches(step))
        result = engine.backward(batches(step))
        assert (result.loss, result.grad_norm) == pytest.approx((loss, norm), rel=1e-5)
        theirs = {plain_name(name): gradient for name, gradient in gradients.items()}
        assert_same_gradients(dict(engine.named_gradients()), theirs, 1e-4)
        engine.update()
    theirs = {plain_name(name): weight for name, weight in get_peft_model_state_dict(model).items()}
    assert dict(engine.named_weights(frozen=False)).keys() == theirs.keys()
    for name, weight in engine.named_weights():
        moved = (weight - before[name]).norm()
        assert (weight - theirs[name]).norm() <= 1e-3 * moved if name in theirs else moved == 0, name


@torch.no_grad()
def assert_exports_agree(engine, tmp_path, trained=None):
    engine.export(tmp_path / "merged")
    engine.export(tmp_path / "exported", adapter=True)
    loaded = PeftModel.from_pretrained(load(tmp_path / "base"), tmp_path / "exported")
    logits = load(tmp_path / "merged")(TOKENS).logits
    assert (logits - load(tmp_path / "base")(TOKENS).logits).abs().max() > 1e-2
    for model in filter(None, (loaded, trained)):
        torch.testing.assert_close(model.eval()(TOKENS).logits, logits, rtol=1e-4, atol=1e-4)


def engine_for(model, **settings):
    return cpu_engine(model, **{"lr": 1e-2, "eps": 1e-4, "weight_decay": 0.1, **settings})


@pytest.mark.parametrize(
    ("family", "changes", "settings"),
    [
        ("llama", SMALL, {"placement": "host", "micro_batch_size": 2}),
        ("qwen3_moe", {"num_hidden_layers": 2, "num_experts": 4}, {"pack": True}),
        pytest.param("qwen2", {}, {"accumulation_size": 2, "checkpoint_interval": 2}, marks=slow),
        pytest.param("gpt2", SMALL, {"uncheckpointed_layers": 2, "depth_first_size": 2}, marks=slow),
        pytest.param("gpt_oss", {}, {"placement": "host", "micro_batch_size": 2}, marks=slow),
        pytest.param("mixtral", SMALL, {"slice_tokens": 4}, marks=slow),
        pytest.param("bloom", SMALL, {}, marks=slow),
    ],
)
def test_new_adapters_train_like_pefts_and_peft_loads_them(tmp_path, family, changes, settings):
    base = saved_model(tmp_path / "base", family, **changes)
    with engine_for(tmp_path / "base", lora_rank=4, **settings) as engine:
        engine.export(tmp_path / "start", adapter=True)
        model = PeftModel.from_pretrained(load(tmp_path / "base"), tmp_path / "start", is_trainable=True).train()
        torch.testing.assert_close(model(TOKENS).logits, base(TOKENS).logits)
        stacks = [name for name, _ in engine.named_weights(frozen=False) if ".experts." in name]
        assert bool(stacks) == hasattr(base.config, "num_experts_per_tok")
        assert_trains_like_peft(engine, model)
        assert_exports_agree(engine, tmp_path, model)


@pytest.mark.parametrize(
    ("family", "options"),
    [
        ("llama", {"use_rslora": True, "rank_pattern": {"v_proj": 2}, "alpha_pattern": {"1.mlp.up_proj": 1}}),
        pytest.param("llama", {"target_modules": ["q_proj"], "layers_to_transform": [1]}, marks=slow),
        pytest.param("mixtral", {"target_modules": ["q_proj"], "target_parameters": EXPERTS}, marks=slow),
        pytest.param("mixtral", {"target_modules": ["w2"]}, marks=slow),
        pytest.param("llama", {"trainable_token_indices": {"embed_tokens": [50, 7], "lm_head": [60]}}, marks=slow),
        pytest.param("gemma3_text", {"trainable_token_indices": list(range(30, 60))}, marks=slow),
    ],
)
def test_a_run_goes_on_from_an_adapter_of_pefts(tmp_path, family, options):
    model = peft_adapter(tmp_path, family, {} if family == "gemma3_text" else SMALL, **options)
    with engine_for(tmp_path / "adapter") as engine:
        assert_trains_like_peft(engine, model, steps=2)
        assert_exports_agree(engine, tmp_path, model)


@slow
@pytest.mark.parametrize(("model_type", "left_out"), [("falcon_h1", "mamba.out_proj"), ("deepseek_v4", "o_a_proj")])
def test_a_module_whose_weight_is_no_plain_product_takes_no_adapter(tmp_path, model_type, left_out):
    if model_type not in CONFIG_MAPPING:
        pytest.skip("this release of transformers lacks the model")
    torch.manual_seed(0)
    AutoModelForCausalLM.from_config(small(model_type)).save_pretrained(tmp_path / "base")
    with engine_for(tmp_path / "base", lora_rank=4) as engine:
        assert {name.rpartition(left_out)[2] for name, _ in engine.named_weights() if left_out in name} == {".weight"}
        engine.step(uneven_batch(0))
        assert_exports_agree(engine, tmp_path)


def test_shared_prefixes_and_an_own_loss_train_adapters(tmp_path):
    model = peft_adapter(tmp_path)
    batch = Batch([[5, 6, 7, 8, 9, end, end + 1] for end in range(20, 24)])
    _, _, gradients = PlainTrainer(model, lr=0).step(batch)
    with engine_for(tmp_path / "adapter", share_prefixes=True) as engine:
        assert engine.backward(batch, loss=lambda _, rows: -torch.cat(rows).sum() / batch.targets).shared
        assert_same_gradients(dict(engine.named_gradients()), {plain_name(k): v for k, v in gradients.items()})


@slow
@pytest.mark.parametrize(
    ("family", "options"),
    [
        ("mixtral", {"target_modules": ["q_proj", "o_proj"], "target_parameters": EXPERTS}),
        ("llama", {}),
    ],
)
def test_compiled_adapters_share_one_unbroken_graph(tmp_path, monkeypatch, family, options):
    """The graphs are traced and divided as usual. Only building their C++ is left out, which takes a minute."""
    compile_ = partial(torch.compile, backend="aot_eager_decomp_partition")
    monkeypatch.setattr(torch, "compile", lambda function, dynamic, options: compile_(function, dynamic=dynamic))
    model = peft_adapter(tmp_path, family, {**SMALL, "output_router_logits": False, "mlp_bias": True}, **options)
    torch._dynamo.reset()
    counters = torch._dynamo.utils.counters
    counters.clear()
    with engine_for(tmp_path / "adapter", compile=True, uncheckpointed_layers=3) as engine:
        assert_trains_like_peft(engine, model, steps=2, batches=lambda seed: Batch(torch.arange(84).view(6, 14) + seed))
    assert not counters["graph_break"]
    assert counters["stats"]["unique_graphs"] == 2  # the layer and the loss


@slow
@pytest.mark.parametrize("family", ["llama", "mixtral"])
def test_generating_and_distilling_use_the_adapters(tmp_path, family):
    more = {"target_parameters": EXPERTS} if family == "mixtral" else {"trainable_token_indices": {"lm_head": [3, 4]}}
    changes = {**SMALL, "output_router_logits": False, "eos_token_id": None}
    model = peft_adapter(tmp_path, family, changes, target_modules=["q_proj", "v_proj"], **more).eval()
    settings = Settings(batch_size=6, seq_len=14, device="cpu", lr=1e-2)
    with Engine(tmp_path / "adapter", settings, teacher=tmp_path / "base") as engine:
        [reply] = engine.generate([[5, 6, 7]], max_tokens=6, seed=0)
        tokens = torch.tensor([5, 6, 7, *reply.tokens])
        expected = model(tokens[None]).logits[0, 2:-1].log_softmax(-1).gather(1, tokens[3:, None])[:, 0]
        torch.testing.assert_close(torch.as_tensor(reply.log_probabilities), expected, rtol=1e-4, atol=1e-4)
        losses = [engine.step(uneven_batch(0), loss=KL()).loss for _ in range(6)]
    assert 0 < losses[-1] < 0.5 * losses[0]


@pytest.mark.parametrize(
    ("device", "family", "options"),
    [
        pytest.param("cpu", "qwen2_moe", {"fp8": True}, marks=slow),
        pytest.param("cuda", "qwen3", {"compile": True, "uncheckpointed_layers": 1}, marks=pytest.mark.gpu),
        pytest.param("cuda", "qwen2_moe", {"placement": "host"}, marks=pytest.mark.gpu),
        pytest.param("cuda", "qwen2_moe", {"fp8": True}, marks=pytest.mark.gpu),
    ],
)
def test_narrow_arithmetic_follows_pefts_gradients(tmp_path, monkeypatch, device, family, options):
    monkeypatch.setattr("megatrain.runtime.fp8_products.check_available", lambda _: None)
    changes = {"num_hidden_layers": 2, "hidden_size": 128, "intermediate_size": 128, "num_key_value_heads": 2}
    targets = {"target_modules": ["q_proj", "v_proj", "o_proj"], "trainable_token_indices": {"lm_head": [3, 4]}}
    if family == "qwen2_moe":  # every token takes every expert, so rounding changes no choice
        changes |= {"num_experts": 4, "moe_intermediate_size": 64, "shared_expert_intermediate_size": 64}
        targets["target_parameters"] = EXPERTS
    model, batch = peft_adapter(tmp_path, family, changes, r=16, **targets), uneven_batch(0)
    loss, _, gradients = PlainTrainer(model, lr=0).step(batch)
    with engine_for(tmp_path / "adapter", device=device, dtype="bf16", lr=1e-3, **options) as engine:
        assert engine.backward(batch).loss == pytest.approx(loss, rel=2e-2)
        theirs = {plain_name(name): gradient for name, gradient in gradients.items()}
        assert_same_gradients(dict(engine.named_gradients()), theirs, 0.3 if "fp8" in options else 5e-2)
        engine.update()
        assert (after := engine.evaluate(batch)) < loss
        engine.export(tmp_path / "merged")
    assert plain_loss(load(tmp_path / "merged").float(), batch).item() == pytest.approx(after, rel=2e-2)


def test_rows_of_zeros_that_got_another_start_reach_the_exported_adapter(tmp_path):
    base = saved_model(tmp_path / "base", num_hidden_layers=1)
    base.model.embed_tokens.weight.data[[50, 51]] = base.lm_head.weight.data[51] = 0
    base.save_pretrained(tmp_path / "base")
    with pytest.warns(Notice, match="rows of zeros"), engine_for(tmp_path / "base", lora_rank=2) as engine:
        engine.step(uneven_batch(0))
        assert_exports_agree(engine, tmp_path)


@pytest.mark.parametrize(
    "storing",
    [
        {"placement": "host"},
        pytest.param({"moments": "int8", "weights": "bf16"}, marks=slow),
        pytest.param({"update_in_backward": True, "clip": 0, "placement": "host"}, marks=slow),
        pytest.param({"optimizer": "adafactor", "placement": "host"}, marks=slow),
    ],
)
def test_a_checkpoint_holds_only_the_adapters_and_checks_its_base(tmp_path, storing):
    base = saved_model(tmp_path / "base", **SMALL)
    settings = {"lora_rank": 2, "dtype": "bf16", **storing}
    with engine_for(tmp_path / "base", **settings) as engine, engine_for(tmp_path / "base", **settings) as resumed:
        engine.step(uneven_batch(0))
        path = engine.save(tmp_path / "saved")
        assert all(".lora_" in key for file in path.glob("*.safetensors") for key in load_file(file))
        assert resumed.resume(tmp_path / "saved") == 1
        for each in (engine, resumed):
            each.step(uneven_batch(1))
        assert torch.equal(whole_state(engine), whole_state(resumed))
        engine.export(tmp_path / "adapter", adapter=True)
    with engine_for(tmp_path / "base", **settings, lora_alpha=1) as other, pytest.raises(InputError, match="alpha 4"):
        other.resume(tmp_path / "saved")
    base.model.layers[0].mlp.up_proj.weight.data *= 1.1
    base.save_pretrained(tmp_path / "base")
    with engine_for(tmp_path / "base", **settings) as other, pytest.raises(InputError, match="starting weights"):
        other.resume(tmp_path / "saved")
    with pytest.raises(InputError, match="another base model"):
        engine_for(tmp_path / "adapter")


def test_a_frozen_base_is_the_usual_random_one_and_takes_two_bytes_a_parameter():
    config, settings = small_config(hidden_size=256, **SMALL), {"dtype": "bf16", "placement": "host"}
    with cpu_engine(config, lora_rank=1, **settings) as engine, cpu_engine(config, **settings) as whole:
        assert (engine.settings.lr, whole.settings.lr) == (1e-4, 1e-5)
        weights = dict(engine.named_weights(torch.bfloat16))
        assert all(torch.equal(weights[name], weight) for name, weight in whole.named_weights(torch.bfloat16))
        assert 2 / 14 < engine.state_bytes / whole.state_bytes < 2.3 / 14


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"lora_rank": 2, "lora_targets": ["q_proj", "qkv"]}, "'qkv' matches no linear module .* k_proj"),
        ({"lora_rank": 2, "lora_targets": "lm_head"}, "matches no linear module of the layers"),
        ({"lora_rank": 2, "lora_targets": 3}, "list of names"),
        ({"lora_alpha": 2}, "needs model.lora_rank"),
        ({"lora_rank": 2, "freeze": "*.mlp.*"}, "cannot be used with adapters"),
        ({"adapter": "/no/such/folder"}, "does not exist"),
    ],
)
def test_bad_settings_are_refused(settings, message):
    with pytest.raises(InputError, match=message):
        cpu_engine(small_config(num_hidden_layers=1), **settings)


def test_an_adapter_that_cannot_go_on_is_refused(tmp_path):
    peft_adapter(tmp_path)
    adapter, file = tmp_path / "adapter", tmp_path / "adapter" / "adapter_config.json"
    for other in (small_config(intermediate_size=40, **SMALL), small_config(num_hidden_layers=2)):
        with pytest.raises(InputError, match="another base model"):
            cpu_engine(other, adapter=adapter)
    with pytest.raises(InputError, match="brings its own rank"):
        cpu_engine(adapter, lora_rank=8)
    config = json.loads(file.read_text())
    for change, kind, message in [
        ({"use_dora": True}, Unsupported, "use_dora"),
        ({"init_lora_weights": "pissa"}, Unsupported, "pissa"),
        ({"r": None}, InputError, "damaged"),
        ({"base_model_name_or_path": "/gone"}, InputError, "model.adapter="),
    ]:
        file.write_text(json.dumps(config | change))
        with pytest.raises(kind, match=message):
            cpu_engine(adapter)
    file.write_text(json.dumps(config))
    (adapter / "adapter_model.safetensors").rename(adapter / "adapter_model.bin")
    with pytest.raises(InputError, match="never loaded"):
        cpu_engine(adapter)
