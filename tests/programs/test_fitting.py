"""Measuring layers before the plan is trusted, and going on when the GPU runs out of memory."""

from dataclasses import replace

import pytest
import torch

from megatrain import Batch, DoesNotFit, Engine, MegaTrainError, Settings, SpeedWarning
from megatrain.model.decoder import Decoder
from megatrain.programs import measuring
from megatrain.programs.head import Head
from megatrain.programs.passes import Passes
from megatrain.runtime.compiling import Kernels
from tests.command import QUICK, run_in_process
from tests.model.small import small
from tests.reference import assert_trains_like, cpu_engine, saved_model, small_config, uneven_batch


def limit_memory(monkeypatch, most_rows, at="loss"):
    """That pass runs out of memory for any larger micro-batch. By then, the step is well under way."""
    owner = Head if at == "loss" else Passes
    one_pass = getattr(owner, at)

    def limited(self, micro, unit):
        if len(micro.input_ids) > most_rows and (at == "loss" or unit.layer == 1):
            raise torch.OutOfMemoryError("CUDA out of memory.")
        one_pass(self, micro, unit)

    monkeypatch.setattr(owner, at, limited)


@pytest.mark.parametrize("family", ["llama", "mixtral"])
@pytest.mark.parametrize("placement", ["host", "auto"])
def test_a_step_that_runs_out_of_memory_is_repeated_with_the_same_result(tmp_path, monkeypatch, family, placement):
    model = saved_model(tmp_path, family)
    with cpu_engine(tmp_path, lr=1e-3, placement=placement, uncheckpointed_layers=2) as engine:
        first = engine.plan

        def batches(step):
            if step == 1:  # while the first step's update is still running
                limit_memory(monkeypatch, 2, at="backward")
            return uneven_batch(step)

        with pytest.warns(SpeedWarning, match="ran out of memory"):
            assert_trains_like(engine, model, batches=batches)
        assert (engine.updates, engine.plan.policy.resident_units) == (3, first.policy.resident_units)
        assert engine.plan.device_bytes < first.device_bytes


def test_an_update_in_backward_is_repeated_only_if_it_had_changed_nothing(tmp_path, monkeypatch):
    saved_model(tmp_path)
    settings = {"lr": 1e-3, "clip": 0, "update_in_backward": True, "uncheckpointed_layers": 0}
    with cpu_engine(tmp_path, **settings) as engine:
        expected = [engine.step(uneven_batch(step)).loss for step in range(2)]
    limit_memory(monkeypatch, 2)
    with cpu_engine(tmp_path, **settings) as engine:
        assert [engine.step(uneven_batch(step)).loss for step in range(2)] == pytest.approx(expected, rel=1e-6)
        assert engine.updates == 2 and engine.describe()["retreats"]
        limit_memory(monkeypatch, 0, at="backward")
        with pytest.raises(torch.OutOfMemoryError):
            engine.step(uneven_batch(2))
        with pytest.raises(MegaTrainError, match="failed partway"):
            engine.flush()


def test_what_was_set_by_hand_or_given_is_never_given_up(monkeypatch):
    limit_memory(monkeypatch, 1)
    with cpu_engine(small_config(), micro_batch_size=3) as engine:
        with pytest.raises(torch.OutOfMemoryError):
            engine.step(Batch([range(14)] * 6))
        assert engine.plan.policy.micro_batch_size == 3
    with Engine(small_config(), replace(engine.settings, micro_batch_size=None), plan=engine.plan) as replaying:
        with pytest.raises(torch.OutOfMemoryError):
            replaying.step(Batch([range(14)] * 6))
        assert replaying.plan.policy == engine.plan.policy


def test_a_record_has_the_plan_that_the_run_ended_with(monkeypatch):
    unhindered = run_in_process(*QUICK, "train.dtype=fp32")
    limit_memory(monkeypatch, 1)
    record = run_in_process(*QUICK, "train.dtype=fp32")
    assert record.losses == pytest.approx(unhindered.losses, rel=1e-5)
    assert (unhindered.plan["retreats"], record.plan["micro_batch_size"]) == (0, 1)
    assert record.plan["retreats"] > 0


@pytest.mark.gpu
def test_a_run_goes_on_when_the_gpu_really_runs_out(tmp_path):
    config = small_config(hidden_size=512, intermediate_size=2048, max_position_embeddings=1024)
    settings = Settings(batch_size=32, seq_len=1024, placement="host", compile=False, dtype="fp32", lr=1e-3)
    batch, total_bytes = Batch([[row] * 1024 for row in range(32)]), torch.cuda.mem_get_info()[1]
    with Engine(config, settings) as engine:
        expected = [engine.step(batch).loss for _ in range(3)]
    with Engine(config, settings) as engine:
        losses = [engine.step(batch).loss]
        torch.cuda.empty_cache()
        torch.cuda.set_per_process_memory_fraction(
            (torch.cuda.memory_reserved() + engine.plan.device_bytes / 3) / total_bytes
        )
        try:
            losses += [engine.step(batch).loss for _ in range(2)]
        finally:
            torch.cuda.set_per_process_memory_fraction(1.0)
        assert engine.describe()["retreats"]
    assert losses == pytest.approx(expected, rel=1e-4)


def test_a_measurement_finds_what_autograd_saves():
    decoder = Decoder(small_config(hidden_size=64, intermediate_size=256), torch.float32)
    trial = measuring.Trial(decoder, Kernels(False, None), None, torch.device("cpu"), packed=False, saves=True)
    measured = trial.measure(rows=4, length=32)
    # The MLP's four wide results, at least eight as wide as the hidden state, and at most as many again.
    assert 4 * (4 * 256 + 8 * 64) <= measured.saved_bytes <= 4 * (4 * 256 + 16 * 64)
    assert measured.saved_bytes <= measured.peak_bytes < 2 * measured.saved_bytes


@pytest.mark.parametrize("model_type", ["qwen3_5_text", "nemotron_h", "gemma4_text"])
def test_a_step_takes_no_more_memory_than_the_measured_plan_says(model_type):
    batch = Batch([range(64)] * 16)
    with cpu_engine(small(model_type), batch_size=16, seq_len=64, placement="host", uncheckpointed_layers=0) as engine:
        _, peak = measuring._allocated(engine.device, lambda: engine.backward(batch))
        assert 0.7 < peak / engine.plan.device_bytes <= 1


def test_a_model_that_is_hungrier_than_its_formula_is_refused_before_it_loads(monkeypatch):
    monkeypatch.setattr(measuring, "_allocated", lambda device, work: work() or (10**13, 10**13))
    with cpu_engine(small("llama")) as engine:
        assert engine._work.size.measured is None
    with pytest.raises(DoesNotFit):
        cpu_engine(small("qwen3_5_text"))


def test_a_trial_that_runs_out_of_memory_is_made_smaller(monkeypatch):
    limit_memory(monkeypatch, 2, at="backward")
    with cpu_engine(small("qwen3_5_text")) as engine:
        assert engine._work.size.measured
