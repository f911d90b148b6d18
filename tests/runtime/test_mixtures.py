"""What makes mixtures of experts fast: one micro-batch without an fp32 sum, and a link that is never idle."""

from dataclasses import replace

import pytest
import torch

from megatrain import Batch, Settings
from megatrain.kernels import grouped, plain
from megatrain.runtime import fp8_products
from tests.planning.test_search import H200, decoder, make_plan
from tests.programs.test_exactness import force_policy
from tests.reference import assert_same_gradients, cpu_engine, small_config

BATCH = Batch(torch.arange(6 * 14).view(6, 14))
IN_BACKWARD = {"clip": 0, "update_in_backward": True}


def gradients_and_sum_bytes(family, **settings):
    with cpu_engine(small_config(family, vocab_size=90), dtype="bf16", **settings) as engine:
        engine.backward(BATCH)
        layer = max(unit.size for unit in engine._decoder.layers)
        return dict(engine.named_gradients()), len(engine._model.gradients._memory) / layer


@pytest.mark.parametrize("family", ["mixtral", "gpt_oss"])
@pytest.mark.parametrize("placement", ["host", "auto"])
def test_one_contribution_needs_no_fp32_sum_and_gives_the_same_gradients(monkeypatch, family, placement):
    narrow, narrow_bytes = gradients_and_sum_bytes(family, placement=placement)
    assert gradients_and_sum_bytes(family, placement=placement, micro_batch_size=3)[1] == 4
    monkeypatch.setattr("megatrain.model.units.Entry.is_grouped", False)
    summed, summed_bytes = gradients_and_sum_bytes(family, placement=placement)
    assert (narrow_bytes, summed_bytes) == (2, 4)
    assert all(torch.equal(narrow[name], summed[name]) for name in summed)


@pytest.mark.parametrize(("settings", "expected"), [(IN_BACKWARD, "RSRSRS"), ({}, "RRRSSS")])
def test_resident_layers_lie_between_streamed_ones_if_no_update_must_be_hidden(monkeypatch, settings, expected):
    force_policy(monkeypatch, resident_units=5)
    with cpu_engine(small_config("mixtral", num_hidden_layers=6), **settings) as engine:
        assert "".join("R" if engine._states[unit].resident else "S" for unit in engine._decoder.layers) == expected


def test_the_plan_gives_the_experts_of_120b_the_whole_batch():
    settings = Settings(batch_size=40, seq_len=1024, optimizer="adafactor", weights="bf16", **IN_BACKWARD)
    policy = make_plan(decoder("120b").size(), settings, replace(H200, host_bytes=130 * 10**9)).policy
    assert (policy.micro_batch_size, policy.checkpoint_interval) == (40, 1)


def test_fp8_experts_are_cast_once_for_a_pass_and_stay_close(monkeypatch):
    monkeypatch.setattr(fp8_products, "check_available", lambda _: None)
    monkeypatch.setattr(fp8_products, "convert", lambda _: None)
    cast, casts = plain.cast_columns, []
    monkeypatch.setattr(grouped.plain, "cast_columns", lambda weights: casts.append(1) or cast(weights))
    config, found = small_config("mixtral", num_local_experts=2, num_hidden_layers=2), []
    for fp8 in (False, True):
        with cpu_engine(config, dtype="bf16", fp8=fp8, micro_batch_size=2, uncheckpointed_layers=2) as engine:
            engine.backward(BATCH)
            found.append(dict(engine.named_gradients()))
    assert len(casts) == 2 * 2 * 2  # layers, stacks and directions, whatever the number of micro-batches
    assert_same_gradients(*found, tolerance=0.15)
