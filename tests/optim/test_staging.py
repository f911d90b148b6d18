"""The compute device's share of the update."""

import threading
import time

import pytest
import torch

from megatrain import Engine, Settings
from megatrain.hardware import lanes
from megatrain.kernels.optimizers import adamw_cpu
from megatrain.kernels.optimizers.arguments import Step
from megatrain.optim import optimizer
from megatrain.optim.adamw import AdamW
from megatrain.optim.staging import Staging
from megatrain.state.unit_state import UnitState
from tests.kernels.optimizers.test_adamw import DEVICES, layout
from tests.reference import ROWS, WIDTH, cpu_engine, small_config, uneven_batch, whole_state


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize("moments", ["fp32", "int8"])
@pytest.mark.parametrize("rounded", [False, True])
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_a_staged_update_gives_the_cpu_kernels_bits(dtype, rounded, moments, device):
    device, size = torch.device(device), 2**16
    states = [UnitState.allocate(size, layout(dtype, rounded, moments), device, resident=False) for _ in range(2)]
    staging = Staging(2, size, states[0].layout, AdamW(), device)
    for state, update in zip(states, (AdamW().update, staging.update), strict=True):
        random = torch.Generator().manual_seed(0)
        state.set_master(torch.randn(size, generator=random))
        for step in range(4):
            state.gradient.copy_(torch.randn(size, generator=random) * 0.01**step)
            update(state, 128, size - 256, Step(step + 1, 0.011, 0.1, 0.3, 2**32 - 1000 + step))
    for name, array in states[0].arrays.items():
        assert array.any()
        assert torch.equal(array, states[1].arrays[name]), name


@pytest.mark.parametrize("device", DEVICES)
def test_training_does_not_depend_on_who_takes_which_part(monkeypatch, device):
    def trained(share_update):
        settings = Settings(batch_size=ROWS, seq_len=WIDTH, placement="host", device=device, share_update=share_update)
        with Engine(small_config(), settings) as engine:
            for step in range(3):
                engine.step(uneven_batch(step))
            return whole_state(engine), {span.lane for span in engine.timeline()}

    def after_staging(*given):
        assert has_staged.wait(60)
        time.sleep(0.005)  # leaves the GPU's threads more than their first parts
        update(*given)

    monkeypatch.setattr(optimizer, "CHUNK", 1024)
    alone, lanes_alone = trained(False)
    has_staged, stage, update = threading.Event(), Staging.update, adamw_cpu.update
    monkeypatch.setattr(Staging, "update", lambda *given: has_staged.set() or stage(*given))
    monkeypatch.setattr(adamw_cpu, "update", after_staging)
    shared, lanes_shared = trained(True)
    assert lanes_shared - lanes_alone == {lanes.GPU_UPDATE}
    assert torch.equal(shared, alone)


def test_an_error_in_a_gpu_thread_ends_training(monkeypatch):
    failed, update = threading.Event(), adamw_cpu.update
    monkeypatch.setattr(Staging, "update", lambda *_: failed.set() or 1 / 0)
    monkeypatch.setattr(adamw_cpu, "update", lambda *given: failed.wait(60) and update(*given))
    with cpu_engine(small_config(), placement="host", share_update=True) as engine:
        engine.step(uneven_batch(0))
        with pytest.raises(ZeroDivisionError):
            engine.flush()
