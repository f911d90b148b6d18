"""State that is lent to the compute device between two steps."""

import threading
import weakref
from collections import defaultdict

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from megatrain import Batch, Settings
from megatrain.engine import engine, optimizer
from megatrain.engine.footprint import ModelSize, input_bytes, kept_layer_bytes
from megatrain.engine.gradients import Gradients
from megatrain.engine.loan_plan import EMBEDDING, LENDING_RATES, Loan, plan_loans
from megatrain.engine.plan import Resources, fitting_plan, workload
from megatrain.engine.staging import Staging
from megatrain.engine.state import UnitState
from tests.reference import assert_trains_like, cpu_engine, saved_model, small_config, uneven_batch, whole_state

LENDING = {"placement": "host", "share_update": True, "lr": 1e-3}


def lend(patch, layers):
    """`layers` may change from step to step. A new copy holds nonsense until it is filled."""
    empty_copy = UnitState.empty_copy

    def spoiled_copy(self, device):
        copy = empty_copy(self, device)
        for array in (copy.weights, copy.gradient, *copy.update_arrays()):
            array.fill_(7)
        return copy

    patch.setattr(UnitState, "empty_copy", spoiled_copy)
    patch.setattr(engine, "plan_loans", lambda *_: [Loan(*loan) for loan in layers.items()])


def send_home_only_when_waited_for(patch):
    """So that whatever reads the host's state too soon finds it stale."""
    gates, send_home, wait = defaultdict(threading.Event), Staging.send_home, optimizer.Optimizer.wait
    start, sent = optimizer.Optimizer.start, []

    def opening_wait(self, unit, whole=True):
        if whole and unit in self._returns:
            for earlier in self._returns:  # the helpers take them in order
                gates[self._states[earlier]].set()
                if earlier is unit:
                    break
        return wait(self, unit, whole)

    def closing_start(self, *given):
        for state in self._states.values():
            gates[state].clear()
        start(self, *given)

    def gated_send(self, state, *others):
        assert gates[state].wait(60)
        sent.append(send_home(self, state, *others))

    patch.setattr(optimizer.Optimizer, "wait", opening_wait)
    patch.setattr(optimizer.Optimizer, "start", closing_start)
    patch.setattr(Staging, "send_home", gated_send)
    return sent


@pytest.mark.parametrize("tied", [False, True])
def test_training_with_lent_state_equals_plain_training(tmp_path, monkeypatch, tied):
    model = saved_model(tmp_path, tie_word_embeddings=tied)
    lend(monkeypatch, {EMBEDDING: 2, 0: 3, 1: 3})
    sent = send_home_only_when_waited_for(monkeypatch)
    with cpu_engine(tmp_path, **LENDING, clip=0.3, weight_decay=0.5) as ours:
        assert_trains_like(ours, model, steps=3)
        assert ours.describe()["lent_units"] == 3
    assert len(sent) == 3 * 3


LOANS = st.fixed_dictionaries({}, optional={unit: st.integers(unit + 1, 2) for unit in (EMBEDDING, 0, 1)})


@settings(max_examples=25)
@given(
    calls=st.lists(st.tuples(st.sampled_from(["step"] * 3 + ["evaluate", "backward"]), LOANS), min_size=2, max_size=5),
    tied=st.booleans(),
    choices=st.fixed_dictionaries(
        {
            "dtype": st.sampled_from(["fp32", "bf16"]),
            "weights": st.sampled_from(["fp32", "bf16"]),
            "kept_layers": st.integers(0, 3),
            "weight_slots": st.integers(1, 2),
            "gradient_slots": st.integers(1, 2),
            "overlap_update": st.booleans(),
            "pack": st.booleans(),
        }
    ),
)
def test_any_loans_give_the_same_bits_as_none(calls, tied, choices):
    def trained(lend_state):
        config, results = small_config(num_hidden_layers=3, tie_word_embeddings=tied), []
        with cpu_engine(config, **LENDING, **choices, lend_state=lend_state) as model:
            for number, (call, loans) in enumerate([("step", {EMBEDDING: 1, 0: 2}), *calls]):
                layers.clear()
                layers.update(loans)
                results.append(getattr(model, call)(uneven_batch(number)))
            return results, whole_state(model)

    with pytest.MonkeyPatch.context() as patch:
        lend(patch, layers := {})
        sent = send_home_only_when_waited_for(patch)
        patch.setattr(optimizer, "CHUNK", 5000)
        expected_results, expected_state = trained(lend_state=False)
        assert not sent
        results, state = trained(lend_state=True)
    assert sent
    assert results == expected_results
    assert torch.equal(state, expected_state)


def test_a_table_is_lent_only_once_its_other_rows_are_updated(monkeypatch):
    def trained():
        with cpu_engine(small_config(), **LENDING) as model:
            model.step(uneven_batch(0))
            layers[EMBEDDING] = 3
            model.step(Batch([[5, 6, 7]]))
            return whole_state(model)

    lend(monkeypatch, layers := {})
    expected = trained()
    layers.clear()
    make_task = optimizer._TableUpdate.task

    def held_until_waited_for(self, rank, wanted=None):
        task, asked = make_task(self, rank, wanted), threading.Event()
        work, wait = task.work, task.wait
        task.work = lambda part: (wanted is not None or asked.wait(60)) and work(part)
        task.wait = lambda: asked.set() or wait()
        return task

    monkeypatch.setattr(engine, "usable_cores", lambda: 2)
    monkeypatch.setattr(optimizer._TableUpdate, "task", held_until_waited_for)
    assert torch.equal(trained(), expected)


def test_a_copy_exists_only_from_its_layers_backward_pass_to_its_next_forward_pass(monkeypatch):
    lend(monkeypatch, {EMBEDDING: 1, 0: 3})
    arrays, alive, empty_copy = weakref.WeakSet(), [], UnitState.empty_copy

    def watched(*given):
        arrays.add(copy := empty_copy(*given))
        return copy

    monkeypatch.setattr(UnitState, "empty_copy", watched)
    with cpu_engine(small_config(num_hidden_layers=5), **LENDING, checkpoint_interval=1) as model:
        model.step(uneven_batch(0))
        for layer in model._decoder.templates:
            layer.register_forward_hook(lambda *_: alive.append(len(arrays)))
        model.step(Batch([[5, 6, 7]]))
        assert alive == [2, 2, 1, 1, 0, 0, 1, 1, 2, 2]


def test_a_skipped_step_leaves_lent_state_as_it_was(monkeypatch):
    lend(monkeypatch, {EMBEDDING: 1, 0: 3})
    with cpu_engine(small_config(), **LENDING) as model:
        model.step(uneven_batch(0))
        before, loss = whole_state(model), model.evaluate(uneven_batch(2))
        monkeypatch.setattr(Gradients, "norm", lambda _: torch.inf)
        assert model.step(uneven_batch(1)).skipped
        assert model.evaluate(uneven_batch(2)) == loss
        assert torch.equal(whole_state(model), before)


def planned(rows, depth=12, tied=False, gpu_gb=84, tokens=None, **choices):
    """At the width of 14B."""
    layer, table = 275_268_608, 778_567_680
    size = ModelSize(table, (layer,) * depth, None if tied else table, 5120, 152064, 89600, 0, None, (), 5120, 1024)
    chosen = Settings(batch_size=rows, seq_len=1024, **{"placement": "host", **choices})
    work, plan = workload(size, chosen, has_gpu=True), fitting_plan(size, chosen, Resources(10**12, gpu_gb * 10**9))
    return work, plan and plan.policy, plan and plan_loans(work, plan.policy, tokens or rows * 1024, LENDING_RATES)


@pytest.mark.parametrize(
    ("case", "units"),
    [
        ({"rows": 96}, [EMBEDDING, 0]),  # the forward pass hides the rest
        ({"rows": 16}, [0, 1]),  # the link has time for no more, and the embedding would save little
        ({"rows": 96, "tokens": 4000}, []),
        ({"rows": 96, "share_update": False}, []),
        ({"rows": 96, "wave_size": 48}, []),
        ({"rows": 96, "placement": "auto"}, []),
    ],
)
def test_what_is_lent_follows_what_limits_the_step(case, units):
    assert [loan.unit for loan in planned(**case)[2]] == units


@given(
    rows=st.integers(8, 128),
    depth=st.integers(1, 48),
    tied=st.booleans(),
    gpu_gb=st.integers(40, 150),
    placement=st.sampled_from(["host", "auto"]),
)
@settings(max_examples=40)
def test_loans_take_only_memory_that_later_layers_have_left(rows, depth, tied, gpu_gb, placement):
    work, policy, loans = planned(rows, depth, tied, gpu_gb, placement=placement)
    for unit, layer in loans or []:
        kept = min(policy.kept_layers, depth - 1 - layer)
        freed = kept * kept_layer_bytes(work, policy) + (depth - 1 - layer - kept) * input_bytes(work, policy)
        sizes = [*work.size.layers, work.size.embedding]
        assert unit < layer
        assert 14 * sum(sizes[loan.unit] for loan in loans if loan.layer >= layer) <= freed
        assert policy.resident_units <= (0 if unit == EMBEDDING else unit + 2 - tied)
