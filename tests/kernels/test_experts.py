"""The experts' function against transformers' own loop over experts."""

import copy
from functools import partial

import pytest
import torch
from torch._dynamo.utils import counters
from transformers import AutoConfig
from transformers.models.gpt_oss.modeling_gpt_oss import GptOssExperts
from transformers.models.nemotron_h.modeling_nemotron_h import NemotronHExperts
from transformers.models.qwen3_moe.modeling_qwen3_moe import Qwen3MoeExperts

from megatrain.kernels.experts import apply_experts
from megatrain.kernels.receiving import receiving

# Gated; transposed, interleaved and with biases; and without a gate.
FAMILIES = {
    "qwen3_moe": (Qwen3MoeExperts, {"num_experts": 8, "moe_intermediate_size": 48}),
    "gpt_oss": (GptOssExperts, {"num_local_experts": 8, "intermediate_size": 48}),
    "nemotron_h": (NemotronHExperts, {"n_routed_experts": 8, "moe_intermediate_size": 48}),
}
DEVICES = ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)]


@pytest.fixture(autouse=True)
def fresh_state():
    torch.manual_seed(0)
    torch._dynamo.reset()
    counters.clear()


def make_experts(family, device, dtype):
    kind, sizes = FAMILIES[family]
    experts = kind(AutoConfig.for_model(family, hidden_size=64, experts_implementation="eager", **sizes))
    for parameter in experts.parameters():
        torch.nn.init.normal_(parameter, std=0.1)
    return experts.to(device, dtype)


def make_inputs(device, dtype, tokens=333):
    """Half of the experts are idle, and the others are chosen unevenly."""
    chosen = torch.tensor([1, 2, 4, 6])[(torch.rand(tokens, 4) * torch.arange(1, 5)).topk(2).indices]
    hidden, shares, gradient = torch.randn(tokens, 64), torch.rand(tokens, 2), torch.randn(tokens, 64)
    return hidden.to(device, dtype), chosen.to(device), shares.to(device, dtype), gradient.to(device, dtype)


def results(function, experts, hidden, chosen, shares, gradient):
    """The output, and the gradients of the inputs and the trained parameters."""
    dtype = experts.down_proj.dtype
    leaves = {
        "hidden": hidden.detach().to(dtype).requires_grad_(),
        "shares": shares.detach().to(dtype).requires_grad_(),
    }
    output = function(experts, leaves["hidden"], chosen, leaves["shares"])
    leaves |= {name: parameter for name, parameter in experts.named_parameters() if parameter.requires_grad}
    gradients = torch.autograd.grad(output, list(leaves.values()), gradient.to(dtype))
    return {"output": output.detach(), **dict(zip(leaves, gradients, strict=True))}


def assert_like_transformers(found, experts, inputs, tolerance):
    expected = results(type(experts).forward, copy.deepcopy(experts).double(), *inputs)
    assert found.keys() == expected.keys()
    for name, value in expected.items():
        assert (found[name] - value).norm() < tolerance * value.norm(), name


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize("family", FAMILIES)
@pytest.mark.parametrize(
    ("dtype", "fp8", "tolerance"),
    [(torch.float32, False, 1e-6), (torch.bfloat16, False, 1e-2), (torch.bfloat16, True, 8e-2)],
)
def test_output_and_gradients_equal_transformers_and_repeat_exactly(device, family, dtype, fp8, tolerance):
    experts, inputs = make_experts(family, device, dtype), make_inputs(device, dtype)
    first, second = (results(partial(apply_experts, fp8=fp8), experts, *inputs) for _ in range(2))
    assert_like_transformers(first, experts, inputs, tolerance)
    torch.testing.assert_close(first, second, rtol=0, atol=0)


@pytest.mark.slow
@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize(("family", "dynamic"), [("qwen3_moe", False), ("gpt_oss", True)])
def test_a_compiled_graph_hands_over_weight_gradients_and_serves_any_number_of_tokens(device, family, dynamic):
    experts = make_experts(family, device, torch.bfloat16)
    backend = "inductor" if device == "cuda" else "aot_eager"
    function = torch.compile(partial(apply_experts, direct=True), dynamic=dynamic, fullgraph=True, backend=backend)
    names = {parameter.data_ptr(): name for name, parameter in experts.named_parameters()}
    sums = {}

    def receive(weights, product):
        product.add_to(sums.setdefault(names[weights.data_ptr()], torch.zeros_like(weights, dtype=torch.float32)))

    for tokens in (333, 90) if dynamic else (333,):
        sums.clear()
        inputs = make_inputs(device, torch.bfloat16, tokens)
        with receiving(receive):
            found = results(function, experts, *inputs)
        assert sums.keys() == {"gate_up_proj", "down_proj"}
        assert not any(any(found[name].stride()) or found[name].any() for name in sums)
        assert_like_transformers(found | sums, experts, inputs, 1e-2)
    assert counters["stats"]["unique_graphs"] == 1


@pytest.mark.parametrize("fp8", [False, True])
def test_frozen_weights_get_no_product(fp8):
    experts, inputs = make_experts("gpt_oss", "cpu", torch.float32), make_inputs("cpu", torch.float32)
    found = results(partial(apply_experts, fp8=fp8, direct=True), experts.requires_grad_(False), *inputs)
    assert_like_transformers(found, experts, inputs, 8e-2 if fp8 else 1e-6)


def test_the_backward_pass_needs_neither_the_down_projection_nor_a_copy_of_the_tokens():
    experts = make_experts("gpt_oss", "cpu", torch.float32)
    hidden, chosen, shares, _ = make_inputs("cpu", torch.float32)
    saved = []
    with torch.autograd.graph.saved_tensors_hooks(lambda tensor: saved.append(tensor) or tensor, lambda tensor: tensor):
        apply_experts(experts, hidden.requires_grad_(), chosen, shares.requires_grad_())
    as_wide_as_tokens = [tensor for tensor in saved if tensor.shape[-1] == 64 and len(tensor) >= len(hidden)]
    assert [tensor.data_ptr() for tensor in as_wide_as_tokens] == [hidden.data_ptr()]


@pytest.mark.gpu
@pytest.mark.parametrize("fp8", [False, True])
def test_the_host_never_waits_for_the_gpu(fp8):
    experts, inputs = make_experts("gpt_oss", "cuda", torch.bfloat16), make_inputs("cuda", torch.bfloat16)
    torch.cuda.set_sync_debug_mode("error")
    try:
        found = results(partial(apply_experts, fp8=fp8), experts, *inputs)
    finally:
        torch.cuda.set_sync_debug_mode("default")
    assert found["down_proj"].any()
