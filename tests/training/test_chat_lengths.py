"""Random rows of chat lengths, and what a run chooses for uneven rows."""

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from megatrain import Batch, Settings
from megatrain.batch import count_targets, split_for
from megatrain.data.sources import RandomTokens
from megatrain.model.attention import packs_faster
from tests.command import QUICK, run_in_process
from tests.reference import small_config

CHAT = ("data.lengths=chat", "train.steps=2", "train.batch_size=3", "train.seq_len=1024", "model.layers=1")


def test_lengths_are_log_normal_and_the_last_three_fifths_are_targets():
    source = RandomTokens(100, 2000, 4096, 0, "chat")
    batch = source.batch(0)
    low, median, high = np.quantile(batch.lengths, [0.1587, 0.5, 0.8413])
    assert (median, np.log(high / low) / 2) == pytest.approx((600, 0.8), rel=0.06)
    assert min(batch.lengths) >= 32 and max(batch.lengths) == 4096
    for input_ids, labels in zip(batch.input_ids, batch.labels, strict=True):
        targets = count_targets(labels)
        assert targets == round(0.6 * len(labels)) and (labels[-targets:] == input_ids[-targets:]).all()
    assert source.batch(0).lengths == batch.lengths != source.batch(1).lengths
    assert source.most_tokens(3) == max(source.batch(step).tokens for step in range(3))


@pytest.mark.slow
def test_rates_count_real_tokens_and_packing_keeps_the_loss():
    padded, packed = (run_in_process(*CHAT, "train.dtype=fp32", f"data.pack={pack}") for pack in ("false", "true"))
    expected = [RandomTokens(512, 3, 1024, 0, "chat").batch(step).tokens for step in range(2)]
    assert padded.step_tokens == packed.step_tokens == expected
    assert packed.losses == pytest.approx(padded.losses, rel=1e-5)


@pytest.mark.slow
def test_uneven_rows_are_packed_unasked_where_that_is_faster(monkeypatch):
    monkeypatch.setattr("megatrain.training.job.packs_faster", lambda *_: True)
    assert run_in_process(*CHAT).plan["attention"] == "packed"
    assert not run_in_process(*CHAT, "data.pack=false").config["data"]["pack"]
    assert not run_in_process(*QUICK, "model.name=shape").config["data"]["pack"]  # full rows


@pytest.mark.parametrize(
    ("family", "device", "dtype", "expected"),
    [
        ("llama", "cuda", torch.bfloat16, True),
        ("gpt_oss", "cuda", torch.bfloat16, True),
        ("llama", "cuda", torch.float32, False),
        ("llama", "cpu", torch.bfloat16, False),
        ("gemma2", "cuda", torch.bfloat16, False),
        ("bloom", "cuda", torch.bfloat16, False),
    ],
)
def test_packing_is_faster_with_the_flash_kernel(monkeypatch, family, device, dtype, expected):
    monkeypatch.setattr(torch.cuda, "get_device_capability", lambda _: (9, 0))
    assert packs_faster(small_config(family), torch.device(device), dtype) == expected


@given(st.lists(st.integers(2, 4096), min_size=1, max_size=80), st.integers(1, 8), st.booleans())
def test_the_plan_has_room_for_a_steps_padding(lengths, micro_batch, pack):
    settings = Settings(batch_size=len(lengths), seq_len=4096, batch_tokens=sum(lengths), pack=pack)
    parts = split_for(Batch([np.ones(length, int) for length in lengths]), settings, micro_batch, has_gpu=True)
    assert sum(part.input_ids.size for part in parts) <= settings.full_rows * 4096
