"""fp8 products. Without a GPU that has them, plain PyTorch stands in for the card's kernels."""

from functools import partial

import pytest
import torch

from megatrain import Batch, Engine, Settings, Unsupported
from megatrain.kernels import fp8_linear
from megatrain.runtime import fp8_products
from tests.command import QUICK, run_in_process
from tests.reference import (
    ROWS,
    WIDTH,
    cpu_engine,
    plain_loss,
    saved_model,
    small_config,
    uneven_batch,
    whole_state,
)

DEVICES = ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)]


@pytest.fixture
def fp8_engine(monkeypatch):
    def start(model, device="cpu", **settings):
        if device == "cpu":
            monkeypatch.setattr(fp8_products, "check_available", lambda _: None)
        common = {"batch_size": ROWS, "seq_len": WIDTH, "dtype": "bf16", "lr": 1e-2, "fp8": True}
        return Engine(model, Settings(**common | settings, device=device))

    return start


def gradient_of(engine, batch):
    with engine:
        return engine.backward(batch).loss, torch.cat([part.flatten() for _, part in sorted(engine.named_gradients())])


def rounded(values, scales):
    return (values.float() * scales.reciprocal()).to(torch.float8_e4m3fn).float() * scales


def rounded_by_token(values):
    return rounded(values, (values.float().abs().amax(-1, keepdim=True) / 448).clamp(min=1e-30).log2().ceil().exp2())


class Rounding(torch.autograd.Function):
    """The recipe, as products in fp32 of operands that were rounded to fp8."""

    @staticmethod
    def forward(context, rows, weight):
        context.rows, context.weight = rounded_by_token(rows), rounded(weight, weight.float().abs().max() / 448)
        return (context.rows @ context.weight.T).bfloat16()

    @staticmethod
    def backward(context, gradient):
        gradient = rounded_by_token(gradient)
        return gradient @ context.weight, gradient.flatten(0, -2).T @ context.rows.flatten(0, -2)


def plain_gradient(folder, convert, batch):
    model = saved_model(folder).bfloat16()
    model.set_attn_implementation("sdpa")
    model.model.rotary_emb = type(model.model.rotary_emb)(model.config)  # its table stays in fp32
    convert(model.model.layers)
    (loss := plain_loss(model, batch)).backward()
    return loss.item(), torch.cat([part.grad.flatten().float() for _, part in sorted(model.named_parameters())])


def test_gradients_are_those_of_the_recipe_on_the_plain_model(tmp_path, fp8_engine):
    def convert(layers):
        for module in layers.modules():
            if type(module) is torch.nn.Linear:
                module.forward = partial(lambda module, rows: Rounding.apply(rows, module.weight), module)

    batch = uneven_batch(0, rows=1)
    loss, theirs = plain_gradient(tmp_path, convert, batch)
    our_loss, ours = gradient_of(fp8_engine(tmp_path), batch)
    _, exact = gradient_of(fp8_engine(tmp_path, fp8=False), batch)
    assert our_loss == pytest.approx(loss, rel=1e-5)
    assert (ours - theirs).norm() < 0.02 * theirs.norm() < 0.4 * (exact - theirs).norm()


def test_gradients_are_about_as_close_to_bf16_as_torchaos(tmp_path, fp8_engine):
    """On full rows, since padding counts in torchao's scales."""
    float8, batch = pytest.importorskip("torchao.float8"), uneven_batch(0, rows=1)
    convert = partial(float8.convert_to_float8_training, config=float8.Float8LinearConfig(pad_inner_dim=True))
    _, theirs = plain_gradient(tmp_path, convert, batch)
    _, ours = gradient_of(fp8_engine(tmp_path), batch)
    _, exact = gradient_of(fp8_engine(tmp_path, fp8=False), batch)
    assert 0.01 * exact.norm() < (ours - exact).norm() < 1.1 * (theirs - exact).norm()


def test_the_result_does_not_depend_on_how_the_batch_is_divided(fp8_engine):
    (loss, whole), (divided_loss, divided) = (
        gradient_of(fp8_engine(small_config(), micro_batch_size=rows), uneven_batch(0)) for rows in (ROWS, 1)
    )
    assert divided_loss == pytest.approx(loss, rel=1e-4)
    assert (divided - whole).norm() < 0.02 * whole.norm()


@pytest.mark.parametrize(("depth_first_size", "passes"), [(None, 1), (2, -(-ROWS // 2))])
def test_a_weight_is_cast_once_for_each_pass_and_gets_a_new_scale_in_each_step(
    fp8_engine, monkeypatch, depth_first_size, passes
):
    casts, scales, cast, scale_of = [], [], fp8_linear._cast, fp8_linear._scale_of
    monkeypatch.setattr(fp8_linear, "_cast", lambda matrix, *rest: casts.append(matrix.dtype) or cast(matrix, *rest))
    monkeypatch.setattr(fp8_linear, "_scale_of", lambda weight: scales.append(1) or scale_of(weight))
    choices = {"micro_batch_size": 1, "uncheckpointed_layers": 2, "depth_first_size": depth_first_size}
    with fp8_engine(small_config(num_hidden_layers=2), **choices) as engine:
        for step in range(2):
            engine.step(Batch([[step + 1] * WIDTH] * ROWS))
    assert len(scales) == 2 * 2 * 7  # steps, layers and matrices
    assert casts.count(torch.bfloat16) == len(scales) * 2 * passes  # forward and backward


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize("family", ["qwen2", "mixtral"])
def test_recomputing_and_resuming_a_packed_run_give_the_same_bits(tmp_path, fp8_engine, family, device):
    config, same = small_config(family), {"device": device, "pack": True, "placement": "host"}
    with (
        fp8_engine(config, uncheckpointed_layers=5, **same) as first,
        fp8_engine(config, checkpoint_interval=2, **same) as second,
    ):
        before = first.step(uneven_batch(0)).loss
        first.save(tmp_path)
        second.resume(tmp_path)
        for engine in (first, second):
            assert engine.step(uneven_batch(0)).loss < before
        assert torch.equal(whole_state(first), whole_state(second))


@pytest.mark.parametrize("device", [pytest.param("cpu", marks=pytest.mark.slow), DEVICES[1]])
def test_compiled_lines_of_any_length_stay_near_bf16(fp8_engine, device):
    config = small_config(num_hidden_layers=2)
    for seed in range(2):
        _, exact = gradient_of(fp8_engine(config, device, fp8=False), uneven_batch(seed))
        _, ours = gradient_of(fp8_engine(config, device, pack=True, compile=True), uneven_batch(seed))
        assert 0.01 < (ours - exact).norm() / exact.norm() < 0.2


def test_routers_experts_and_the_head_stay_in_bf16(fp8_engine):
    sizes = {"num_experts": 16, "moe_intermediate_size": 16, "shared_expert_intermediate_size": 16, "vocab_size": 96}
    with fp8_engine(small_config("qwen2_moe", num_key_value_heads=2, **sizes)) as engine:
        entries = (entry for unit in engine._decoder.units for entry in unit.entries)
        converted = (entry for entry in entries if type(entry.owners[0][0]) is fp8_products.Fp8Linear)
        names = {".".join(entry.names[0].split(".")[-3:-1]) for entry in converted}
    assert names == {f"self_attn.{part}_proj" for part in "qkvo"} | {
        f"shared_expert.{part}_proj" for part in ("gate", "up", "down")
    }


def test_generating_is_in_bf16_and_training_goes_on_in_fp8(fp8_engine):
    config, found = small_config("mixtral", num_hidden_layers=2), []
    for fp8 in (False, True):
        with fp8_engine(config, fp8=fp8) as engine:
            loss = engine.evaluate(uneven_batch(0))
            [reply] = engine.generate([[1, 2, 3]], max_tokens=4, temperature=0)
            assert engine.evaluate(uneven_batch(0)) == loss
            found.append((list(reply.log_probabilities), loss))
    assert found[0][0] == found[1][0]
    assert found[0][1] != found[1][1]


def test_a_device_or_a_model_without_fp8_is_refused(fp8_engine, monkeypatch):
    with pytest.raises(Unsupported, match="not the CPU"):
        cpu_engine(small_config(), fp8=True)
    with monkeypatch.context() as patch:
        patch.setattr(torch.cuda, "get_device_capability", lambda _: (8, 0))
        patch.setattr(torch.cuda, "get_device_name", lambda _: "A100")
        with pytest.raises(Unsupported, match="not the A100"):
            fp8_products.check_available(torch.device("cuda"))
    with pytest.raises(Unsupported, match="this model has none"):
        fp8_engine(small_config("gpt2"))
    record = run_in_process(*QUICK, "system.fp8=true", "train.dtype=bf16")
    assert (record.status, record.plan["fp8"], record.config["system"]["fp8"]) == ("ok", True, True)
