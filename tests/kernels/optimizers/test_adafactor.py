"""Adafactor against `torch.optim.Adafactor`."""

import pytest
import torch

from megatrain import Settings
from megatrain.kernels.optimizers.arguments import Step
from megatrain.model.seeds import seed_at
from megatrain.optim import adafactor
from megatrain.optim.adafactor import Adafactor
from megatrain.optim.formats import layout_for
from megatrain.state.unit_state import UnitState
from tests.kernels.optimizers.test_adamw import DEVICES
from tests.reference import PlainTrainer, cpu_engine, saved_model, uneven_batch


def tensor_state(master, dtype, device, **choices):
    layout = layout_for(Settings(batch_size=1, seq_len=2, optimizer="adafactor", **choices), dtype)
    state = UnitState.allocate(master.numel(), layout, torch.device(device), resident=True)
    state.set_master(master.flatten().to(device))
    shapes = Adafactor().statistics(master.shape)
    state.statistics[0] = {name: torch.zeros(shape, device=device) for name, shape in shapes.items()}
    return state


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize("dtype", ["fp32", "bf16"])
@pytest.mark.parametrize("block", [50, 700, None])  # with None, a GPU runs its own kernels
@pytest.mark.parametrize("shape", [(90,), (30, 70), (5, 12, 20), (1, 64)])
def test_the_rule_equals_torchs_in_blocks_of_any_size(monkeypatch, shape, block, dtype, device):
    if block:
        monkeypatch.setattr(adafactor, "WHOLE_TENSOR_BLOCK", block)
        monkeypatch.setattr(adafactor, "has_triton", lambda: False)
    torch.manual_seed(0)
    parameter = torch.nn.Parameter(torch.randn(shape) * (len(shape) > 1))
    state = tensor_state(parameter.detach(), dtype, device)
    theirs = torch.optim.Adafactor([parameter], lr=0.4, weight_decay=0.1)
    for step in range(1, 11):
        gradient = (torch.randn(shape) * torch.rand(shape[-1]) * 3.0 ** -(step % 4)).to(state.weights.dtype)
        parameter.grad, state.gradient = gradient.float() / 2, gradient.flatten().to(device)
        theirs.step()
        Adafactor().update(state, 0, parameter.numel(), Step(step, 0.4, 0.1, 0.5, 0))
    torch.testing.assert_close(state.master().view(shape), parameter.detach(), rtol=1e-5, atol=1e-6)


@pytest.mark.gpu
@pytest.mark.parametrize("shape", [(300,), (3, 130, 272), (400, 1, 4)])
def test_the_gpus_kernels_equal_the_cpus_over_many_tiles_and_round_the_gradient(shape):
    torch.manual_seed(0)
    start, gradients = torch.randn(shape), (torch.randn(3, *shape) * torch.rand(*shape[:-1], 1)).flatten(1)
    moves = []
    for place, dtype in (("cpu", torch.float32), ("cuda", torch.float32), ("cuda", torch.bfloat16)):
        state = tensor_state(start, "bf16", place)
        for step, gradient in enumerate(gradients, 1):
            state.gradient = gradient.to(place, dtype)
            Adafactor().update(state, 0, start.numel(), Step(step, 0.4, 0.1, 0.5, 0))
        moves.append(state.master() - start.flatten())
    torch.testing.assert_close(moves[1], moves[0], rtol=1e-5, atol=1e-5)
    assert torch.equal(moves[1], moves[2])


@pytest.mark.parametrize("family", ["llama", "qwen2", "mixtral"])
def test_training_equals_plain_transformers_with_torchs(tmp_path, family):
    plain = PlainTrainer(saved_model(tmp_path, family), lr=0, weight_decay=0.1, clip=0.3)
    groups = [{key: group[key] for key in ("params", "weight_decay")} for group in plain.optimizer.param_groups]
    plain.optimizer = torch.optim.Adafactor(groups, lr=1e-2)
    with cpu_engine(tmp_path, name="adafactor", lr=1e-2, weight_decay=0.1, clip=0.3, placement="host") as engine:
        start = dict(engine.named_weights())
        for step in range(5):
            assert engine.step(uneven_batch(step)).loss == pytest.approx(plain.step(uneven_batch(step))[0], rel=1e-5)
        for name, weight in engine.named_weights():
            assert (weight - plain.model.get_parameter(name)).norm() <= 2e-3 * (weight - start[name]).norm(), name


@pytest.mark.parametrize("device", DEVICES)
def test_bf16_weights_keep_small_updates_in_the_mean(device):
    state = tensor_state(torch.ones(100, 100), "bf16", device, weights="bf16")
    for step in range(1, 101):
        state.gradient = torch.ones_like(state.weights)
        Adafactor().update(state, 0, 10_000, Step(step, 1e-4, 0, 1, seed_at(0, step)))
    assert state.master().mean() == pytest.approx(0.9999**100, abs=3e-4)
