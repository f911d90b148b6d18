"""Rows with images, against plain transformers."""

import copy
import re
from dataclasses import replace

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from torch._dynamo.utils import counters
from torch.utils.flop_counter import FlopCounterMode
from transformers import AutoModelForImageTextToText

from megatrain import Batch, Engine, Image, InputError, Settings, Unsupported
from megatrain.model import routers
from megatrain.model.decoder import Decoder
from megatrain.model.flops import FlopCounter
from megatrain.model.towers import SIGHTS
from tests.model.small import small
from tests.model.towers import (
    IMAGE,
    WIDTH,
    batch_of,
    mixed_batch,
    plain_seeing_loss,
    saved_seeing_model,
    seeing_config,
)
from tests.reference import assert_same_gradients, cpu_engine, small_config, whole_state
from tests.runtime.test_compiled import without_code_generation  # noqa: F401

LAYOUTS = {"padded": {}, "packed": {"pack": True}, "shared": {"share_prefixes": True}}
PROJECTOR = re.compile("connector|projector|merger")


@pytest.fixture(scope="module")
def saved(tmp_path_factory):
    """A family's folder, and a plain model of its own for each call."""
    folders = {}

    def find(family):
        if family not in folders:
            saved_seeing_model(folders.setdefault(family, tmp_path_factory.mktemp(family)), family)
        return folders[family], AutoModelForImageTextToText.from_pretrained(
            folders[family], attn_implementation="eager"
        )

    return find


def seeing_engine(folder, **more):
    return cpu_engine(folder, **{"seq_len": WIDTH, "image_share": 0.5, **more})


def trains(name, vision):
    is_text = not re.search("vis(ion|ual)|connector|projector", name)
    return is_text or vision == "all" or (vision == "projector" and bool(PROJECTOR.search(name)))


def assert_like_plain(engine, model, batch, vision):
    model.zero_grad()
    (loss := plain_seeing_loss(model, batch)).backward()
    expected = {name: each.grad for name, each in model.named_parameters() if trains(name, vision)}
    assert engine.evaluate(batch) == pytest.approx(loss.item(), rel=2e-6)
    assert engine.backward(batch).loss == pytest.approx(loss.item(), rel=2e-6)
    ours = dict(engine.named_gradients())
    assert ours.keys() == expected.keys()
    assert_same_gradients(ours, {name: each for name, each in expected.items() if each is not None})


@pytest.mark.mostly_slow(23)
@pytest.mark.parametrize("layout", LAYOUTS)
@pytest.mark.parametrize("vision", ["none", "projector", "all"])
@pytest.mark.parametrize("family", SIGHTS)
def test_losses_and_gradients_equal_plain_transformers(saved, family, vision, layout):
    if layout == "shared" and family.startswith("qwen3_5"):
        pytest.skip("recurrent layers cannot branch")
    folder, model = saved(family)
    with seeing_engine(folder, vision=vision, **LAYOUTS[layout]) as engine:
        assert_like_plain(engine, model, mixed_batch(family), vision)


@pytest.mark.mostly_slow(7)
@pytest.mark.parametrize(
    "plan",
    [
        {"micro_batch_size": 1, "uncheckpointed_layers": 0, "checkpoint_interval": 3, "placement": "host"},
        {"micro_batch_size": 2, "accumulation_size": 2, "uncheckpointed_layers": 1, "offloaded_layers": 2},
        {"micro_batch_size": 1, "uncheckpointed_layers": 4, "depth_first_size": 2, "weight_slots": 1},
    ],
)
@pytest.mark.parametrize("family", ["qwen3_vl", "gemma3"])
def test_every_plan_gives_the_same_gradients(saved, monkeypatch, family, plan):
    monkeypatch.setattr("megatrain.programs.images.CHUNK_PATCHES", 20)
    folder, model = saved(family)
    with seeing_engine(folder, vision="all", **plan) as engine:
        assert_like_plain(engine, model, mixed_batch(family), "all")
        assert_like_plain(engine, model, batch_of(family, [[[5, 6, 7, 8]]]), "all")  # a step without any image


@pytest.mark.slow
@pytest.mark.parametrize("family", ["qwen3_vl", "gemma3"])
def test_random_trees_of_text_and_pictures(saved, family):
    folder, model = saved(family)
    part = st.sampled_from([0, 1, 6, [3], [4, 7]])
    with seeing_engine(folder, vision="all", share_prefixes=True, micro_batch_size=3) as engine:

        @settings(max_examples=12)
        @given(st.lists(st.lists(part, min_size=1, max_size=3), min_size=1, max_size=6))
        def check(rows):
            assert_like_plain(engine, model, batch_of(family, [[*row, [8, 9]] for row in rows]), "all")

        check()


def test_rows_share_a_picture_only_if_it_is_the_same(saved):
    folder, _ = saved("idefics3")
    with seeing_engine(folder, share_prefixes=True) as engine:
        same, other = (batch_of("idefics3", [[[3, 4], 0, [7, 8]], [[3, 4], second, [9]]]) for second in (0, 2))
        assert same.input_ids[1].tolist() == other.input_ids[1].tolist()
        assert [max(engine.backward(batch).shared.prefixes) for batch in (same, other)] == [8, 2]


@pytest.mark.slow
@pytest.mark.parametrize("optimizer", ["adamw", "adafactor"])
def test_the_update_in_backward_gives_the_same_weights(saved, optimizer):
    states = []
    for in_backward in (False, True):
        more = {"optimizer": optimizer, "update_in_backward": in_backward, "clip": 0, "placement": "host"}
        with seeing_engine(saved("qwen3_vl")[0], vision="all", **more) as engine:
            for seed in range(2):
                engine.step(mixed_batch("qwen3_vl", seed))
            states.append(whole_state(engine))
    assert torch.equal(*states)


@pytest.mark.slow
def test_a_routers_loss_counts_image_tokens_in_any_division(saved):
    folder, model = saved("qwen3_vl_moe")
    config, found = copy.deepcopy(model.config), []
    routers.set_coefficient(config, 0.1)
    for division in ({}, {"micro_batch_size": 1, "accumulation_size": 2}, {"share_prefixes": True}):
        settings = Settings(batch_size=6, seq_len=WIDTH, device="cpu", image_share=0.5, **division)
        with Engine(config, settings, weights=folder) as engine:
            found.append((engine.backward(mixed_batch("qwen3_vl_moe")).loss, dict(engine.named_gradients())))
    assert found[0][0] > plain_seeing_loss(model, mixed_batch("qwen3_vl_moe")) + 0.05
    for loss, gradients in found[1:]:
        assert loss == pytest.approx(found[0][0], rel=2e-6)
        assert_same_gradients(gradients, found[0][1])


@pytest.mark.slow
def test_frozen_blocks_of_a_tower_that_trains_get_no_backward_pass(saved):
    folder, model = saved("qwen3_vl")
    frozen = ["*.blocks.0.*", "*.patch_embed.*", "*.pos_embed.*"]
    with seeing_engine(folder, vision="all", freeze=frozen) as engine:
        plain_seeing_loss(model, batch := mixed_batch("qwen3_vl")).backward()
        visited = []
        engine._executor.watch = lambda visit: visited.append((visit.unit.name, visit.is_backward))
        engine.backward(batch)
        ours = dict(engine.named_gradients())
    assert ("vision block 1", True) in visited
    assert ("vision block 0", True) not in visited
    assert_same_gradients(ours, {name: model.get_parameter(name).grad for name in ours})


@pytest.mark.slow
@pytest.mark.parametrize("family", [pytest.param("qwen3_vl", marks=pytest.mark.exhaustive), "gemma3"])
@pytest.mark.parametrize("generates_code", [False, pytest.param(True, marks=pytest.mark.exhaustive)])
def test_compiled_layers_in_bf16_stay_close(saved, request, family, generates_code):
    if not generates_code:
        request.getfixturevalue("without_code_generation")
    folder, model = saved(family)
    plain_seeing_loss(model, batch := mixed_batch(family)).backward()
    with seeing_engine(folder, vision="all", dtype="bf16", compile=True, pack=True, uncheckpointed_layers=0) as engine:
        engine.backward(batch)
        assert_same_gradients(dict(engine.named_gradients()), {n: p.grad for n, p in model.named_parameters()}, 0.1)


@pytest.mark.slow
@pytest.mark.usefixtures("without_code_generation")
@pytest.mark.parametrize(
    "family",
    [
        name if name in ("smolvlm", "qwen2_5_vl") else pytest.param(name, marks=pytest.mark.exhaustive)
        for name in SIGHTS
    ],
)
def test_compiled_blocks_are_exact_and_serve_images_of_other_sizes(saved, family):
    folder, model = saved(family)
    torch._dynamo.reset()
    graphs = []
    with seeing_engine(folder, vision="all", compile=True, pack=True, uncheckpointed_layers=0) as engine:
        for pictures in ([0, 1], [1, 2, 5], [2, 3, 4, 7]):
            batch = batch_of(family, [[[5, 6], number, [7] * (2 + number)] for number in pictures])
            assert_like_plain(engine, model, batch, "all")
            graphs.append(counters["stats"]["unique_graphs"])
    assert graphs[0] and len(set(graphs)) == 1


@pytest.mark.gpu
@pytest.mark.parametrize("layout", LAYOUTS)
@pytest.mark.parametrize("family", ["idefics3", "qwen2_5_vl", "qwen3_vl", "gemma3"])
def test_a_gpu_in_bf16_stays_close(saved, family, layout):
    folder, model = saved(family)
    plain_seeing_loss(model, batch := mixed_batch(family)).backward()
    with seeing_engine(folder, vision="all", device="cuda", placement="host", **LAYOUTS[layout]) as engine:
        engine.backward(batch)
        assert_same_gradients(dict(engine.named_gradients()), {n: p.grad for n, p in model.named_parameters()}, 0.1)


@pytest.mark.mostly_slow(9)
@pytest.mark.parametrize("family", SIGHTS)
def test_a_resumed_run_exports_what_plain_transformers_scores_alike(saved, tmp_path, family):
    folder, _ = saved(family)
    batches, more = [mixed_batch(family, seed) for seed in range(3)], {"vision": "all", "lr": 1e-2}
    with seeing_engine(folder, **more) as engine:
        engine.step(batches[0])
        engine.save(tmp_path / "saves")
        engine.step(batches[1])
        expected = engine.evaluate(batches[2])
    with seeing_engine(folder) as engine, pytest.raises(InputError, match=r"model\.vision was all, not projector"):
        engine.resume(tmp_path / "saves")
    with seeing_engine(folder, **more) as engine:
        engine.resume(tmp_path / "saves")
        engine.step(batches[1])
        engine.export(tmp_path / "tuned")
    exported = AutoModelForImageTextToText.from_pretrained(tmp_path / "tuned", attn_implementation="eager")
    assert plain_seeing_loss(exported, batches[2]).item() == pytest.approx(expected, rel=2e-6)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("family", "vision"), [("idefics3", "projector"), ("qwen3_vl", "projector"), ("gemma3", "all")]
)
def test_an_adapter_carries_what_trained_of_the_tower(saved, tmp_path, family, vision):
    from peft import PeftModel

    (folder, base), batch = saved(family), mixed_batch(family)
    with seeing_engine(folder, vision=vision, lora_rank=2, lr=1e-2) as engine:
        before = engine.step(batch).loss
        engine.save(tmp_path / "saves")
        expected = engine.evaluate(batch)
        engine.export(tmp_path / "adapter", adapter=True)
        trained = [name for name, _ in engine.named_weights(frozen=False) if "lora_" not in name]
    assert expected < 0.99 * before
    assert {*trained} == {
        name for name, _ in base.named_parameters() if trains(name, vision) and not trains(name, "none")
    }
    with seeing_engine(folder, vision=vision, lora_rank=2) as engine:
        engine.resume(tmp_path / "saves")
        engine.export(tmp_path / "merged")
    merged = AutoModelForImageTextToText.from_pretrained(tmp_path / "merged", attn_implementation="eager")
    for model in (merged, PeftModel.from_pretrained(base, tmp_path / "adapter")):
        assert plain_seeing_loss(model, batch).item() == pytest.approx(expected, rel=1e-5)
    with seeing_engine(tmp_path / "adapter", vision=vision) as engine:
        assert engine.evaluate(batch) == pytest.approx(expected, rel=1e-6)
    with pytest.raises(InputError, match="which does not train in this run"):
        seeing_engine(tmp_path / "adapter", vision="none")


@pytest.mark.slow
def test_a_random_start_trains_and_generates_from_text():
    with seeing_engine(seeing_config("qwen3_vl"), vision="all", lr=1e-2) as engine:
        first, second = (engine.step(mixed_batch("qwen3_vl")).loss for _ in range(2))
        [reply] = engine.generate([[3, 4, 5]], 3, temperature=0)
        [scored] = engine.log_probabilities(Batch([[3, 4, 5, *reply.tokens]]))
    assert second < first
    assert scored[-3:].tolist() == pytest.approx(reply.log_probabilities.tolist(), abs=1e-5)


@pytest.mark.slow
@pytest.mark.parametrize("vision", ["none", "projector", "all"])
@pytest.mark.parametrize("family", ["idefics3", "qwen3_vl"])
def test_the_towers_flops_are_those_that_pytorch_counts(saved, family, vision):
    _, model = saved(family)
    batch = batch_of(family, [[2, [3, 4]]])
    for name, parameter in model.named_parameters():
        parameter.requires_grad_(trains(name, vision))
    with FlopCounterMode(display=False) as counted:
        found = model.model.get_image_features(**batch.images[0][0].load(), return_dict=True)
        if vision != "none":
            sum(
                map(
                    torch.sum,
                    torch.utils._pytree.tree_leaves([found.pooler_output, found.get("deepstack_features", [])]),
                )
            ).backward()
    counter = FlopCounter(Decoder(model.config, torch.float32, vision=vision))
    ours = counter.count(batch) - counter.count(Batch(batch.input_ids, batch.labels))
    assert ours == pytest.approx(counted.get_total_flops(), rel=0.05)


def test_rows_that_do_not_match_their_images_are_refused(saved):
    folder, _ = saved("idefics3")
    good = batch_of("idefics3", [[[3], 0, [4, 5]]])
    [[image]], two_tiles = good.images, batch_of("idefics3", [[1, [4]]]).images[0][0]
    with seeing_engine(folder) as engine:
        for labels, images, message in [
            (good.labels, [], "image tokens of row 1 do not lie"),
            (None, [image], "image token as a target"),
            (good.labels, [replace(image, load=two_tiles.load)], "makes 8 tokens, but its row has 4"),
            (good.labels, [replace(image, load=dict)], "not what this model's image processor does"),
        ]:
            with pytest.raises(InputError, match=message):
                engine.step(Batch(good.input_ids, labels, images=[images]))
        assert engine.updates == 0
    with cpu_engine(folder) as engine, pytest.raises(InputError, match="Set image_share"):
        engine.step(good)
    with pytest.raises(InputError, match="must lie within its 2 tokens"):
        Batch([[IMAGE, 3]], images=[[Image(0, 3, b"", dict)]])


def test_a_model_that_is_not_known_to_see_is_refused():
    with pytest.raises(Unsupported, match="has no vision tower"):
        seeing_engine(small_config())
    with pytest.raises(Unsupported, match="'llava' trains only on text"):
        seeing_engine(small("llava"))
