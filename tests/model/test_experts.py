"""Mixtures of experts. test_exactness.py holds three families to plain transformers under every policy."""

import copy
import json

import pytest
import torch
from safetensors.torch import load_file, save_file
from torch._dynamo.utils import counters
from transformers import AutoModelForCausalLM
from transformers.integrations.mxfp4 import convert_moe_packed_tensors

from megatrain import Batch, InputError
from megatrain.model import mxfp4
from megatrain.model.decoder import Decoder
from megatrain.model.experts import apply_experts
from megatrain.model.flops import FlopCounter
from tests.command import run_in_process, write_rows
from tests.reference import (
    FAMILIES,
    PlainTrainer,
    assert_same_gradients,
    assert_trains_like,
    cpu_engine,
    plain_loss,
    saved_model,
    small_config,
    uneven_batch,
)
from tests.runtime.test_compiled import fresh_compiler, full_batch, without_code_generation  # noqa: F401


def run_on_rows(folder, *overrides):
    batch = uneven_batch(0)
    rows = [{"input_ids": i.tolist(), "labels": t.tolist()} for i, t in zip(batch.input_ids, batch.labels, strict=True)]
    path = write_rows(folder / "rows.jsonl", rows)
    inputs = (f"model.path={folder / 'model'}", f"data.path={path}", f"data.eval_path={path}")
    record = run_in_process(*inputs, "train.dtype=fp32", *overrides)
    assert (record.status, record.error) == ("ok", None)
    return record


def stored(folder):
    return {name: tensor for file in folder.glob("*.safetensors") for name, tensor in load_file(file).items()}


@pytest.mark.parametrize(("family", "more"), [("olmoe", {}), ("qwen2_moe", {"shared_expert_intermediate_size": 16})])
def test_further_families_equal_plain_training(tmp_path, family, more):
    sizes = {key: value for key, value in FAMILIES["qwen3_moe"].items() if key != "mlp_only_layers"}
    model = saved_model(tmp_path, family, **sizes, **more)
    with cpu_engine(tmp_path, lr=1e-3, micro_batch_size=2, uncheckpointed_layers=2) as engine:
        assert_trains_like(engine, model, steps=2)


def test_the_test_models_have_idle_experts_and_a_router_loss_that_matters(tmp_path):
    balanced, _, gradients = PlainTrainer(saved_model(tmp_path, "qwen3_moe"), lr=0).step(uneven_batch(0))
    assert not gradients["model.layers.0.mlp.experts.down_proj"].flatten(1).any(dim=1).all()
    model = saved_model(tmp_path, "qwen3_moe", output_router_logits=False)
    assert balanced > plain_loss(model, uneven_batch(0)) + 0.15
    with cpu_engine(tmp_path, lr=1e-3) as engine:
        assert_trains_like(engine, model, steps=1)


@pytest.mark.parametrize("system", ["megatrain", "native"])
def test_a_run_can_switch_the_router_loss_on_and_evaluates_without_it(tmp_path, system):
    model = saved_model(tmp_path, "mixtral", router_aux_loss_coef=0.5)
    saved_model(tmp_path / "model", "mixtral", output_router_logits=False)
    record = run_on_rows(tmp_path, "model.router_loss=0.5", f"system={system}", "train.batch_size=6")
    assert record.losses[0] == pytest.approx(
        plain_loss(model, uneven_batch(0)).item(), rel=1e-6 if system == "megatrain" else 0.02
    )
    assert record.eval_losses[0] == pytest.approx(plain_loss(model.eval(), uneven_batch(0)).item(), rel=1e-6)


@pytest.mark.slow
@pytest.mark.usefixtures("without_code_generation")
def test_compiled_layers_with_routers_and_sinks_equal_eager_ones_and_share_graphs(tmp_path):
    saved_model(tmp_path, "gpt_oss")
    gradients = []
    for compiled in (False, True):
        with cpu_engine(tmp_path, compile=compiled, uncheckpointed_layers=0, dtype="bf16") as engine:
            engine.backward(full_batch(0))
            gradients.append(dict(engine.named_gradients()))
    assert_same_gradients(*gradients, tolerance=1e-2)
    assert not counters["graph_break"]
    assert counters["stats"]["unique_graphs"] == 5  # forward and recomputing for two kinds of layer, and the loss


@pytest.mark.gpu
@pytest.mark.parametrize("family", ["mixtral", "gpt_oss"])
def test_grouped_products_equal_a_loop_over_experts_when_some_are_idle(tmp_path, family):
    model = saved_model(tmp_path, family, hidden_size=128, intermediate_size=64, num_hidden_layers=5)
    plain = model.model.layers[0].mlp.experts.cuda().bfloat16().float()
    ours = copy.deepcopy(plain).bfloat16()
    hidden, shares = torch.randn(333, 128).cuda().bfloat16(), torch.rand(333, 2).cuda().bfloat16()
    chosen = torch.tensor([1, 2, 4, 6]).cuda()[torch.rand(333, 4).topk(2).indices]
    [torch.full_like(parameter, torch.nan) for parameter in ours.parameters()]  # for the allocator to hand out again
    apply_experts(ours, hidden, chosen, shares).float().square().sum().backward()
    plain(hidden.float(), chosen, shares.float()).square().sum().backward()
    found = ({name: value.grad.float() for name, value in part.named_parameters()} for part in (ours, plain))
    assert_same_gradients(*found, tolerance=2e-2)


@pytest.mark.parametrize("family", ["mixtral", "qwen3_moe", "gpt_oss"])
def test_an_export_has_the_published_layout_and_loads_again(tmp_path, family):
    saved_model(tmp_path / "model", family)
    record = run_on_rows(tmp_path, "optim.lr=1e-2", f"export_dir={tmp_path / 'tuned'}")
    names = stored(tmp_path / "tuned").keys()
    assert names == stored(tmp_path / "model").keys()
    assert any(".experts.7." in name for name in names) == (family != "gpt_oss")
    reloaded = AutoModelForCausalLM.from_pretrained(tmp_path / "tuned")
    assert record.eval_losses[-1] < 0.97 * record.eval_losses[0]
    assert plain_loss(reloaded, uneven_batch(0)).item() == pytest.approx(record.eval_losses[-1], rel=2e-6)


def test_a_model_trained_with_an_added_router_loss_can_generate(tmp_path):
    saved_model(tmp_path / "model", "mixtral", output_router_logits=False)
    run_on_rows(tmp_path, "model.router_loss=0.1", f"export_dir={tmp_path / 'tuned'}")
    exported, prompt = AutoModelForCausalLM.from_pretrained(tmp_path / "tuned"), torch.tensor([[0, 5, 6]])
    assert exported.generate(prompt, attention_mask=prompt.sign(), min_new_tokens=3, max_new_tokens=3).shape == (1, 6)


@pytest.mark.parametrize("missing", ["3.w1", "3.w2"])
def test_a_missing_expert_is_named_before_loading(tmp_path, missing):
    saved_model(tmp_path, "mixtral")
    tensors = stored(tmp_path)
    del tensors[f"model.layers.2.block_sparse_moe.experts.{missing}.weight"]
    save_file(tensors, tmp_path / "model.safetensors")
    with pytest.raises(InputError, match=r"layers\.2\.block_sparse_moe\.experts"):
        cpu_engine(tmp_path)


def test_mxfp4_experts_load_as_transformers_unpacks_them_and_export_either_way(tmp_path):
    folder = tmp_path / "model"
    saved_model(folder, "gpt_oss")
    tensors, unpacked = stored(folder), {}
    for name in [name for name in tensors if name.endswith(("gate_up_proj", "down_proj"))]:
        experts, inputs, outputs = tensors.pop(name).shape
        blocks = tensors[f"{name}_blocks"] = torch.randint(256, (experts, outputs, inputs // 32, 16), dtype=torch.uint8)
        scales = tensors[f"{name}_scales"] = torch.randint(118, 123, blocks.shape[:3], dtype=torch.uint8)
        unpacked[name] = convert_moe_packed_tensors(blocks, scales, dtype=torch.float32)
    save_file(tensors, folder / "model.safetensors")
    config = json.loads((folder / "config.json").read_text())
    (folder / "config.json").write_text(json.dumps({**config, "quantization_config": {"quant_method": "mxfp4"}}))

    run_on_rows(tmp_path, "optim.lr=0", f"export_dir={tmp_path / 'wide'}")
    wide = AutoModelForCausalLM.from_pretrained(tmp_path / "wide").state_dict()
    run_on_rows(tmp_path, "optim.lr=0", f"export_dir={tmp_path / 'narrow'}", "export_mxfp4=true")
    assert stored(tmp_path / "narrow").keys() == tensors.keys()
    assert json.loads((tmp_path / "narrow/config.json").read_text())["quantization_config"]["quant_method"] == "mxfp4"
    with cpu_engine(tmp_path / "narrow") as engine:
        narrow = dict(engine.named_weights())
    assert len(unpacked) == 10
    for name, weights in unpacked.items():
        assert torch.equal(wide[name], weights)
        assert torch.equal(narrow[name], weights)


def test_mxfp4_rounds_to_the_nearest_value():
    weights = torch.tensor([6.0, -2.4, 0.2, 0.3, -5.1, 1.3, 0, 3.4] * 4).view(1, 32, 1) / 8
    assert (mxfp4.unpack(*mxfp4.pack(weights)).flatten()[:8] * 8).tolist() == [6, -2, 0, 0.5, -6, 1.5, 0, 3]
    assert not mxfp4.unpack(*mxfp4.pack(0 * weights)).any()


def test_flops_count_only_the_chosen_experts():
    def flops(**changes):
        return FlopCounter(Decoder(small_config("mixtral", **changes), torch.float32)).count(Batch([[1] * 10]))

    assert flops(num_local_experts=16) - flops() == 6 * 10 * 5 * 8 * 32  # the router alone grows
    assert flops(num_experts_per_tok=3) - flops() == 6 * 10 * 5 * 3 * 32 * 48
