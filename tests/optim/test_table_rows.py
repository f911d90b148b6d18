"""The embedding's rows are updated when a batch needs them, and the result does not depend on when."""

import threading

import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from megatrain import Batch
from megatrain.kernels.optimizers import adamw_cpu
from megatrain.model.decoder import Decoder
from megatrain.model.families import families_with
from megatrain.optim import optimizer
from megatrain.runtime import models as pipeline
from tests.model.small import small_whole
from tests.reference import VOCABULARY, cpu_engine, small_config, uneven_batch, whole_state


def hold_updates_until_a_batch_comes(patch):
    """Otherwise so small a model's update would be over before the next batch asks for anything."""
    gate, update, prioritize, start = (
        threading.Event(),
        adamw_cpu.update,
        optimizer.Optimizer.prioritize,
        optimizer.Optimizer.start,
    )
    patch.setattr(optimizer, "CHUNK", 500)
    patch.setattr(pipeline.Ranks, "own_cores", lambda _: 2)
    patch.setattr(adamw_cpu, "update", lambda *given: gate.wait(60) and update(*given))
    patch.setattr(optimizer.Optimizer, "start", lambda *given: gate.clear() or start(*given))
    patch.setattr(optimizer.Optimizer, "prioritize", lambda *given: prioritize(*given) or gate.set())


def trained(family, batches, **choices):
    with cpu_engine(small_config(family, num_hidden_layers=2), placement="host", lr=1e-2, **choices) as model:
        losses = [model.step(batch).loss if trains else model.evaluate(batch) for trains, batch in batches]
        return [*losses, model.evaluate(uneven_batch(9))], whole_state(model)


@pytest.mark.slow
@settings(max_examples=15)
@given(
    family=st.sampled_from(["llama", "mixtral", "gpt_neox"]),
    steps=st.lists(st.tuples(st.booleans(), st.integers(1, 6), st.integers(0, 99)), min_size=2, max_size=5),
    choices=st.fixed_dictionaries(
        {
            "dtype": st.sampled_from(["fp32", "bf16"]),
            "weights": st.sampled_from(["fp32", "bf16"]),
            "accumulation_size": st.sampled_from([1, 6]),
            "pack": st.booleans(),
        }
    ),
)
def test_prioritized_rows_give_the_same_bits_as_an_update_that_ends_first(family, steps, choices):
    batches = [(trains, uneven_batch(seed, rows)) for trains, rows, seed in [(True, 6, 0), *steps]]
    expected_losses, expected_state = trained(family, batches, overlap_update=False, **choices)
    with pytest.MonkeyPatch.context() as patch:
        hold_updates_until_a_batch_comes(patch)
        losses, state = trained(family, batches, **choices)
    assert losses == expected_losses
    assert torch.equal(state, expected_state)


def test_the_head_is_reached_before_other_rows_are_updated_and_their_gradient_is_kept_for_them(monkeypatch):
    batches = [(True, uneven_batch(0)), (True, Batch([[5, 6, 7]]))]
    expected = trained("llama", batches, overlap_update=False)[1]
    reached_head, early, in_rows, logits = threading.Event(), [], adamw_cpu._in_rows, Decoder.logits

    def watched(kernel, rows, *others):
        if len(rows) == VOCABULARY and rows.sum() > 4:
            assert reached_head.wait(60)
        elif len(rows) == VOCABULARY:
            early.append(np.flatnonzero(rows).tolist())
        in_rows(kernel, rows, *others)

    hold_updates_until_a_batch_comes(monkeypatch)
    monkeypatch.setattr(optimizer, "CHUNK", 4000)
    monkeypatch.setattr(adamw_cpu, "_in_rows", watched)
    with cpu_engine(small_config(num_hidden_layers=2), placement="host", lr=1e-2) as model:
        model.step(batches[0][1])
        monkeypatch.setattr(Decoder, "logits", lambda *given: reached_head.set() or logits(*given))
        model.step(batches[1][1])
        assert early == [[0, 5, 6, 7]]
        model.evaluate(Batch([[5, 6]]))
        assert torch.equal(whole_state(model), expected)


@pytest.mark.parametrize("family", families_with("sparse_embedding"))
def test_a_listed_family_reads_only_its_tokens_rows(family):
    config = small_whole(family, tie_word_embeddings=False)
    config.tie_word_embeddings = False
    decoder = Decoder(config, torch.float32)
    table, flat = decoder.embedding.table, torch.ones(decoder.embedding.size)
    flat[: table.rows * table.width].view(table)[7:] = torch.nan
    assert decoder.embedding.bind(flat)[0].shape == table
    assert decoder.embedding.entries[0].decays
    assert decoder.embed(torch.arange(7)[None])[0].isfinite().all()


@pytest.mark.parametrize("config", [small_config(tie_word_embeddings=True), small_config("bloom")])
def test_a_tied_table_and_an_unlisted_familys_are_updated_whole(config):
    assert Decoder(config, torch.float32).embedding.table is None
