"""Rows that go through a layer in slices."""

import json
from dataclasses import replace

import numpy as np
import pytest
import torch
from torch._dynamo.utils import counters
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

from megatrain import Batch, DoesNotFit, Engine, InputError, Settings, Unsupported
from megatrain.kernels.attention import past as past_attention
from megatrain.launch import display
from megatrain.launch.record import Record
from megatrain.model.decoder import Decoder
from megatrain.training.context import context_warning
from megatrain.training.opening import open_model
from tests.command import composed
from tests.model.test_attention import UNPACKABLE
from tests.planning.test_search import H200, make_plan, planner
from tests.reference import (
    FAMILIES,
    assert_same_gradients,
    assert_trains_like,
    cpu_engine,
    saved_model,
    small_config,
    uneven_batch,
)
from tests.runtime.test_compiled import fresh_compiler, without_code_generation  # noqa: F401


def few_rows(step):
    """One of 14 tokens, which is no multiple of any slice used here, and two shorter ones."""
    return uneven_batch(step, rows=3)


@pytest.mark.mostly_slow(3)
@pytest.mark.parametrize("family", [family for family in FAMILIES if family not in UNPACKABLE])
def test_sliced_and_offloaded_training_equals_plain_training(tmp_path, family):
    model = saved_model(tmp_path, family)
    with cpu_engine(tmp_path, lr=1e-3, slice_tokens=4, offloaded_layers=2, uncheckpointed_layers=2) as engine:
        assert_trains_like(engine, model, steps=1, batches=few_rows)


@pytest.mark.slow
@pytest.mark.parametrize(
    "choices",
    [
        {"slice_tokens": 7},
        {"slice_tokens": 13, "pack": True},
        {"slice_tokens": 5, "pack": True, "uncheckpointed_layers": 5},
        {"slice_tokens": 3, "accumulation_size": 1, "checkpoint_interval": 2, "offloaded_layers": 5},
        {"slice_tokens": 5, "uncheckpointed_layers": 3, "depth_first_size": 2},
    ],
)
def test_slices_go_with_every_other_choice(tmp_path, choices):
    model = saved_model(tmp_path, "gpt_oss")
    with cpu_engine(tmp_path, lr=1e-3, placement="host", **choices) as engine:
        assert_trains_like(engine, model, steps=2, batches=few_rows)


@pytest.mark.slow
@pytest.mark.usefixtures("without_code_generation")
def test_a_short_row_compiles_all_that_a_long_one_needs(tmp_path):
    model = saved_model(tmp_path)
    with cpu_engine(tmp_path, compile=True, seq_len=40, slice_tokens=8, uncheckpointed_layers=2, lr=1e-3) as engine:
        engine.backward(Batch([range(16)]))
        graphs = counters["stats"]["unique_graphs"]
        assert_trains_like(engine, model, steps=1, batches=lambda _: Batch([range(40)]))
    assert (counters["stats"]["unique_graphs"], dict(counters["graph_break"])) == (graphs, {})


def test_dropout_is_the_same_whether_attention_is_saved_or_recomputed():
    config = small_config("gpt2", attn_pdrop=0.3, resid_pdrop=0.3)
    gradients = []
    for kept in (0, 5):
        with cpu_engine(config, slice_tokens=4, uncheckpointed_layers=kept) as engine:
            engine.backward(few_rows(0))
            gradients.append(dict(engine.named_gradients()))
    assert_same_gradients(*gradients)


def test_an_uncheckpointed_layer_does_not_attend_again(monkeypatch):
    calls, block = [], past_attention._block
    monkeypatch.setattr(past_attention, "_block", lambda *given: calls.append(1) or block(*given))
    with cpu_engine(small_config(), seq_len=12, slice_tokens=4, uncheckpointed_layers=3) as engine:
        engine.backward(Batch([range(12)]))
    assert len(calls) == (5 + 2) * (1 + 2 + 3)


class LargestTensor(TorchDispatchMode):
    elements = 0

    def __torch_dispatch__(self, function, _, args=(), kwargs=None):
        result = function(*args, **(kwargs or {}))
        sizes = (leaf.numel() for leaf in tree_leaves(result) if isinstance(leaf, torch.Tensor) and not leaf.is_meta)
        self.elements = max([self.elements, *sizes])
        return result


@pytest.mark.parametrize("family", ["llama", "mistral"])
def test_nothing_is_larger_than_the_rows_hidden_state(family):
    config = small_config(family, num_hidden_layers=1, intermediate_size=128)
    with cpu_engine(config, batch_size=1, seq_len=2048, slice_tokens=256) as engine, LargestTensor() as largest:
        engine.backward(Batch([np.arange(2048) % 97]))
    assert largest.elements == 2048 * 32


def test_positions_keep_their_precision_at_512k():
    length = 2**19
    decoder = Decoder(small_config(hidden_size=8, num_hidden_layers=1), torch.bfloat16, length)
    decoder.embedding.bind(torch.zeros(decoder.embedding.size, dtype=torch.bfloat16))
    (arguments,) = decoder.embed(torch.zeros((1, length), dtype=torch.long))[1]
    cosines = arguments.kwargs["position_embeddings"][0][0, -100:, 0]
    torch.testing.assert_close(cosines.double(), torch.arange(length - 100, length).double().cos(), rtol=0, atol=4e-3)


def test_a_model_that_cannot_be_sliced_says_so():
    with pytest.raises(Unsupported, match="slices"):
        cpu_engine(small_config("bloom"), slice_tokens=4)


def test_the_plan_spreads_512k_over_gpu_and_host_and_names_the_longest_row_beyond():
    settings = Settings(batch_size=1, seq_len=2**19, placement="host")
    size = Decoder(open_model(composed("model=7b"))[0], torch.bfloat16, settings.seq_len).size()
    policy = make_plan(size, settings, H200).policy
    assert (policy.checkpoint_interval, policy.uncheckpointed_layers > 0, policy.offloaded_layers > 0) == (
        1,
        True,
        True,
    )
    assert policy.slice_tokens >= 16384
    with pytest.raises(DoesNotFit) as refusal:
        make_plan(size, replace(settings, seq_len=2**23), H200)
    longest = refusal.value.remedies[0]["seq_len"]
    assert [planner(size, H200).fits(replace(settings, seq_len=longest + more)) for more in (0, 1024)] == [True, False]


def test_a_slow_step_shows_its_layers(monkeypatch, capsys):
    shown = display.Display(Record(config={}, environment={}, machine_id=""))
    with cpu_engine(small_config(num_hidden_layers=2)) as engine:
        engine.watch = lambda place: shown.show({"place": place})
        engine.backward(few_rows(0))
        assert not capsys.readouterr().out
        monkeypatch.setattr(display, "_QUIET_SECONDS", 0)
        engine.backward(few_rows(0))
    assert capsys.readouterr().out.splitlines()[1:3] == ["  forward, layer 2 of 2", "  backward, layer 2 of 2"]


def test_rows_beyond_a_models_context_get_a_warning_whose_overrides_work(tmp_path):
    saved_model(tmp_path)
    config = open_model(composed(f"model.path={tmp_path}"))[0]
    assert context_warning(config, 64) is None
    warning = context_warning(config, 200)
    assert "rope_theta=10000" in warning
    advice = [word for word in warning.split() if word.startswith("model.") and "=" in word]
    stretched = open_model(composed(f"model.path={tmp_path}", *advice))[0]
    assert context_warning(stretched, 200) is None
    assert json.loads(stretched.to_json_string())["rope_parameters"]["factor"] == 4
    plain, yarn = (Decoder(each, torch.float32).model.model.rotary_emb.inv_freq for each in (config, stretched))
    assert yarn[-1] == pytest.approx(plain[-1] / 4)
    with pytest.raises(InputError, match="rope_factor"):
        open_model(composed("model.rope_type=yarn"))


@pytest.mark.gpu
@pytest.mark.parametrize(("length", "compiled"), [(32768, True), (32768 - 192, False)])
def test_slices_agree_with_whole_rows_at_32k(length, compiled):
    config = small_config("llama", hidden_size=512, intermediate_size=1024, num_hidden_layers=2)
    batch, found = Batch([np.random.default_rng(0).integers(97, size=length)]), []
    for choices in ({}, {"slice_tokens": 8192, "uncheckpointed_layers": 1, "offloaded_layers": 1, "compile": compiled}):
        with Engine(config, Settings(batch_size=1, seq_len=32768, **choices)) as engine:
            assert engine.plan.policy.slice_tokens == choices.get("slice_tokens", 0)
            found.append((engine.backward(batch).loss, dict(engine.named_gradients())))
    assert found[1][0] == pytest.approx(found[0][0], rel=1e-3)
    assert_same_gradients(found[1][1], found[0][1], tolerance=2e-2)
