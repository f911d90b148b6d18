"""transformers binds an installed kernel when a model's module is imported. These tests bind one the same way."""

import inspect
import sys
from functools import wraps
from types import SimpleNamespace

import pytest
import torch
from torch._dynamo.utils import counters
from transformers.integrations import hub_kernels
from transformers.models.qwen3_5 import modeling_qwen3_5

from megatrain import SpeedWarning, Unsupported
from megatrain.model import hybrid
from megatrain.model.decoder import Decoder
from megatrain.model.skeleton import with_depth
from tests.model import survey
from tests.model.small import small
from tests.reference import PlainTrainer, assert_same_gradients, cpu_engine, uneven_batch
from tests.runtime.test_compiled import fresh_compiler, full_batch, with_the_real_partitioner  # noqa: F401


def _plain_scan():
    """With the package `kernels` installed, transformers wraps the function in a module."""
    bound = modeling_qwen3_5.torch_chunk_gated_delta_rule
    if isinstance(bound, torch.nn.Module):
        bound = inspect.getclosurevars(type(bound).forward).nonlocals["func"]
    return inspect.unwrap(bound)


PLAIN = _plain_scan()


def install(monkeypatch, kernel):
    ops = SimpleNamespace(gated_delta_rule=SimpleNamespace(chunk_gated_delta_rule=kernel))
    # Newer versions of transformers keep CPU tensors from the kernel by themselves, which would hide our own switch.
    monkeypatch.setattr(hub_kernels, "_PACKAGE_SUPPORTED_DEVICES", {}, raising=False)
    monkeypatch.setitem(sys.modules, "fla", SimpleNamespace(ops=ops) if kernel else None)
    bound = hub_kernels.use_kernel_func_from_hub_with_fallback("chunk_gated_delta_rule", "fla")(PLAIN)
    monkeypatch.setattr(modeling_qwen3_5, "torch_chunk_gated_delta_rule", bound)


def test_without_the_kernels_a_run_says_what_to_install(monkeypatch):
    install(monkeypatch, None)
    with pytest.warns(SpeedWarning, match="Install fla-core"), cpu_engine(small("qwen3_5")) as engine:
        assert engine._work.size.loops


def test_a_gpu_kernel_is_never_handed_other_tensors(monkeypatch):
    def faulting(*_):
        raise SystemError("illegal memory access")

    install(monkeypatch, faulting)
    with pytest.warns(SpeedWarning, match="need a GPU and bf16"), cpu_engine(small("qwen3_5")) as engine:
        assert engine.step(uneven_batch(0)).loss > 0
    assert not Decoder(small("qwen3_5"), torch.bfloat16).size().loops
    with pytest.raises(SystemError):  # so it was bound, and still is for others
        modeling_qwen3_5.torch_chunk_gated_delta_rule(*[torch.ones(1)] * 5)


@pytest.mark.parametrize("change", ["renamed", "ignored"])
def test_a_switch_that_transformers_has_changed_is_noticed(monkeypatch, change):
    hybrid._check_switch.cache_clear()
    if change == "renamed":
        monkeypatch.delattr(hub_kernels, "is_torchdynamo_exporting")
    else:
        monkeypatch.setattr(hub_kernels, "use_kernel_func_from_hub_with_fallback", lambda *_: lambda plain: plain)
    with pytest.raises(Unsupported, match="which MegaTrain relies on"):
        Decoder(small("qwen3_5"), torch.float32)


@pytest.mark.slow
@pytest.mark.usefixtures("with_the_real_partitioner")
def test_layers_compile_around_an_installed_kernel_and_share_their_graphs(monkeypatch):
    """As fla-core's does, the kernel here turns the compiler off."""
    calls = []

    @wraps(PLAIN)
    def kernel(*args, **kwargs):
        calls.append(True)
        return PLAIN(*args, **kwargs)

    install(monkeypatch, torch.compiler.disable(kernel))
    monkeypatch.setattr(hybrid, "_suits_kernels", lambda *_: True)
    graphs, gradients = [], []
    for depth, compiled in ((4, True), (8, True), (8, False)):
        with cpu_engine(with_depth(small("qwen3_5_text"), depth), compile=compiled, uncheckpointed_layers=0) as engine:
            calls.clear()
            engine.backward(full_batch(0))
            assert calls
            gradients.append(dict(engine.named_gradients()))
        graphs.append(counters["stats"]["unique_graphs"])
    assert 0 < graphs[0] == graphs[1]
    assert_same_gradients(*gradients[1:])


@pytest.mark.gpu
@pytest.mark.parametrize("compiled", [False, True])
@pytest.mark.parametrize("model_type", ["qwen3_5", "qwen3_next", "gemma4", "deepseek_v3", "nemotron_h"])
def test_on_a_gpu_in_bf16_gradients_are_close_to_plain_fp32(tmp_path, model_type, compiled):
    """With fla-core installed, its kernels run. Rounding can flip a router's choice, so every expert is taken."""
    sizes = {"linear_key_head_dim": 32, "linear_value_head_dim": 32} if "qwen" in model_type else {}
    sizes |= {"hidden_size_per_layer_input": 32} if model_type == "gemma4" else {}
    routing = {"num_experts_per_tok": 8, "top_k_experts": 8, "topk_group": 2}
    survey.save(small(model_type, **sizes, **routing), tmp_path)
    model = survey.load(tmp_path)
    if model_type == "gemma4":  # it does not scale its attention's scores, which would leave even plain bf16 23% off
        for name, weight in model.named_parameters():
            weight.data /= 8 if "q_norm" in name else 1
        model.save_pretrained(tmp_path)
    with hybrid.suitable_kernels(torch.device("cpu"), torch.float32):
        loss, _, gradients = PlainTrainer(model, lr=0).step(uneven_batch(0))
    with cpu_engine(tmp_path, device="cuda", placement="host", compile=compiled, uncheckpointed_layers=1) as engine:
        assert engine._work.size.measured
        assert engine.backward(uneven_batch(0)).loss == pytest.approx(loss, rel=1e-2)
        assert_same_gradients(dict(engine.named_gradients()), gradients, tolerance=0.1)
