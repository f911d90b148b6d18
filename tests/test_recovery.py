"""What an engine can still do after an error, or with a step that is larger than planned."""

import pytest
import torch

from megatrain import Batch, Settings
from megatrain.optim.adamw import AdamW
from megatrain.optim.workers import Task, Workers
from megatrain.runtime.disk_copies import DiskCopies
from tests.reference import cpu_engine, small_config, uneven_batch, whole_state

IN_BACKWARD = {"update_in_backward": True, "clip": 0, "placement": "host"}


def test_loading_a_state_recovers_from_an_error_in_the_background_update(tmp_path, monkeypatch):
    with cpu_engine(small_config(), placement="host") as engine, cpu_engine(small_config(), placement="host") as whole:
        engine.step(uneven_batch(0))
        engine.save(tmp_path)
        with monkeypatch.context() as broken, pytest.raises(TypeError):
            broken.setattr(AdamW, "update", lambda: None)
            engine.step(uneven_batch(1))
            engine.flush()
        engine.resume(tmp_path)
        engine.step(uneven_batch(1))
        for step in range(2):
            whole.step(uneven_batch(step))
        assert torch.equal(whole_state(engine), whole_state(whole))


def test_an_interrupt_before_any_update_in_backward_leaves_a_state_that_saves(tmp_path):
    def interrupt(_):
        raise KeyboardInterrupt

    with cpu_engine(small_config(), **IN_BACKWARD) as engine:
        engine.step(uneven_batch(0))
        before, engine.watch = whole_state(engine), interrupt
        with pytest.raises(KeyboardInterrupt):
            engine.step(uneven_batch(1))
        assert engine.save(tmp_path).exists()
        assert engine.updates == 1
        assert torch.equal(whole_state(engine), before)


def test_a_step_above_batch_tokens_runs_with_offloading_and_the_update_in_backward():
    batch, states = Batch([list(range(14))] * 6), []
    for planned in ({"batch_tokens": 14, "offloaded_layers": 3, "uncheckpointed_layers": 0}, {}):
        with cpu_engine(small_config(), pack=True, micro_batch_size=1, **IN_BACKWARD, **planned) as engine:
            engine.step(batch)
            states.append(whole_state(engine))
    assert torch.equal(*states)


def test_the_engines_threads_choose_their_ranks_gpu(monkeypatch):
    chosen, device = [], torch.device("cuda", 3)
    monkeypatch.setattr(torch.cuda, "set_device", chosen.append)
    monkeypatch.setattr(torch.cuda, "Stream", lambda _: None)
    monkeypatch.setattr("megatrain.runtime.disk_copies.allocate_host", lambda *_: None)
    workers, copies, task = Workers(1, device=device), DiskCopies(device), Task(0, 1, lambda _: None)
    workers.submit(task)
    task.wait()
    copies._pool.submit(int).result()
    workers.close(), copies.close()
    assert chosen == [device, device]


def test_adafactors_default_rate_follows_the_width():
    assert Settings(batch_size=1, seq_len=2).rate(2880) == 1e-5
    with cpu_engine(small_config(), optimizer="adafactor") as engine:
        losses = [engine.step(uneven_batch(0)).loss for _ in range(10)]
        assert engine.settings.lr == 1 / 32
        assert losses[-1] < losses[0] - 0.1
