"""Round trips through the kept layers. test_exactness.py also holds them to plain transformers."""

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from megatrain import Batch
from megatrain.engine.passes import Passes
from tests.engine.test_exactness import force_policy
from tests.reference import ROWS, WIDTH, cpu_engine, small_config, uneven_batch, whole_state


@settings(max_examples=15)
@given(
    tied=st.booleans(),
    resident=st.integers(0, 7),
    trip_size=st.integers(2, 4),
    choices=st.fixed_dictionaries(
        {
            "kept_layers": st.integers(1, 5),
            "wave_size": st.sampled_from([5, 6]),
            "weight_slots": st.integers(1, 2),
            "pack": st.booleans(),
        }
    ),
)
def test_round_trips_give_the_same_bits_as_none(tied, resident, trip_size, choices):
    def trained(trip_size):
        config = small_config(tie_word_embeddings=tied, attention_dropout=0 if choices["pack"] else 0.2)
        with cpu_engine(config, dtype="bf16", lr=1e-3, micro_batch_size=2, trip_size=trip_size, **choices) as engine:
            assert engine.describe()["trip_size"] == (trip_size or 0)
            return [engine.step(uneven_batch(step)) for step in range(2)], whole_state(engine)

    with pytest.MonkeyPatch.context() as patch:
        force_policy(patch, resident_units=resident)
        (results, state), (whole_results, whole) = trained(trip_size), trained(None)
    assert results == whole_results
    assert torch.equal(state, whole)


@pytest.mark.parametrize(("width", "trip_size", "most_rows"), [(WIDTH, None, 6), (WIDTH, 2, 2), (8, 3, 5)])
def test_only_one_trips_tokens_keep_their_activations(monkeypatch, width, trip_size, most_rows):
    forward_kept, flows, held = Passes.forward_kept, {}, []

    def counting(self, flow, unit):
        forward_kept(self, flow, unit)
        flows[flow.number] = flow
        held.append(sum(len(other.input_ids) * len(other.graphs) for other in flows.values()))

    monkeypatch.setattr(Passes, "forward_kept", counting)
    with cpu_engine(small_config(), micro_batch_size=1, kept_layers=3, trip_size=trip_size) as engine:
        engine.backward(Batch([range(width)] * ROWS))
    assert max(held) == 3 * most_rows


def test_a_step_that_fails_between_two_trips_leaves_no_sum_behind(monkeypatch):
    def fail_in_the_second_trip(self, flow, unit):
        if flow.number == 1:
            raise KeyboardInterrupt
        loss(self, flow, unit)

    loss, batch = Passes.loss, Batch([range(WIDTH)] * ROWS)
    with cpu_engine(small_config(), kept_layers=3, trip_size=2) as engine:
        undisturbed = engine.backward(batch)
        with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
            patch.setattr(Passes, "loss", fail_in_the_second_trip)
            engine.backward(batch)
        assert engine.backward(batch) == undisturbed
