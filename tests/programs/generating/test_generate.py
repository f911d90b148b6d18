"""`Engine.generate` against plain transformers."""

import math

import pytest
import torch
from torch.utils._python_dispatch import TorchDispatchMode
from transformers import AutoModelForCausalLM, AutoModelForMultimodalLM, DynamicCache

from megatrain import DoesNotFit, InputError, MegaTrainError, SpeedWarning
from megatrain.model.families import FAMILIES
from megatrain.programs.generating import generator, graphs, room
from megatrain.programs.generating.graphs import Replayed
from megatrain.programs.generating.paged import Paged
from tests.model.small import small_whole
from tests.programs.generating.plain import assert_drawn_from, plain_logits, uneven_prompts
from tests.reference import VOCABULARY, cpu_engine, saved_model, small_config, uneven_batch

PROMPTS = uneven_prompts()
QUICK = ("llama", "qwen2", "gpt_oss", "qwen3_5_text", "bloom")  # dense, windowed, a mixture with sinks, hybrid, other
OTHERS = sorted({*FAMILIES, "mamba", "bamba", "jamba", "roberta", "openai-gpt"} - {*QUICK})


def model_of(folder, family):
    if family in ("llama", "qwen2", "gpt_oss", "bloom", "gemma2"):
        return saved_model(folder, family)
    torch.manual_seed(0)
    auto = AutoModelForMultimodalLM if "_vl_" in family else AutoModelForCausalLM
    model = auto.from_config(small_whole(family), experts_implementation="eager")
    with torch.no_grad():
        for parameter in model.parameters():
            parameter.add_(0.05 * torch.randn_like(parameter))
    model.save_pretrained(folder)
    return model


@pytest.fixture(scope="module")
def llama(tmp_path_factory):
    folder = tmp_path_factory.mktemp("llama")
    model = saved_model(folder, num_hidden_layers=2, initializer_range=0.2)
    with cpu_engine(folder) as engine:
        yield model, engine


@pytest.mark.parametrize("family", [*QUICK, *(pytest.param(name, marks=pytest.mark.exhaustive) for name in OTHERS)])
def test_greedy_replies_are_those_of_transformers_before_and_after_an_update(tmp_path, family):
    model = model_of(tmp_path, family)
    with cpu_engine(tmp_path, lr=0.02, placement="host", pack=family == "qwen3_5_text") as engine:
        before = engine.generate(PROMPTS, 6, temperature=0)
        assert_drawn_from(model, PROMPTS, before)
        engine.step(uneven_batch(0))
        after = engine.generate(PROMPTS, 6, temperature=0)
        model.load_state_dict(dict(engine.named_weights()), strict=False)
        assert_drawn_from(model, PROMPTS, after)
        assert after != before
        assert math.isfinite(engine.step(uneven_batch(1)).loss)


@pytest.mark.parametrize(("temperature", "top_p"), [(1, 1), (0.6, 0.8)])
def test_samples_follow_the_models_distribution(llama, temperature, top_p):
    model, engine = llama
    replies = engine.generate(PROMPTS[1:2], 2, temperature, top_p, samples=3000, seed=1)
    drawn = torch.tensor([reply.tokens for reply in replies])
    likeliest = drawn[:, 0].mode().values.item()
    logits = plain_logits(model, PROMPTS[1], [likeliest, 0]) / temperature
    for tokens, expected in zip([drawn[:, 0], drawn[drawn[:, 0] == likeliest, 1]], logits.softmax(dim=1), strict=True):
        likelier = (expected * (expected > expected[:, None])).sum(dim=1)
        expected = expected * (likelier < top_p)
        expected *= len(tokens) / expected.sum()
        counts = tokens.bincount(minlength=VOCABULARY)
        assert not counts[expected == 0].any()
        assert ((counts - expected).abs() <= 4 * expected.sqrt() + 1).all()
    assert_drawn_from(model, PROMPTS[1:2], replies[:5], temperature)


def test_a_reply_ends_with_its_stop_token_or_at_its_own_limit(llama):
    _, engine = llama
    whole = engine.generate(PROMPTS, 20, samples=2, seed=3)
    stops, limits = {whole[0].tokens[0], whole[3].tokens[4]}, [20, 20, 1, 18, 7]
    replies = engine.generate(PROMPTS, limits, samples=2, stop_tokens=stops, seed=3)
    for row, (reply, uncut) in enumerate(zip(replies, whole, strict=True)):
        end = min([limits[row // 2], *(place + 1 for place, token in enumerate(uncut.tokens) if token in stops)])
        assert reply.tokens == uncut.tokens[:end] and len(reply.log_probabilities) == end
        assert reply.stopped == (reply.tokens[-1] in stops)
    assert {reply.stopped for reply in replies} == {True, False}


@pytest.mark.parametrize("family", ["qwen2", "lfm2"])
def test_seeded_replies_do_not_depend_on_the_schedule_or_on_streaming(tmp_path, monkeypatch, family):
    model, asked = model_of(tmp_path, family), {"samples": 2, "stop_tokens": range(10), "seed": 5}
    with cpu_engine(tmp_path, placement="host") as engine:
        at_once = engine.generate(PROMPTS, 19, **asked)
        assert_drawn_from(model, PROMPTS, at_once, temperature=1)
        monkeypatch.setitem(room.MOST_ROWS_AT_ONCE, "cpu", 3)
        monkeypatch.setattr(generator, "holding_bytes", lambda _, __, unit: 1e15 * (unit.name != "layer 1"))
        assert engine.generate(PROMPTS, 19, **asked) == at_once
        assert any(span.name == "layer 2" for span in engine.timeline())


def test_rows_that_run_out_of_pages_give_the_same_replies(llama, monkeypatch):
    prompts, limits = [PROMPTS[0]] * 20 + PROMPTS, [1] * 20 + [70] * len(PROMPTS)
    asked = {"samples": 2, "stop_tokens": [5], "temperature": 0.5, "seed": 2}
    expected, started, divide, start = llama[1].generate(prompts, limits, **asked), [], room.Sizing.divide, Paged._start
    monkeypatch.setattr(room.Sizing, "divide", lambda *given: divide(*given)._replace(rows=1, further_rows=7, pages=12))
    monkeypatch.setattr(Paged, "_start", lambda self, *given: started.extend(given[0]) or start(self, *given))
    assert llama[1].generate(prompts, limits, **asked) == expected
    assert len(started) > len(prompts)


def test_a_model_whose_cache_is_broken_generates_without_it(tmp_path, monkeypatch):
    model = model_of(tmp_path, "bloom")
    monkeypatch.setattr(DynamicCache, "update", None)
    with cpu_engine(tmp_path, placement="host") as engine, pytest.warns(SpeedWarning, match="cache fails"):
        assert_drawn_from(model, PROMPTS[:2], engine.generate(PROMPTS[:2], 3, temperature=0))


def test_the_rows_that_pad_a_graphs_step_change_no_reply(llama, monkeypatch):
    expected, start = llama[1].generate(PROMPTS, [3, 20, 5, 9, 2], samples=4, seed=0), Replayed.__init__
    monkeypatch.setattr("megatrain.programs.generating.paged.has_kernel", lambda *_: True)
    monkeypatch.setattr(
        Replayed, "__init__", lambda self, *given: start(self, *given) or vars(self).update(_can_capture=False)
    )
    assert llama[1].generate(PROMPTS, [3, 20, 5, 9, 2], samples=4, seed=0) == expected


def test_without_a_seed_pytorchs_generator_decides(llama):
    _, engine = llama
    torch.manual_seed(0)
    first, second = (engine.generate(PROMPTS, 3) for _ in range(2))
    torch.manual_seed(0)
    assert engine.generate(PROMPTS, 3) == first != second


def test_a_prompt_is_computed_once_and_a_waiting_row_takes_the_place_of_a_finished_one(llama, monkeypatch):
    started, widths, start, step = [], [], Paged._start, Paged._step
    monkeypatch.setattr(Paged, "_start", lambda self, *given: started.extend(given[0]) or start(self, *given))
    monkeypatch.setattr(Paged, "_step", lambda self, array: widths.append(array.shape[1]) or step(self, array))
    monkeypatch.setitem(room.MOST_ROWS_AT_ONCE, "cpu", 4)
    told = []
    llama[1].generate(PROMPTS, [9, 3, 3, 3, 3], samples=2, progress=lambda *counts: told.append(counts))
    assert started == [0, 1, 2, 3, 4] and widths == [4] * 8 and told[-1] == (10, 42)


@pytest.mark.parametrize("family", ["qwen2", "gpt_oss"])
def test_a_step_reads_no_value_in_python_so_a_cuda_graph_can_hold_it(monkeypatch, family):
    called, step = set(), Paged._step

    class Noting(TorchDispatchMode):
        def __torch_dispatch__(self, function, types, args=(), kwargs=None):
            called.add(function.overloadpacket.__name__)
            return function(*args, **kwargs or {})

    def noted(self, array):
        with Noting():
            return step(self, array)

    monkeypatch.setattr(Paged, "_step", noted)
    with cpu_engine(small_config(family)) as engine:
        engine.generate(PROMPTS, 2, temperature=0.5)
    assert "paged_attention" in called and not called & {"_local_scalar_dense", "nonzero", "equal", "lift_fresh"}


def test_the_cache_keeps_to_the_budget(tmp_path, monkeypatch):
    saved_model(tmp_path, num_hidden_layers=2)
    cache_bytes, run = [], Paged.run

    def noting(self, prompts):
        cache_bytes.append(sum(pages.nbytes for layer in self._stored for pages in layer))
        run(self, prompts)

    monkeypatch.setattr(Paged, "run", noting)
    with cpu_engine(tmp_path, gpu_gb=0.002) as engine:
        assert len(engine.generate(PROMPTS, 400, samples=8, stop_tokens=range(40))) == 40
        assert 400 * 256 < cache_bytes[0] < 2e6 - engine.state_bytes < 40 * 400 * 256
        with pytest.raises(DoesNotFit, match="longest row"):
            engine.generate(PROMPTS, 10_000)


@pytest.mark.parametrize(
    ("change", "said"),
    [
        ({"prompts": "Hello"}, "list of prompts"),
        ({"prompts": [3, 4]}, "Prompt 0 must be a list of token ids"),
        ({"prompts": [[3], []]}, "Prompt 1 is empty"),
        ({"prompts": [[VOCABULARY]]}, "vocabulary"),
        ({"max_tokens": 0}, "max_tokens"),
        ({"max_tokens": 2.5}, "whole number"),
        ({"max_tokens": [2, 2]}, "one for each"),
        ({"temperature": math.nan}, "temperature"),
        ({"top_p": 0}, "top_p"),
        ({"samples": 0}, "samples"),
        ({"stop_tokens": ["</s>"]}, "stop_tokens"),
        ({"stop_tokens": [-1]}, "stop_tokens"),
        ({"seed": -1}, "seed"),
    ],
)
def test_bad_arguments_are_refused(llama, change, said):
    with pytest.raises(InputError, match=said):
        llama[1].generate(**{"prompts": [[3]], "max_tokens": 2, **change})


def test_learned_positions_bound_a_row_and_a_diverged_model_is_named():
    with cpu_engine(small_config("gpt2", n_positions=16, num_hidden_layers=1)) as engine:
        assert engine.generate([], 3) == []
        with pytest.raises(InputError, match="16 positions"):
            engine.generate([[3] * 10], 7)
        state = {key: value * math.nan for part in engine.state_parts() for key, value in part.items()}
        engine.load_state(state.__getitem__, steps=0, updates=0)
        with pytest.raises(MegaTrainError, match="not finite"):
            engine.generate([[3]], 2)


@pytest.mark.parametrize(
    ("usual_rows", "rows", "columns"),
    [(500, 300, 512), (500, 3, 128), (384, 100, 192), (384, 3, 96), (30, 1, 32), (30, 60, 80), (500, 520, 608)],
)
def test_a_graphs_width_follows_the_rows_in_a_few_steps(usual_rows, rows, columns):
    assert graphs.Replayed(torch.neg, usual_rows, 600, torch.device("cpu")).columns_for(rows) == columns
