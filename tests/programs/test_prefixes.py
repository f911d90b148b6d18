"""Rows that begin alike are computed as a tree, with the results of plain transformers on a row at a time."""

import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from torch._dynamo.utils import counters

from megatrain import Batch, Settings, SettingWarning
from megatrain.model.flops import FlopCounter
from megatrain.programs.prefixes import Tree
from tests.model.small import small
from tests.programs.test_exactness import POLICIES
from tests.programs.test_own_loss import joined, plain_log_probabilities
from tests.reference import (
    PlainTrainer,
    assert_same_gradients,
    assert_same_loss_and_gradients,
    cpu_engine,
    saved_model,
    small_config,
)
from tests.runtime.test_compiled import fresh_compiler  # noqa: F401


def random_tree(seed, rows=6, width=14, vocabulary=97):
    """Each row branches off an earlier one, repeats it or stops short of it, and has labels of its own."""
    random = np.random.default_rng(seed)
    input_ids = [random.integers(vocabulary, size=width - 2)]
    while len(input_ids) < rows:
        parent = input_ids[random.integers(len(input_ids))]
        kept = parent[: random.choice([len(parent), random.integers(2, len(parent) + 1)])]
        added = random.choice([0, random.integers(width - len(kept) + 1), width - len(kept)])
        input_ids.append(np.concatenate([kept, random.integers(vocabulary, size=added)]))
    labels = [np.where(random.random(len(row)) < 0.2, random.integers(vocabulary), row) for row in input_ids]
    for row in labels:
        row[:-1][random.random(len(row) - 1) < 0.3] = -100
    return Batch(input_ids, labels, groups=[7, 2, 7, 5, 2, 7] if rows == 6 else None)


@given(st.integers(0, 10**6), st.integers(1, 30), st.integers(14, 60), st.sampled_from([None, 1, 3]))
def test_lines_hold_every_row_once_within_their_limits(seed, rows, most_tokens, most_rows):
    batch = random_tree(seed, rows, vocabulary=3)
    tree = Tree.of(batch)
    assert tree.tokens == len({tuple(row[:end]) for row in batch.input_ids for end in range(1, len(row) + 1)})
    assert sorted(row for rank in range(3) for row in tree.part(rank, 3)) == list(range(rows))
    lines = list(tree.lines(most_tokens, most_rows))
    assert sorted(row for line in lines for row in line.rows) == list(range(rows))
    for line in lines:
        assert len(line.input_ids) <= most_tokens and len(line.rows) <= (most_rows or rows)
        labels = np.concatenate([batch.labels[row][1:] for row in line.rows])
        assert line.targets[line.merged].tolist() == labels[labels != -100].tolist()
        for row, places in zip(line.rows, line.places, strict=True):
            assert line.input_ids[places].tolist() == batch.input_ids[row].tolist()
            assert line.position_ids[places].tolist() == list(range(len(places)))


@pytest.fixture(scope="module", params=["llama", "gemma2", "gpt2", "gpt_oss", "qwen3_moe"])
def sharing(request, tmp_path_factory):
    """Between them: windows shorter than the prefixes, caps, sinks, learned positions and a router's loss."""
    model = saved_model(folder := tmp_path_factory.mktemp("model"), request.param)
    with cpu_engine(folder, share_prefixes=True) as engine:
        yield engine, model


@settings(max_examples=6)
@given(st.integers(0, 10**6))
def test_losses_and_gradients_equal_plain_transformers(sharing, seed):
    engine, model = sharing
    batch = random_tree(seed)
    assert_same_loss_and_gradients(engine, model, batch)
    torch.testing.assert_close(engine.log_probabilities(batch), plain_log_probabilities(model, batch))


@pytest.mark.parametrize("choice", [*POLICIES.values(), {"offloaded_layers": 3, "uncheckpointed_layers": 0}])
def test_under_every_choice_of_the_plan_and_with_a_loss_of_ones_own(tmp_path, choice):
    model, batch = saved_model(tmp_path), random_tree(1)
    with cpu_engine(tmp_path, share_prefixes=True, placement="host", **choice) as engine:
        assert_same_loss_and_gradients(engine, model, batch)
        model.zero_grad()
        joined(range(6), plain_log_probabilities(model, batch)).backward()
        engine.backward(batch, loss=joined)
        assert_same_gradients(dict(engine.named_gradients()), {name: p.grad for name, p in model.named_parameters()})


def test_by_default_only_rows_that_share_enough_become_a_tree_and_only_their_work_counts():
    opening = list(range(11))
    with cpu_engine(small_config(), share_prefixes=Settings.share_prefixes) as engine:
        assert engine.backward(Batch([[row, *opening] for row in range(6)])).shared is None
        shared = engine.backward(batch := Batch([[*opening, row] for row in range(6)])).shared
        assert (sum(shared.prefixes), shared.targets) == (5 * 11, 5 * 10)
        flops = FlopCounter(engine._decoder)
        equal = Batch([opening] * 6)
        assert flops.count(equal, engine.backward(equal).shared) == flops.count(Batch([opening]))
        assert flops.count(batch, shared) < flops.count(batch) / 3


@pytest.mark.parametrize(
    ("config", "choices", "reason"),
    [
        (lambda: small_config(attention_dropout=0.1), {}, "dropout"),
        (lambda: small_config("mixtral", router_jitter_noise=0.1), {}, "dropout"),
        (lambda: small("qwen3_5_text"), {}, "recurrent"),
        (small_config, {"slice_tokens": 5}, "slices"),
    ],
)
def test_where_it_would_not_be_exact_it_is_off_and_the_plan_says_why(config, choices, reason):
    with pytest.warns(SettingWarning, match=reason), cpu_engine(config(), share_prefixes=True, **choices) as engine:
        assert reason in engine.summary()
        assert engine.backward(random_tree(0)).shared is None


@pytest.mark.slow
def test_a_new_tree_does_not_compile_again():
    with cpu_engine(small_config(num_hidden_layers=2), share_prefixes=True, compile=True) as engine:
        graphs = []
        for seed in range(5):
            engine.backward(random_tree(seed, rows=6 - seed))
            graphs.append(counters["stats"]["unique_graphs"])
    assert len(set(graphs)) == 1


@pytest.mark.gpu
@pytest.mark.parametrize(
    ("family", "compiled", "size"), [("qwen2", True, 64), ("qwen2", False, 8), ("gpt_oss", False, 64)]
)
def test_on_a_gpu_the_flash_kernels_track_fp32(tmp_path, family, compiled, size):
    """Every token goes to every expert, since rounding would otherwise change some choices."""
    experts = {"num_local_experts": 4, "num_experts_per_tok": 4} if family == "gpt_oss" else {}
    kinds = {"layer_types": ["sliding_attention", "full_attention"], "max_position_embeddings": 512}
    model = saved_model(tmp_path, family, num_hidden_layers=2, head_dim=size, **experts, **kinds)
    choices = {"batch_size": 24, "seq_len": 300, "compile": compiled, "uncheckpointed_layers": 0}
    with cpu_engine(tmp_path, device="cuda", share_prefixes=True, **choices) as engine:
        for batch in (random_tree(seed, rows=24, width=300) for seed in range(2)):
            loss, _, gradients = PlainTrainer(model, lr=0).step(batch)
            assert engine.backward(batch).loss == pytest.approx(loss, rel=2e-3)
            assert_same_gradients(dict(engine.named_gradients()), gradients, tolerance=5e-2)
