"""Attention without masks, and packed rows."""

from itertools import pairwise

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from megatrain import Batch, Unsupported
from megatrain.batch import pack
from megatrain.kernels.attention import blocks as block_attention
from megatrain.kernels.attention import packed as kernel
from megatrain.model.families import families_with
from megatrain.programs.micro_batches import InFlight
from tests.command import QUICK, run_in_process
from tests.model import survey
from tests.model.small import small_whole
from tests.reference import (
    FAMILIES,
    assert_same_loss_and_gradients,
    assert_trains_like,
    cpu_engine,
    plain_loss,
    saved_model,
    small_config,
    uneven_batch,
)

UNPACKABLE = ["bloom"]


def plain_attention(query, key, value, sinks, bounds, window, cap):
    outputs = []
    for start, end in pairwise(bounds):
        queries, keys, values = (part[start:end].transpose(0, 1) for part in (query, key, value))
        keys, values = (part.repeat_interleave(len(queries) // len(part), dim=0) for part in (keys, values))
        scores = queries @ keys.mT * 0.3
        scores = (scores / cap).tanh() * cap if cap else scores
        seen = torch.ones_like(scores).tril().triu(1 - (window or end)).bool()
        scores = scores.masked_fill(~seen, -torch.inf)
        if sinks is not None:
            scores = torch.cat([scores, sinks[:, None, None].expand(-1, end - start, 1)], dim=-1)
        outputs.append((scores.softmax(dim=-1)[..., : end - start] @ values).transpose(0, 1))
    return torch.cat(outputs)


def assert_equals_plain(lengths, window, cap, with_sinks, tolerance, size=16, **kind):
    torch.manual_seed(0)
    bounds = torch.tensor([0, *lengths], device=kind.get("device")).cumsum(0).int()
    shapes = [(sum(lengths), heads, size) for heads in (4, 2, 2)] + [(4,)] * with_sinks
    ours = [torch.randn(shape, **kind, requires_grad=True) for shape in shapes]
    theirs = [part.detach().double().requires_grad_() for part in ours]
    output = kernel.row_attention(*[*ours, None][:4], bounds, max(lengths), 0.3, window, cap, 0.0)[0]
    expected = plain_attention(*[*theirs, None][:4], bounds.tolist(), window, cap)
    gradient = torch.randn_like(output)
    found = [output, *torch.autograd.grad(output, ours, gradient)]
    for one, other in zip(found, [expected, *torch.autograd.grad(expected, theirs, gradient.double())], strict=True):
        assert (one - other).norm() <= tolerance * (other.norm() + 1)


@given(
    lengths=st.lists(st.integers(1, 50), min_size=1, max_size=4),
    window=st.integers(0, 40),
    cap=st.sampled_from([0.0, 1.5]),
    with_sinks=st.booleans(),
)
def test_attention_in_blocks_equals_plain_attention(lengths, window, cap, with_sinks):
    with pytest.MonkeyPatch.context() as monkeypatch:
        monkeypatch.setattr(block_attention, "_BLOCK_SCORES", 1)
        assert_equals_plain(lengths, window, cap, with_sinks, 1e-5)


@pytest.mark.gpu
@pytest.mark.parametrize(("window", "with_sinks"), [(0, False), (0, True), (1, True), (5, False), (128, True)])
def test_flash_attention_equals_plain_attention(monkeypatch, window, with_sinks):
    monkeypatch.delattr(kernel, "blocks_of")
    assert_equals_plain([3, 300, 1, 130], window, 0.0, with_sinks, 2e-2, device="cuda", dtype=torch.bfloat16)


@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
def test_backward_uses_the_dropout_masks_of_forward(device):
    """With the rows of the identity for values, the output is the weights, and the values' gradient their transpose."""
    query, bounds = torch.randn(32, 1, 32, device=device).bfloat16(), torch.tensor([0, 32], device=device).int()
    value = torch.eye(32, device=device).bfloat16()[:, None].requires_grad_()
    weights = kernel.row_attention(query, query, value, None, bounds, 32, 0.01, 0, 0.0, 0.5)[0]
    (gradient,) = torch.autograd.grad(weights, value, value.detach())
    assert 200 < weights.count_nonzero() < 330  # of 528
    assert weights.float().sum().item() == pytest.approx(32, rel=0.2)
    torch.testing.assert_close(gradient[:, 0].T, weights[:, 0], rtol=2e-2, atol=0)


def test_packed_rows_restart_their_positions_and_do_not_see_each_other(tmp_path):
    model, batch = saved_model(tmp_path), Batch([[5, 6, 7], [8, 9, 10, 11]])
    (line,) = pack(batch, most_rows=2, most_tokens=8)
    micro = InFlight.start(0, line, torch.device("cpu"))
    assert micro.packing["position_ids"].tolist() == [[0, 1, 2, 0, 1, 2, 3]]
    assert micro.targets.tolist() == [6, 7, 9, 10, 11]
    with cpu_engine(tmp_path, pack=True) as engine:
        assert engine.evaluate(batch) == pytest.approx(plain_loss(model, batch).item(), rel=1e-6)


@pytest.mark.parametrize("family", [family for family in FAMILIES if family not in UNPACKABLE])
def test_packed_rows_give_the_plain_loss_and_gradients(tmp_path, family):
    model = saved_model(tmp_path, family)
    with cpu_engine(tmp_path, pack=True, micro_batch_size=4, uncheckpointed_layers=2) as engine:
        for seed in range(2):
            assert_same_loss_and_gradients(engine, model, uneven_batch(seed))


@pytest.mark.parametrize("family", sorted(set(families_with("replaceable_attention")) - FAMILIES.keys()))
@pytest.mark.slow
def test_every_further_listed_family_can_be_packed_and_sliced(tmp_path, family):
    """The long row is sliced, and the two short ones share a line. Layers that share keys cannot be sliced."""
    survey.save(small_whole(family), tmp_path)
    batch = Batch([range(3, 17), range(20, 24), range(30, 34)])
    with cpu_engine(tmp_path, pack=True, slice_tokens=None if "gemma4" in family else 8) as engine:
        assert_same_loss_and_gradients(engine, survey.load(tmp_path), batch)


def test_a_step_with_more_tokens_than_planned_goes_in_waves(tmp_path):
    model = saved_model(tmp_path)
    with cpu_engine(tmp_path, pack=True, lr=1e-3, batch_tokens=20) as engine:
        assert len(engine._executor.division(uneven_batch(0)).steps()) > 1
        assert_trains_like(engine, model, steps=2)


@pytest.mark.parametrize("family", [*UNPACKABLE, "gptj"])
def test_a_model_that_would_mix_packed_rows_is_refused(family):
    changes = {"rotary_dim": 4} if family == "gptj" else {}
    with pytest.raises(Unsupported, match=f"cannot be packed for the model type '{family}'"):
        cpu_engine(small_config(family, **changes), pack=True)


@pytest.mark.parametrize("system", ["megatrain", "native"])
def test_packing_changes_no_loss_of_a_run(system):
    run = (*QUICK, "train.seq_len=200", "train.dtype=fp32", f"system={system}")
    padded, packed = run_in_process(*run), run_in_process(*run, "data.pack=true")
    assert packed.status == "ok"
    assert packed.losses == pytest.approx(padded.losses, rel=1e-5)
    assert packed.step_tokens == padded.step_tokens
