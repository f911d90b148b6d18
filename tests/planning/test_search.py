from dataclasses import replace
from functools import cache

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from transformers import AutoConfig

from megatrain import DoesNotFit, Settings
from megatrain.hardware.machine import Resources
from megatrain.model.decoder import Decoder
from megatrain.optim.formats import layout_for
from megatrain.planning.memory import idle_device_bytes
from megatrain.planning.planner import Planner
from tests.command import composed

H100, H200 = Resources(131 * 10**9, 84 * 10**9), Resources(131 * 10**9, 149 * 10**9)
REFERENCE = Settings(batch_size=96, seq_len=1024)


def planner(size, resources):
    return Planner(size, resources, layout_for)


def make_plan(size, settings, resources):
    return planner(size, resources).plan(settings)


@cache
def decoder(name):
    return Decoder(AutoConfig.for_model(**composed(f"model={name}").model.shape), torch.bfloat16, 1024)


@pytest.mark.parametrize(
    ("name", "parameters"),
    [
        ("0.5b", 494_032_768),
        ("3b", 3_085_938_688),
        ("7b", 7_615_616_512),
        ("14b", 14_770_033_664),
        ("32b", 32_763_876_352),
        ("72b", 72_706_203_648),
        ("120b", 116_829_156_672),
    ],
)
def test_shapes_have_the_published_parameter_counts(name, parameters):
    assert decoder(name).parameters == parameters


@pytest.mark.slow
def test_a_plan_leaves_room_for_the_weights_and_the_cache_of_generating():
    settings = Settings(batch_size=256, seq_len=537, weights="bf16", moments="int8")
    found = planner(decoder("32b").size(), H200)

    def left_bytes(settings):
        policy, work = found.plan(settings).policy, found.workload(settings)
        return H200.gpu_bytes - idle_device_bytes(work, policy) - 2 * work.size.streamed(policy.resident_units)[0]

    cache_bytes = 256 * 537 * 64 * 2 * 1024 * 2
    assert left_bytes(settings) < 1.1 * cache_bytes < left_bytes(replace(settings, cache_tokens=256 * 537))


def test_where_generating_streams_the_weights_resident_state_leaves_its_room_to_the_keys():
    settings = Settings(batch_size=16, seq_len=1024)
    found = planner(decoder("32b").size(), Resources(600 * 10**9, 48 * 10**9))
    plain, sampling = (found.plan(replace(settings, cache_tokens=tokens)).policy for tokens in (0, 16 * 1024))
    assert sampling.resident_units < plain.resident_units


def test_adapters_on_a_small_card_get_micro_batches_that_python_can_keep_up_with():
    """Frozen weights have no sum to which each micro-batch adds, so no other cost keeps these from being tiny."""
    settings = Settings(batch_size=16, seq_len=1024, lora_rank=16, gpu_gb=12)
    size = Decoder.of(decoder("3b").config, torch.bfloat16, settings).size()
    assert make_plan(size, settings, H100).policy.micro_batch_size >= 4


def test_14b_fits_an_h200_only_by_keeping_state_on_it():
    size = decoder("14b").size()
    policy = make_plan(size, REFERENCE, H200).policy
    assert policy.resident_units > 0
    assert (policy.accumulation_size, policy.checkpoint_interval) == (96, 1)
    with pytest.raises(DoesNotFit, match="fit with placement=auto, or with layers="):
        make_plan(size, replace(REFERENCE, placement="host"), H200)


@pytest.mark.slow
def test_bf16_weights_are_suggested_when_masters_do_not_fit_and_never_chosen():
    size = decoder("14b").size()
    with pytest.raises(DoesNotFit) as refusal:
        make_plan(size, REFERENCE, H100)
    assert {"weights": "bf16"} in refusal.value.remedies
    assert make_plan(size, replace(REFERENCE, weights="bf16"), H100).policy.resident_units > 0


def test_a_small_card_keeps_activations_on_the_host():
    settings = replace(REFERENCE, placement="host", fold=2, gpu_gb=24)
    plan = make_plan(decoder("14b").size(), settings, H100)
    assert plan.device_bytes <= 24e9
    assert plan.policy.offloaded_layers > 30
    assert plan.policy.accumulation_size == 96


def test_depth_adds_only_saved_inputs_on_the_gpu_and_nothing_on_a_folded_host():
    size, settings = decoder("32b").size(), replace(REFERENCE, placement="host", fold=2, checkpoint_interval=1)
    shallow, deep = (make_plan(replace(size, layers=size.layers[:depth]), settings, H200) for depth in (8, 64))
    assert deep.host_bytes == shallow.host_bytes
    assert deep.device_bytes - shallow.device_bytes == pytest.approx(56 * 96 * 1024 * 5120 * 2, rel=0.05)


def test_host_placement_takes_14_bytes_a_parameter_and_keeps_nothing_on_the_gpu():
    plan = make_plan(decoder("7b").size(), replace(REFERENCE, placement="host"), H100)
    assert plan.policy.resident_units == 0
    assert 14 < plan.host_bytes / decoder("7b").parameters < 15


def test_spare_memory_is_spent_on_recomputing_less():
    settings = replace(REFERENCE, placement="host", batch_size=8)
    assert make_plan(decoder("7b").size(), settings, H200).policy.uncheckpointed_layers == 28


@pytest.mark.slow
def test_depth_first_groups_keep_more_layers_but_only_with_weights_on_the_gpu():
    size = decoder("3b").size()
    planned, whole, on_host, by_hand = (
        make_plan(size, replace(REFERENCE, **changes), H100).policy
        for changes in (
            {},
            {"depth_first_size": 96},
            {"placement": "host"},
            {"placement": "host", "depth_first_size": 48},
        )
    )
    assert (planned.uncheckpointed_layers, planned.depth_first_size) == (36, planned.micro_batch_size)
    assert whole.uncheckpointed_layers < 12
    assert whole.depth_first_size == 0
    assert on_host.cached_layers == on_host.uncheckpointed_layers > whole.uncheckpointed_layers
    assert by_hand.depth_first_size == 48


@pytest.mark.slow
def test_checkpoints_are_offloaded_to_make_room_for_cached_layers_unless_that_is_turned_off():
    planned, without = (
        make_plan(decoder("7b").size(), replace(REFERENCE, offloaded_layers=layers), H100).policy
        for layers in (None, 0)
    )
    assert planned.cached_layers == planned.uncheckpointed_layers > without.uncheckpointed_layers
    assert 0 == without.offloaded_layers < planned.offloaded_layers <= 28 - planned.uncheckpointed_layers


def test_depth_first_groups_do_not_repay_the_forward_pass_that_a_router_loss_would_add():
    size = replace(decoder("3b").size(), router_loss=True)
    assert make_plan(size, REFERENCE, H100).policy.depth_first_size == 0


@given(
    name=st.sampled_from(["3b", "7b", "14b"]),
    host_gb=st.integers(8, 300),
    gpu_gb=st.integers(4, 150),
    settings=st.builds(
        Settings,
        batch_size=st.integers(1, 200),
        seq_len=st.sampled_from([100, 1024, 32768]),
        placement=st.sampled_from(["auto", "host"]),
        micro_batch_size=st.none() | st.integers(1, 64),
        depth_first_size=st.none() | st.integers(1, 64),
        gpu_gb=st.none() | st.integers(4, 150),
    ),
)
@pytest.mark.slow
def test_a_plan_keeps_its_budgets_and_every_remedy_fits(name, host_gb, gpu_gb, settings):
    size, resources = decoder(name).size(), Resources(host_gb * 10**9, gpu_gb * 10**9)
    try:
        attempts = [(make_plan(size, settings, resources), settings)]
    except DoesNotFit as error:
        attempts = []
        for remedy in map(dict, error.remedies):
            model = replace(size, layers=size.layers[: remedy.pop("layers", None)])
            attempts.append((make_plan(model, replace(settings, **remedy), resources), replace(settings, **remedy)))
    for plan, asked in attempts:
        assert plan.host_bytes <= resources.host_bytes
        assert plan.device_bytes <= min(gpu_gb, asked.gpu_gb or gpu_gb) * 1e9
        assert plan.policy.micro_batch_size <= plan.policy.accumulation_size <= asked.batch_size
        assert (
            plan.policy.micro_batch_size
            <= (plan.policy.depth_first_size or plan.policy.accumulation_size)
            <= plan.policy.accumulation_size
        )
        assert asked.placement == "auto" or plan.policy.resident_units == 0
