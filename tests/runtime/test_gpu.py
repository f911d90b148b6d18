"""The CUDA path: streams, pinned memory, cuDNN attention and compiled layers."""

import gc
from dataclasses import replace

import numpy as np
import pytest
import torch

from megatrain import Batch, Engine, Settings
from megatrain.runtime.streams import Streams
from tests.command import QUICK, run_in_process
from tests.programs.test_exactness import force_policy
from tests.reference import PlainTrainer, assert_same_gradients, saved_model, small_config, uneven_batch, whole_state

pytestmark = pytest.mark.gpu

WIDE = {"hidden_size": 256, "intermediate_size": 512, "vocab_size": 512, "max_position_embeddings": 256}
DELAY_CYCLES = 100_000_000  # about 50 ms, in which the other streams get several layers ahead


def counting_rows(step):
    """Rows that count in small strides, which a model can learn in a few steps."""
    random = np.random.default_rng(step)
    return Batch((random.integers(64, size=(8, 1)) + random.integers(1, 4, size=(8, 1)) * np.arange(128)) % 64)


@pytest.mark.parametrize(("resident", "compiled"), [(0, True), (4, True), (7, False)])
def test_bf16_tracks_plain_mixed_precision_for_50_steps(tmp_path, monkeypatch, resident, compiled):
    plain = PlainTrainer(saved_model(tmp_path, **WIDE).cuda(), lr=2e-4, autocast=True)
    force_policy(monkeypatch, resident_units=resident, selective_checkpointing=not resident)
    settings = Settings(
        batch_size=8, seq_len=128, lr=2e-4, micro_batch_size=4, uncheckpointed_layers=2, compile=compiled
    )
    settings = replace(settings, share_update=True)
    losses = []
    with Engine(tmp_path, settings) as engine:
        for step in range(50):
            loss, norm, gradients = plain.step(counting_rows(step))
            result = engine.backward(counting_rows(step))
            if step == 0:
                assert_same_gradients(dict(engine.named_gradients()), gradients, tolerance=5e-2)
            engine.update()
            assert result.loss == pytest.approx(loss, rel=1e-2)
            assert result.grad_norm == pytest.approx(norm, rel=5e-2)
            losses.append(result.loss)
    assert losses[-1] < 0.7 * losses[0]


@pytest.mark.parametrize("family", ["qwen2", "gemma2", "gpt2", "gpt_oss"])
def test_fp32_gradients_equal_plain_transformers(tmp_path, family):
    _, _, gradients = PlainTrainer(saved_model(tmp_path, family), lr=0).step(uneven_batch(0))
    with Engine(
        tmp_path, Settings(batch_size=6, seq_len=14, dtype="fp32", placement="host", accumulation_size=2)
    ) as engine:
        engine.backward(uneven_batch(0))
        assert_same_gradients(dict(engine.named_gradients()), gradients)


@pytest.mark.parametrize(
    ("family", "pack", "compiled"), [("qwen2", True, True), ("gpt_oss", False, True), ("mixtral", True, False)]
)
def test_bf16_gradients_with_flash_attention_and_grouped_experts_track_fp32(tmp_path, family, pack, compiled):
    """Every token goes to every expert, since rounding would otherwise change some choices."""
    experts = {} if family == "qwen2" else {"num_local_experts": 4, "num_experts_per_tok": 4}
    kinds = {"layer_types": ["sliding_attention", "full_attention"]} if family != "mixtral" else {}
    model = saved_model(tmp_path, family, num_hidden_layers=2, **experts, **kinds)
    batch = uneven_batch(0, rows=16, width=60)
    loss, _, gradients = PlainTrainer(model, lr=0).step(batch)
    with Engine(
        tmp_path, Settings(batch_size=16, seq_len=60, pack=pack, compile=compiled, uncheckpointed_layers=0)
    ) as engine:
        assert engine.backward(batch).loss == pytest.approx(loss, rel=2e-3)
        assert_same_gradients(dict(engine.named_gradients()), gradients, tolerance=5e-2)


def test_a_stopped_run_resumes_and_exports(tmp_path):
    run = (*QUICK, "train.steps=6", "system.weights=bf16")
    unbroken = run_in_process(*run)
    run_in_process(*run, "train.steps=3", f"checkpoint.dir={tmp_path / 'saves'}")
    resumed = run_in_process(*run, f"checkpoint.dir={tmp_path / 'saves'}", f"export_dir={tmp_path / 'tuned'}")
    assert (resumed.status, resumed.first_step) == ("ok", 3)
    assert resumed.losses == pytest.approx(unbroken.losses[3:], rel=1e-4)
    assert (tmp_path / "tuned/config.json").exists()


def state_after_training(choices, tied):
    settings = Settings(batch_size=4, seq_len=64, placement="host", micro_batch_size=2, lr=1e-3, **choices)
    with Engine(small_config(**WIDE, tie_word_embeddings=tied), settings) as engine:
        for step in range(3):
            engine.step(Batch(np.random.default_rng(step).integers(512, size=(4, 64))))
        return whole_state(engine)


def delay(monkeypatch, stream):
    """Hold one stream back before each of its jobs. An upload's slot holds NaN meanwhile."""
    copy, compute_after = Streams._copy, Streams.compute_after

    def late_copy(self, on, target, source, after, label):
        if on is getattr(self, f"_{stream}"):
            for event in filter(None, after):
                on.wait_event(event)
            with torch.cuda.stream(on):
                if target.is_cuda:
                    target.fill_(torch.nan if target.is_floating_point() else -1)
                torch.cuda._sleep(DELAY_CYCLES)
        return copy(self, on, target, source, after, label)

    def late_compute(self, event):
        compute_after(self, event)
        torch.cuda._sleep(DELAY_CYCLES // 2)  # a slot makes two such calls

    monkeypatch.setattr(Streams, *(("compute_after", late_compute) if stream == "compute" else ("_copy", late_copy)))


@pytest.mark.parametrize("stream", ["uploads", "downloads", "compute"])
@pytest.mark.parametrize(
    ("choices", "tied"),
    [
        ({"checkpoint_interval": 1}, False),
        ({"checkpoint_interval": 2, "uncheckpointed_layers": 2, "accumulation_size": 2}, True),
        ({"checkpoint_interval": 1, "weight_slots": 1, "gradient_slots": 1, "accumulation_size": 2}, False),
        ({"checkpoint_interval": 1, "offloaded_layers": 4}, False),
        ({"uncheckpointed_layers": 4, "depth_first_size": 2}, False),
        ({"uncheckpointed_layers": 2, "share_update": True}, True),
        ({"checkpoint_interval": 1, "update_in_backward": True, "clip": 0, "moments": "int8"}, True),
        ({"checkpoint_interval": 1, "update_in_backward": True, "clip": 0, "optimizer": "adafactor"}, False),
        ({"uncheckpointed_layers": 2, "optimizer": "adafactor"}, True),
    ],
)
def test_delaying_a_stream_changes_nothing(monkeypatch, stream, choices, tied):
    undisturbed = state_after_training(choices, tied)
    delay(monkeypatch, stream)
    assert torch.equal(state_after_training(choices, tied), undisturbed)


@pytest.mark.parametrize("stream", ["uploads", "downloads", "compute"])
def test_the_delays_would_expose_a_missing_wait(monkeypatch, stream):
    undisturbed = state_after_training({"checkpoint_interval": 1}, False)
    if stream == "compute":
        monkeypatch.setattr(Streams, "computed", lambda *_: torch.cuda.Event())  # never recorded, so nothing waits
    else:
        monkeypatch.setattr(Streams, "compute_after", lambda *_: None)
    delay(monkeypatch, stream)
    assert not torch.equal(state_after_training({"checkpoint_interval": 1}, False), undisturbed)


@pytest.mark.parametrize(
    ("shape", "transposed"), [((3,), False), ((4096,), False), ((70, 99), False), ((70, 99), True)]
)
def test_the_kernel_that_adds_a_gradient_gives_pytorchs_bits(shape, transposed):
    from megatrain.kernels.sums import add_into

    gradient = torch.randn(shape, device="cuda", dtype=torch.bfloat16)
    gradient = gradient.T if transposed else gradient
    total = torch.randn(gradient.shape, device="cuda")
    expected = total + gradient
    add_into(total, gradient)
    assert torch.equal(total, expected)


def test_host_state_is_pinned_where_it_lies():
    with Engine(small_config(), Settings(batch_size=2, seq_len=8, placement="host")) as engine:
        assert all(state.weights.is_pinned() and state.gradient.is_pinned() for state in engine._states.values())


def test_memory_grows_with_depth_only_by_the_saved_inputs():
    def peak_bytes(layers):
        config = small_config(**{**WIDE, "hidden_size": 1024, "intermediate_size": 4096}, num_hidden_layers=layers)
        settings = Settings(batch_size=8, seq_len=256, placement="host", checkpoint_interval=1, compile=False)
        batch = Batch(np.arange(8).repeat(256).reshape(8, 256))
        with Engine(config, settings) as engine:
            engine.step(batch)
            gc.collect()
            before = torch.cuda.memory_allocated()
            torch.cuda.reset_peak_memory_stats()
            engine.step(batch)
            peak = torch.cuda.max_memory_allocated()
        gc.collect()
        return before - torch.cuda.memory_allocated(), peak - before

    (held, peak), (deep_held, deep_peak) = peak_bytes(4), peak_bytes(24)
    assert deep_held == pytest.approx(held, rel=0.02)
    assert deep_peak - peak == pytest.approx(20 * 8 * 256 * 1024 * 2, rel=0.05)
