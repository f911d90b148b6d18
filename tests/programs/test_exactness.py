"""In fp32 on the CPU, the engine equals plain transformers with AdamW."""

from dataclasses import replace
from itertools import product

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from megatrain import Batch
from megatrain.model.seeds import reseed
from megatrain.planning.planner import Planner
from megatrain.runtime.prefetch import Prefetcher
from tests.reference import (
    FAMILIES,
    WIDTH,
    PlainTrainer,
    assert_same_gradients,
    assert_trains_like,
    cpu_engine,
    plain_loss,
    saved_model,
    uneven_batch,
)

POLICIES = {
    "every layer": {"checkpoint_interval": 1, "micro_batch_size": 2},
    "every third layer": {"checkpoint_interval": 3, "micro_batch_size": 4},
    "none checkpointed": {"uncheckpointed_layers": 5},
    "some checkpointed": {"uncheckpointed_layers": 2, "checkpoint_interval": 2, "micro_batch_size": 2},
    "depth first": {"uncheckpointed_layers": 4, "depth_first_size": 2},
    "accumulation": {"accumulation_size": 1, "checkpoint_interval": 2, "offloaded_layers": 3},
}
RESIDENT_UNITS = {"host": 0, "part resident": 3, "all resident": 7}


def force_policy(monkeypatch, **changes):
    make_plan = Planner.plan

    def forced(*arguments):
        plan = make_plan(*arguments)
        plan = replace(plan, policy=replace(plan.policy, **changes))
        return replace(plan, disk_bytes=int(plan.policy.uses_disk))  # any number but 0 opens the disk

    monkeypatch.setattr(Planner, "plan", forced)


def combinations():
    """By default every pair of a family, a policy and a placement runs, and for Llama every triple."""
    for (f, family), (p, policy), (r, placement) in product(*map(enumerate, (FAMILIES, POLICIES, RESIDENT_UNITS))):
        is_default = family == "llama" or (f + p) % len(RESIDENT_UNITS) == r
        yield pytest.param(family, policy, placement, marks=[] if is_default else pytest.mark.exhaustive)


@pytest.mark.mostly_slow(7)
@pytest.mark.parametrize(("family", "policy", "placement"), list(combinations()))
def test_losses_gradients_and_weights_equal_plain_training(tmp_path, monkeypatch, family, policy, placement):
    model = saved_model(tmp_path, family)
    force_policy(monkeypatch, resident_units=RESIDENT_UNITS[placement], loss_slice=5)
    with cpu_engine(tmp_path, lr=1e-3, weight_decay=0.5, clip=0.3, **POLICIES[policy]) as engine:
        assert_trains_like(engine, model)


@pytest.mark.slow
@settings(max_examples=30)
@given(
    layers=st.integers(1, 6),
    family=st.sampled_from(["llama", "mixtral"]),
    tied=st.booleans(),
    resident=st.integers(0, 8),
    choices=st.fixed_dictionaries(
        {
            "micro_batch_size": st.integers(1, 6),
            "accumulation_size": st.integers(1, 6),
            "depth_first_size": st.none() | st.integers(1, 6),
            "checkpoint_interval": st.integers(1, 7),
            "uncheckpointed_layers": st.integers(0, 7),
            "offloaded_layers": st.integers(0, 7),
            "pack": st.booleans(),
            "weight_slots": st.integers(1, 2),
            "gradient_slots": st.integers(1, 2),
            "overlap_update": st.booleans(),
            "share_update": st.booleans(),
            "clip": st.sampled_from([0, 0.1, 100]),
        }
    ),
)
def test_any_mix_of_settings_equals_plain_training(tmp_path_factory, layers, family, tied, resident, choices):
    folder = tmp_path_factory.mktemp("model")
    model = saved_model(folder, family, num_hidden_layers=layers, tie_word_embeddings=tied)
    with pytest.MonkeyPatch.context() as monkeypatch:
        force_policy(monkeypatch, resident_units=resident)
        with cpu_engine(folder, lr=1e-3, **choices) as engine:
            assert_trains_like(engine, model, steps=2)


@pytest.mark.parametrize("split", [{}, {"micro_batch_size": 1}, {"accumulation_size": 1}])
def test_every_target_weighs_the_same(tmp_path, split):
    model = saved_model(tmp_path)
    short, long = [5, 6], list(range(10, 20))
    one, nine = (plain_loss(model, Batch([row])).item() for row in (short, long))
    assert abs(one - nine) > 0.05
    with cpu_engine(tmp_path, **split) as engine:
        assert engine.backward(Batch([short, long])).loss == pytest.approx((one + 9 * nine) / 10, rel=1e-6)


@pytest.mark.parametrize("policy", POLICIES)
def test_nothing_reads_a_slot_after_its_unit_has_left(tmp_path, monkeypatch, policy):
    release, spoiled = Prefetcher._release, []

    def release_and_spoil(self, released):
        release(self, released)
        slot = released.slot
        following = next((booking for booking in self._waiting if booking.slot is slot), None)
        if following is None or following.upload:
            spoiled.append(slot._buffer.fill_(torch.nan))

    monkeypatch.setattr(Prefetcher, "_release", release_and_spoil)
    model = saved_model(tmp_path)
    with cpu_engine(tmp_path, placement="host", lr=1e-3, **POLICIES[policy]) as engine:
        assert_trains_like(engine, model)
    assert len(spoiled) >= 30


def test_tied_weights_count_once_in_the_norm(tmp_path):
    _, norm, _ = PlainTrainer(saved_model(tmp_path, tie_word_embeddings=True), lr=0).step(uneven_batch(0))
    model = saved_model(tmp_path, tie_word_embeddings=True)
    with cpu_engine(tmp_path, placement="host", lr=1e-3, clip=norm / 10) as engine:
        assert engine.backward(uneven_batch(0)).grad_norm == pytest.approx(norm, rel=1e-5)
        assert_trains_like(engine, model)


@pytest.mark.parametrize(
    "policy", [{"checkpoint_interval": 1}, {"checkpoint_interval": 3}, {"uncheckpointed_layers": 5}]
)
def test_recomputing_draws_the_same_dropout_masks(tmp_path, policy):
    """The plain model runs once, seeded at the same places, so it cannot draw two different masks."""
    model = saved_model(tmp_path, "gpt2", resid_pdrop=0.3, embd_pdrop=0.3)
    batch = Batch(torch.arange(3 * WIDTH).view(3, WIDTH))
    without_dropout = plain_loss(model.eval(), batch).item()
    for place, module in [(-1, model.train()), *enumerate(model.transformer.h)]:
        module.register_forward_pre_hook(lambda *_, place=place: reseed(torch.device("cpu"), 7, 0, 0, place))
    loss, _, gradients = PlainTrainer(model, lr=0).step(batch)
    assert loss != pytest.approx(without_dropout, rel=1e-4)
    with cpu_engine(tmp_path, placement="host", seed=7, **policy) as engine:
        assert engine.backward(batch).loss == pytest.approx(loss, rel=2e-6)
        assert_same_gradients(dict(engine.named_gradients()), gradients)
        assert engine.backward(batch).loss != pytest.approx(loss, rel=1e-4)  # the next step draws new masks


@pytest.mark.parametrize("placement", ["host", "auto"])
def test_bf16_tracks_plain_mixed_precision(tmp_path, placement):
    plain = PlainTrainer(saved_model(tmp_path), lr=1e-3, autocast=True)
    with cpu_engine(tmp_path, dtype="bf16", placement=placement, lr=1e-3, micro_batch_size=2) as engine:
        pairs = [(engine.step(uneven_batch(step % 2)), plain.step(uneven_batch(step % 2))) for step in range(12)]
    for ours, (loss, norm, _) in pairs:
        assert ours.loss == pytest.approx(loss, rel=1e-2)
        assert ours.grad_norm == pytest.approx(norm, rel=5e-2)
    assert pairs[-1][0].loss < 0.9 * pairs[0][0].loss
