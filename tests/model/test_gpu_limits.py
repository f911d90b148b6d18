"""GPUs that are not there, with the limits that CUDA's and PyTorch's sources state for them."""

from types import SimpleNamespace

import pytest
import torch

from megatrain import Unsupported
from megatrain.hardware import devices
from megatrain.kernels.attention.packed import has_flash

GPU = torch.device("cuda", 0)


def pretend(monkeypatch, capability, built_for="", is_integrated=0):
    major, minor = capability
    properties = SimpleNamespace(name="card", major=major, minor=minor, is_integrated=is_integrated)
    monkeypatch.setattr(torch.cuda, "get_device_properties", lambda _: properties)
    monkeypatch.setattr(torch.cuda, "get_device_capability", lambda _: capability)
    monkeypatch.setattr(torch.cuda, "get_arch_list", built_for.split)


@pytest.mark.parametrize(
    ("capability", "enough", "too_little"),
    [
        ((8, 9), "sm_86 sm_90", "sm_75 sm_90"),
        ((12, 0), "sm_80 sm_90 compute_90", "sm_80 sm_90"),
        ((12, 0), "sm_120a", "sm_90a compute_90a compute_100f"),
        ((12, 1), "sm_120", "sm_100 sm_120a"),
    ],
)
def test_a_gpu_needs_code_of_its_generation_or_ptx(monkeypatch, capability, enough, too_little):
    pretend(monkeypatch, capability, enough)
    devices.check_gpu(GPU, torch.bfloat16)
    pretend(monkeypatch, capability, too_little)
    with pytest.raises(Unsupported, match=r"no kernels for the card. Install one for a newer CUDA"):
        devices.check_gpu(GPU, torch.bfloat16)


@pytest.mark.parametrize("capability", [(8, 0), (8, 6), (8, 9), (9, 0), (10, 0), (12, 0), (12, 1)])
def test_the_flash_kernel_is_not_given_heads_that_its_backward_pass_lacks(monkeypatch, capability):
    """See check_requires_grad_and_head_dim_gt192_constraints_on_sm86_89_or_120 in PyTorch's sdp_utils.cpp."""
    pretend(monkeypatch, capability)
    cases = [(192, 0.1), (200, 0), (224, 0), (256, 0), (256, 0.1), (264, 0)]
    is_large = capability in ((8, 0), (9, 0), (10, 0))
    found = [has_flash(GPU, torch.bfloat16, size, None, dropout) for size, dropout in cases]
    assert found == [True, is_large, is_large, True, is_large, False]


@pytest.mark.parametrize(("is_integrated", "gpu_bytes"), [(0, 30), (1, 110)])
def test_a_gpu_that_shares_the_hosts_memory_has_the_hosts_budget(monkeypatch, is_integrated, gpu_bytes):
    pretend(monkeypatch, (12, 1), is_integrated=is_integrated)
    monkeypatch.setattr(torch.cuda, "mem_get_info", lambda _: (30, 128))
    monkeypatch.setattr(devices, "free_host_bytes", lambda: 110)
    found = devices.free_resources(GPU)
    assert (found.host_bytes, found.gpu_bytes, found.is_unified) == (110, gpu_bytes, bool(is_integrated))
