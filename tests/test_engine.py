"""The engine as a library: its guards, its failures and its transfers."""

import gc
import math
import threading
from collections import Counter

import pytest
import torch

from megatrain import Batch, DoesNotFit, InputError, MegaTrainError, Settings
from megatrain.hardware.machine import Resources
from megatrain.kernels.optimizers import adamw_cpu
from megatrain.runtime.streams import Streams
from megatrain.state import unit_state as state
from tests.reference import ROWS, VOCABULARY, WIDTH, cpu_engine, small_config, uneven_batch, whole_state


@pytest.mark.parametrize("placement", ["host", "auto"])
@pytest.mark.parametrize("dtype", ["fp32", "bf16"])
def test_a_step_with_an_infinite_gradient_changes_nothing(placement, dtype):
    def spoil(module, _):
        module.weight.register_hook(lambda gradient: gradient + math.inf)

    with cpu_engine(small_config(), placement=placement, dtype=dtype, uncheckpointed_layers=0) as spoiled:
        assert not spoiled.step(uneven_batch(0)).skipped
        before = whole_state(spoiled)
        with spoiled._decoder.templates[0].mlp.up_proj.register_forward_pre_hook(spoil):
            assert spoiled.step(uneven_batch(1)).skipped
        assert torch.equal(whole_state(spoiled), before)
        spoiled.step(uneven_batch(2))
        with cpu_engine(small_config(), placement=placement, dtype=dtype, uncheckpointed_layers=0) as clean:
            clean.step(uneven_batch(0))
            clean.step(uneven_batch(2))
            assert torch.equal(whole_state(spoiled), whole_state(clean))


def test_an_error_in_an_update_thread_ends_training(monkeypatch):
    monkeypatch.setattr(adamw_cpu, "update", lambda *_: 1 / 0)
    with cpu_engine(small_config(), placement="host") as broken:
        broken.step(uneven_batch(0))
        for call in (lambda: broken.step(uneven_batch(1)), broken.flush):
            with pytest.raises(ZeroDivisionError):
                call()


def test_forward_starts_while_later_units_are_still_being_updated(monkeypatch):
    update, first_layer_ran, waits = adamw_cpu.update, threading.Event(), []
    with cpu_engine(small_config(), placement="host") as overlapped:
        overlapped._decoder.embedding.table = None  # or its rows could queue behind the parts that are held back
        head = overlapped._states[overlapped._decoder.head]

        def held_back(unit_state, *span):
            if unit_state is head:
                waits.append(first_layer_ran.wait(60))
            update(unit_state, *span)

        monkeypatch.setattr(adamw_cpu, "update", held_back)
        overlapped.step(uneven_batch(0))
        overlapped._decoder.templates[0].register_forward_hook(lambda *_: first_layer_ran.set())
        overlapped.backward(uneven_batch(1))
    assert waits == [True, True]


@pytest.mark.parametrize("micro_batch_size", [1, ROWS])
def test_a_layer_is_uploaded_at_most_twice_whatever_the_batch(monkeypatch, micro_batch_size):
    upload, uploads = Streams.upload, Counter()

    def counted(self, target, source, *after, **named):
        uploads[source.data_ptr()] += 1
        return upload(self, target, source, *after, **named)

    monkeypatch.setattr(Streams, "upload", counted)
    with cpu_engine(
        small_config(), placement="host", micro_batch_size=micro_batch_size, uncheckpointed_layers=0
    ) as streamed:
        streamed.step(uneven_batch(0))
    assert list(uploads.values()) == [2, 2, 2, 2, 2, 1, 1]  # the last layer is still in its slot after the head


def test_training_leaves_the_callers_random_state_alone():
    before = torch.get_rng_state()
    with cpu_engine(small_config("gpt2", resid_pdrop=0.5)) as trained, torch.no_grad():
        trained.step(uneven_batch(0))
    assert torch.equal(torch.get_rng_state(), before)


@pytest.mark.slow
def test_a_model_that_does_not_fit_allocates_nothing(monkeypatch):
    monkeypatch.setattr("megatrain.programs.fitting.free_resources", lambda *_: Resources(8 * 2**30, None))
    monkeypatch.setattr(state.UnitState, "__init__", lambda *_: pytest.fail("state was allocated"))
    billion = small_config(hidden_size=2048, intermediate_size=8192, num_hidden_layers=16)
    with pytest.raises(DoesNotFit, match=r"(?s)needs 1\d\.\d GB of host memory, but the budget is 8\.6 GB.*layers=\d"):
        cpu_engine(billion)


@pytest.mark.parametrize(
    ("batch", "message"),
    [
        (Batch([[1, VOCABULARY]]), "Token 97 is outside"),
        (Batch([[1, -1]]), "Token -1 is outside"),
        (Batch([[1, 2]], [[1, 500]]), "Token 500 is outside"),
        (Batch([[1, 2]], [[1, -100]]), "no target"),
        (Batch([]), "no target"),
        (Batch([[1] * (WIDTH + 1)]), "planned for"),
        (Batch([[1, 2]] * (ROWS + 1)), "planned for"),
    ],
)
def test_a_bad_batch_is_refused_and_training_goes_on(batch, message):
    with cpu_engine(small_config()) as guarded:
        with pytest.raises(InputError, match=message):
            guarded.step(batch)
        assert math.isfinite(guarded.step(uneven_batch(0)).loss)


def test_calls_out_of_order_are_refused():
    with cpu_engine(small_config()) as ordered:
        ordered.step(uneven_batch(0))
        with pytest.raises(MegaTrainError, match="call backward first"):
            ordered.update()
    with pytest.raises(MegaTrainError, match="closed"):
        ordered.step(uneven_batch(0))


WRONG_TYPES = [
    ("lr", "1e-4"),
    ("batch_size", 2.5),
    ("seq_len", True),
    ("pack", "false"),
    ("dtype", torch.bfloat16),
]


@pytest.mark.parametrize(
    "wrong",
    [
        {"lr": math.nan},
        {"clip": -1},
        {"placement": "gpu"},
        {"micro_batch_size": 0},
        *({name: value} for name, value in WRONG_TYPES),
    ],
)
def test_an_impossible_setting_is_refused_by_name(wrong):
    with pytest.raises(InputError, match=f"^{next(iter(wrong))} must be"):
        Settings(**{"batch_size": 1, "seq_len": 2, **wrong})


def test_a_step_and_a_reply_leave_no_tensor_to_the_garbage_collector():
    """Until a collection, it would keep GPU memory that the plan has given to the next pass."""
    with cpu_engine(small_config(), placement="host") as engine:
        for debug in (0, gc.DEBUG_SAVEALL):  # the first time, libraries load and compile
            gc.collect()
            gc.set_debug(debug)
            try:
                engine.step(uneven_batch(0))
                engine.generate([[3, 4]], 3)
                gc.collect()
            finally:
                gc.set_debug(0)
    tensors = sum(type(found) in (torch.Tensor, torch.nn.Parameter) for found in gc.garbage)
    gc.garbage.clear()
    assert tensors == 0
