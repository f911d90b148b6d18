"""The AdamW kernels and the split master weights."""

import math

import pytest
import torch
from hypothesis import example, given
from hypothesis import strategies as st

from megatrain import Settings
from megatrain.model.units import Unit, list_entries
from megatrain.optim import optimizer
from megatrain.optim.adamw import AdamW
from megatrain.optim.formats import layout_for
from megatrain.optim.optimizer import Optimizer
from megatrain.state.masters import join_master, split_master
from megatrain.state.unit_state import _GAP_BYTES, UnitState

DEVICES = ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)]


@given(st.lists(st.integers(-(2**31), 2**31 - 1), min_size=1))
@example([0x3F808000, 0x3F818000, 0x7F7FFFFF, 0x7F800000, 0x7FFFFFFF, 0x7F800001, -1, 1, -(2**31)])
def test_splitting_a_master_loses_nothing(patterns):
    master = torch.tensor(patterns, dtype=torch.int32).view(torch.float32)
    weights, remainder = split_master(master)
    joined, number = join_master(weights, remainder), ~master.isnan()
    assert torch.equal(joined.view(torch.int32)[number], master.view(torch.int32)[number])
    assert weights[~number].isnan().all()
    assert joined[~number].isnan().all()
    no_tie = number & (remainder != -0x8000)
    assert torch.equal(weights[no_tie], master.bfloat16()[no_tie])


def layout(dtype, rounded=False, moments="fp32"):
    settings = Settings(batch_size=1, seq_len=2, weights="bf16" if rounded else "fp32", moments=moments)
    return layout_for(settings, "bf16" if dtype == torch.bfloat16 else "fp32")


def linear_unit(dtype, device, rounded=False, **settings):
    unit = Unit("linear", list_entries(torch.nn.Linear(70, 50, device="meta")))
    state = UnitState.allocate(unit.size, layout(dtype, rounded), torch.device(device), resident=device == "cuda")
    return unit, state, Optimizer({unit: state}, AdamW(), Settings(batch_size=1, seq_len=2, **settings), threads=3)


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_kernel_equals_torch_adamw_on_fp32_masters(monkeypatch, dtype, device):
    monkeypatch.setattr(optimizer, "CHUNK", 999)
    torch.manual_seed(0)
    unit, state, ours = linear_unit(dtype, device, weight_decay=0.3, clip=1.0)
    master = torch.randn(unit.size)
    state.set_master(master.to(device))
    weight, bias = (torch.nn.Parameter(view.clone()) for view in unit.views(master))
    theirs = torch.optim.AdamW([{"params": [weight], "weight_decay": 0.3}, {"params": [bias], "weight_decay": 0}], 1e-2)
    for step in range(10):
        gradient = (torch.randn(unit.size) * 10.0 ** (-step)).to(dtype)
        weight.grad, bias.grad = (view.to(torch.float32, copy=True) for view in unit.views(gradient))
        norm = torch.nn.utils.clip_grad_norm_([weight, bias], 1.0).item()
        theirs.step()
        state.gradient = gradient.to(device)
        ours.start(1e-2, norm)
        ours.flush()
    for view, mean, parameter in zip(
        unit.views(state.master()), unit.views(state.arrays["mean"]), (weight, bias), strict=True
    ):
        torch.testing.assert_close(view, parameter.detach(), rtol=2e-6, atol=1e-7)
        torch.testing.assert_close(mean.cpu(), theirs.state[parameter]["exp_avg"], rtol=1e-5, atol=1e-9)
    if dtype == torch.bfloat16:
        assert torch.equal(state.weights.cpu(), split_master(state.master())[0])


@pytest.mark.parametrize("device", DEVICES)
def test_bf16_does_not_swallow_small_updates(device):
    unit, state, adamw = linear_unit(torch.bfloat16, device, weight_decay=0, clip=0)
    state.set_master(torch.ones(unit.size))
    for _ in range(1000):
        state.gradient = torch.ones_like(state.weights)
        adamw.start(1e-5, math.sqrt(unit.size))
        adamw.flush()
    torch.testing.assert_close(state.master(), torch.full((unit.size,), 0.990), rtol=0, atol=3e-5)


def rounded_after_small_updates(dtype, device, steps=1000, **settings):
    unit, state, adamw = linear_unit(dtype, device, rounded=True, weight_decay=0, clip=0, **settings)
    state.set_master(torch.ones(unit.size))
    for _ in range(steps):
        state.gradient = torch.ones_like(state.weights)
        adamw.start(1e-5, math.sqrt(unit.size))
        adamw.flush()
    return state.master()


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_stochastic_rounding_keeps_small_updates_in_the_mean(dtype, device):
    """Each weight falls by 2**-8 a Poisson number of times, with mean 2.56, if its draws are independent."""
    weights = rounded_after_small_updates(dtype, device)
    spread = math.sqrt(2.56) / 256
    assert torch.equal(weights, weights.bfloat16().float())
    assert weights.mean() == pytest.approx(0.990, abs=4 * spread / math.sqrt(len(weights)))
    assert weights.std() == pytest.approx(spread, rel=0.1)


@pytest.mark.parametrize("device", DEVICES)
def test_rounding_depends_on_the_seed_and_not_on_who_updates_what(monkeypatch, device):
    whole = rounded_after_small_updates(torch.bfloat16, "cpu", 100)
    monkeypatch.setattr(optimizer, "CHUNK", 999)
    assert torch.equal(rounded_after_small_updates(torch.bfloat16, device, 100), whole)
    assert not torch.equal(rounded_after_small_updates(torch.bfloat16, device, 100, seed=1), whole)


def test_bf16_weights_take_12_bytes_a_parameter():
    states = (
        UnitState.allocate(size, layout(torch.bfloat16, True), torch.device("cpu"), False) for size in (1024, 2048)
    )
    small, large = (state.weights.untyped_storage().nbytes() for state in states)
    assert large - small == 12 * 1024
    assert small == 12 * 1024 + 4 * _GAP_BYTES


def test_no_two_arrays_of_a_unit_start_at_the_same_place_in_a_page():
    state = UnitState.allocate(2**16, layout(torch.bfloat16), torch.device("cpu"), resident=False)
    arrays = state.arrays.values()
    assert len({array.data_ptr() % 4096 for array in arrays}) == 5
    assert not any(array.data_ptr() % 256 for array in arrays)


def test_denormal_moments_are_flushed_to_zero():
    _, state, adamw = linear_unit(torch.bfloat16, "cpu")
    state.arrays["mean"].fill_(1.2e-38)
    adamw.start(1e-5, 0.0)
    adamw.flush()
    assert not ((state.arrays["mean"] != 0) & (state.arrays["mean"].abs() < torch.finfo(torch.float32).tiny)).any()
