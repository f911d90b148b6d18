"""Depth-first order through the uncheckpointed layers. test_exactness.py also holds them to plain transformers."""

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from megatrain import Batch
from megatrain.hardware.lanes import UPLOAD
from megatrain.programs.head import Head
from megatrain.programs.passes import Passes
from tests.programs.test_exactness import force_policy
from tests.reference import ROWS, WIDTH, cpu_engine, small_config, uneven_batch, whole_state


@pytest.mark.slow
@settings(max_examples=15)
@given(
    tied=st.booleans(),
    resident=st.integers(0, 7),
    cached=st.integers(0, 5),
    offloaded=st.integers(0, 4),
    depth_first_size=st.integers(2, 4),
    choices=st.fixed_dictionaries(
        {
            "uncheckpointed_layers": st.integers(1, 5),
            "accumulation_size": st.sampled_from([5, 6]),
            "weight_slots": st.integers(1, 2),
            "pack": st.booleans(),
        }
    ),
)
def test_depth_first_groups_give_the_same_bits_as_none(tied, resident, cached, offloaded, depth_first_size, choices):
    choices["offloaded_layers"] = min(offloaded, 5 - choices["uncheckpointed_layers"])

    def trained(depth_first_size):
        config = small_config(tie_word_embeddings=tied, attention_dropout=0 if choices["pack"] else 0.2)
        with cpu_engine(
            config, dtype="bf16", lr=1e-3, micro_batch_size=2, depth_first_size=depth_first_size, **choices
        ) as engine:
            assert engine.describe()["depth_first_size"] == (depth_first_size or 0)
            return [engine.step(uneven_batch(step)) for step in range(2)], whole_state(engine)

    with pytest.MonkeyPatch.context() as patch:
        force_policy(patch, resident_units=resident)
        whole_results, whole = trained(None)
        force_policy(patch, cached_layers=cached)
        results, state = trained(depth_first_size)
    assert results == whole_results
    assert torch.equal(state, whole)


@pytest.mark.parametrize(("width", "depth_first_size", "most_rows"), [(WIDTH, None, 6), (WIDTH, 2, 2), (8, 3, 5)])
def test_only_one_groups_tokens_keep_their_activations(monkeypatch, width, depth_first_size, most_rows):
    forward_saving, micro_batches, held = Passes.forward_saving, {}, []

    def counting(self, micro, unit):
        forward_saving(self, micro, unit)
        micro_batches[micro.number] = micro
        held.append(sum(len(other.input_ids) * len(other.graphs) for other in micro_batches.values()))

    monkeypatch.setattr(Passes, "forward_saving", counting)
    with cpu_engine(
        small_config(), micro_batch_size=1, uncheckpointed_layers=3, depth_first_size=depth_first_size
    ) as engine:
        engine.backward(Batch([range(width)] * ROWS))
    assert max(held) == 3 * most_rows


def test_cached_layers_are_uploaded_once_a_step(monkeypatch):
    force_policy(monkeypatch, cached_layers=5)
    settings = {"placement": "host", "micro_batch_size": 1, "uncheckpointed_layers": 5, "depth_first_size": 1}
    with cpu_engine(small_config(), **settings) as engine:
        for step in range(2):
            engine.step(uneven_batch(step))
            uploads = [span.name for span in engine.timeline() if span.lane == UPLOAD]
            assert uploads == ["embedding", *(f"layer {layer}" for layer in range(5)), "head"]


def test_a_step_that_fails_between_two_groups_leaves_no_sum_behind(monkeypatch):
    def fail_in_the_second_group(self, micro, unit):
        if micro.number == 1:
            raise KeyboardInterrupt
        loss(self, micro, unit)

    loss, batch = Head.loss, Batch([range(WIDTH)] * ROWS)
    with cpu_engine(small_config(), uncheckpointed_layers=3, depth_first_size=2) as engine:
        undisturbed = engine.backward(batch)
        with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
            patch.setattr(Head, "loss", fail_in_the_second_group)
            engine.backward(batch)
        assert engine.backward(batch) == undisturbed
