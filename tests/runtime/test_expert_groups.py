"""Experts that stream a group at a time, where a whole layer has no room on the device."""

from dataclasses import replace

import pytest
import torch

from megatrain import Batch, Settings
from megatrain.errors import DoesNotFit, InputError
from megatrain.runtime import fp8_products, slots
from megatrain.runtime.streams import Streams
from tests.planning.test_search import H200, decoder, make_plan
from tests.reference import (
    assert_trains_like,
    cpu_engine,
    saved_model,
    uneven_batch,
    whole_state,
)

BATCH = Batch(torch.arange(6 * 14).view(6, 14))


@pytest.mark.parametrize(
    ("family", "settings"),
    [
        ("mixtral", {}),
        ("mixtral", {"micro_batch_size": 1, "accumulation_size": 4, "placement": "host", "checkpoint_interval": 2}),
        ("gpt_oss", {"slice_tokens": 5}),
        pytest.param("gpt_oss", {"compile": True, "pack": True}, marks=pytest.mark.slow),
    ],
)
def test_it_trains_like_plain_transformers(tmp_path, family, settings):
    model = saved_model(tmp_path, family)
    with cpu_engine(tmp_path, expert_groups=3, **settings) as engine:
        assert_trains_like(engine, model)


@pytest.mark.slow
@pytest.mark.parametrize(
    "settings",
    [{}, {"fp8": True}, {"lora_rank": 2, "lora_targets": ["q_proj", "gate_up_proj"]}, {"freeze": ["*down*"]}],
)
def test_one_micro_batch_gives_the_bits_of_whole_layers(tmp_path, monkeypatch, settings):
    monkeypatch.setattr(fp8_products, "check_available", lambda _: None)
    monkeypatch.setattr(fp8_products, "convert", lambda _: None)
    saved_model(tmp_path, "mixtral")
    found = []
    for groups in (1, 4):
        with cpu_engine(tmp_path, dtype="bf16", clip=0, expert_groups=groups, **settings) as engine:
            losses = [engine.step(BATCH).loss for _ in range(2)]
            found.append(
                (losses, engine.generate([[5, 6]], max_tokens=3, temperature=0)[0].tokens, whole_state(engine))
            )
    torch.testing.assert_close(*found, rtol=0, atol=0)


@pytest.mark.slow
def test_the_update_in_backward_gives_the_same_weights(tmp_path):
    saved_model(tmp_path, "gpt_oss")
    found = []
    for settings in ({"update_in_backward": True}, {}):
        with cpu_engine(tmp_path, expert_groups=2, micro_batch_size=2, clip=0, **settings) as engine:
            found.append(([engine.step(uneven_batch(step)).grad_norm for step in range(3)], whole_state(engine)))
    torch.testing.assert_close(*found, rtol=0, atol=0)


def test_no_slot_has_room_for_a_stack(tmp_path, monkeypatch):
    stack = saved_model(tmp_path, "mixtral", num_local_experts=16).model.layers[0].mlp.experts.down_proj.numel()
    sizes, initialise = [], slots.Slot.__init__
    monkeypatch.setattr(slots.Slot, "__init__", lambda *given: sizes.append(len(given[1])) or initialise(*given))
    with cpu_engine(tmp_path, expert_groups=8, placement="host") as engine:
        engine.step(BATCH)
        assert max(sizes) < stack / 2 and len(engine._model.gradients._memory) < 4 * stack / 2


@pytest.mark.slow
def test_the_plan_takes_groups_only_where_whole_layers_do_not_fit():
    size, machine = decoder("120b").size(), replace(H200, host_bytes=2 * 10**12)
    plans = {gb: make_plan(size, Settings(batch_size=16, seq_len=1024, gpu_gb=gb), machine) for gb in (16, 80)}
    assert (plans[16].policy.expert_groups, plans[80].policy.expert_groups) == (32, 1)
    assert plans[16].policy.micro_batch_size == 16  # so the experts cross the link once for each product
    with pytest.raises(DoesNotFit):
        make_plan(size, Settings(batch_size=16, seq_len=1024, gpu_gb=16, expert_groups=1), machine)


def test_groups_that_cannot_run_are_refused_and_needless_ones_get_a_notice(tmp_path):
    saved_model(tmp_path, "llama")
    with pytest.raises(InputError, match="expert_groups cannot be used with Adafactor"):
        cpu_engine(tmp_path, expert_groups=2, optimizer="adafactor")
    with pytest.warns(UserWarning, match="expert_groups=2 does not take effect: a layer has 0 experts"):
        cpu_engine(tmp_path, expert_groups=2).close()


@pytest.mark.gpu
@pytest.mark.parametrize(
    "settings", [{"compile": True}, {"fp8": True}, {"micro_batch_size": 2, "clip": 0, "update_in_backward": True}]
)
def test_on_a_gpu_groups_track_whole_layers_even_if_copies_are_late(tmp_path, monkeypatch, settings):
    saved_model(tmp_path, "mixtral", num_local_experts=16, num_hidden_layers=3, hidden_size=128, intermediate_size=256)
    queue, found = Streams._queue, []

    def late(streams, stream, work, *rest):
        return queue(streams, stream, lambda: (torch.cuda._sleep(2_000_000), work()), *rest)

    for groups in (1, 6):
        with cpu_engine(tmp_path, device="cuda", placement="host", expert_groups=groups, lr=1e-3, **settings) as engine:
            found.append(
                [value for result in map(engine.step, [BATCH] * 3) for value in (result.loss, result.grad_norm)]
            )
        monkeypatch.setattr(Streams, "_queue", late)
    assert found[1] == pytest.approx(found[0], rel=1e-2) and found[0][4] < 0.95 * found[0][0]
