from fnmatch import fnmatchcase

import pytest
import torch
from torch.utils.flop_counter import FlopCounterMode

from megatrain import Batch
from megatrain.config.schema import Config
from megatrain.launch import child
from megatrain.launch.record import Record
from megatrain.model.decoder import Decoder
from megatrain.model.flops import FlopCounter, paper_flops_per_token
from tests.reference import plain_loss, saved_model, small_config


def test_flops_equal_pytorchs_count_less_the_masked_scores_and_the_last_logits(tmp_path):
    batch, model = Batch([range(10)]), saved_model(tmp_path)
    with FlopCounterMode(display=False) as counter:
        plain_loss(model, batch).backward()
    masked, last_logits, rotary = 5 * 12 * 32 * 45, 6 * 97 * 32, 2 * 4 * 10
    ours = FlopCounter(Decoder(small_config(), torch.float32)).count(batch)
    assert ours == pytest.approx(counter.get_total_flops() - masked - last_logits, abs=rotary)


@pytest.mark.parametrize(
    ("frozen", "layers_reached"),
    [(["*embed_tokens*", "*.layers.[01].*"], 3), (["*.mlp.*", "lm_head.*"], 5), (["model.*"], 0)],
)
def test_what_freezing_saves_earns_no_flops(tmp_path, frozen, layers_reached):
    batch, model = Batch([range(10)]), saved_model(tmp_path)
    for name, parameter in model.named_parameters():
        parameter.requires_grad = not any(fnmatchcase(name, glob) for glob in frozen)
    with FlopCounterMode(display=False) as counter:
        plain_loss(model, batch).backward()
    masked = (5 * 4 + layers_reached * 8) * 32 * 45
    last_logits, rotary = (6 if layers_reached == 3 else 4) * 97 * 32, 2 * 4 * 10
    decoder = Decoder(small_config(), torch.float32, frozen=frozen)
    assert FlopCounter(decoder).count(batch) == pytest.approx(
        counter.get_total_flops() - masked - last_logits, abs=rotary
    )
    assert 2 * decoder.parameters < paper_flops_per_token(decoder, Config()) < 6 * decoder.parameters


def test_a_sliding_window_earns_fewer_flops():
    sliding, full = (FlopCounter(Decoder(small_config("mistral", sliding_window=w), torch.float32)) for w in (4, None))
    batch = Batch([range(10)])
    assert full.count(batch) - sliding.count(batch) == 5 * 12 * 32 * (55 - 34)


def test_the_allocators_retries_are_kept_for_each_step(monkeypatch):
    record, counts = Record(config={}, environment={}, machine_id=""), iter([0, 2])
    monkeypatch.setattr(torch.cuda, "memory_stats", lambda: {"num_alloc_retries": next(counts)})
    for has_gpu in (False, True, True):
        monkeypatch.setattr(torch.cuda, "is_initialized", lambda has_gpu=has_gpu: has_gpu)
        record.update({"allocator_retries": child._allocator_retries()})
    assert record.allocator_retries == [0, 2]


def test_neither_padding_nor_warm_up_counts_as_throughput():
    record = Record(config={}, environment={}, machine_id="", paper_flops_per_token=6 * 10**12)
    step = {"loss": 1, "grad_norm": 1, "skipped": False, "tokens": Batch([[1] * 3, [1] * 5]).tokens, "flops": 6e12}
    step["computed_tokens"] = step["tokens"]
    record.update({"step": {**step, "seconds": 50, "timed": False}})
    record.update({"step": {**step, "seconds": 2, "timed": True}})
    record.compute_rates()
    assert (record.tokens_per_second, record.tflops, record.tflops_paper) == (4, 3, 24)
