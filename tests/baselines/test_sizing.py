"""The estimates of what DeepSpeed fits, against its published runs."""

import json
from dataclasses import replace
from pathlib import Path

import pytest
import torch

from megatrain import Unsupported
from megatrain.baselines import locked_memory
from megatrain.baselines.plain import Setup
from megatrain.baselines.sizing import size_native, size_zero
from megatrain.config.migration import migrated
from megatrain.config.parsing import parse_config
from megatrain.config.schema import TUNED_BASELINES
from megatrain.model.decoder import Decoder
from megatrain.training.opening import open_model
from tests.command import ROOT, composed

H100_BYTES = 84.3e9


def sized(config, gpu_bytes=H100_BYTES, size=size_zero, **settings):
    model, settings = open_model(config)[0], replace(config.settings(), **settings)
    setup = Setup(model, None, settings, torch.device("cuda"), torch.bfloat16, Path(), None, gpu_bytes)
    return size(setup, Decoder(model, torch.bfloat16, settings.seq_len), config.system)


@pytest.mark.parametrize(
    "file",
    [
        file
        for folder in ("published/*", "supporting/headline", "supporting/chat")
        for name in TUNED_BASELINES
        for file in sorted(ROOT.glob(f"results/{folder}/*-{name}-*.json"))
    ],
    ids=lambda file: file.stem[-6:],
)
def test_with_liger_what_ran_is_estimated_to_fit_and_only_what_needed_remedies_gets_them(file):
    record = json.loads(file.read_text())
    sizing = sized(parse_config(migrated(record)["config"]), record["environment"]["gpu_memory_gb"] * 1e9)
    assert sizing.most_rows >= record["plan"]["micro_batch_size"]
    assert sizing.offloads_inputs == (record["status"] != "ok" or record["plan"].get("offloads_inputs", False))


@pytest.mark.parametrize(
    ("model", "ratio", "on_gpu"), [("reference", 1, False), ("reference", 0.6, True), ("32b", 0.97, False)]
)
def test_partial_offloading_keeps_the_weights_on_the_gpu_if_they_fit(model, ratio, on_gpu):
    sizing = sized(composed("system=zero3_tuned", f"model={model}", f"system.offload_ratio={ratio}"))
    assert sizing.weights_on_gpu == on_gpu
    assert sizing.most_rows >= (96 if model == "reference" else 1)


def test_only_stock_zero3_recomputes_more_than_it_must():
    def uncheckpointed(system, batch):
        sizing = sized(composed(f"system={system}", "model=reference", f"train.batch_size={batch}"))
        assert sizing.gpu_bytes <= H100_BYTES
        return sizing.uncheckpointed_layers

    assert (
        uncheckpointed("zero3", 16) == 0 < uncheckpointed("zero3_tuned", 96) < uncheckpointed("zero3_tuned", 16) == 12
    )


@pytest.mark.parametrize(
    ("overrides", "gpu_bytes", "rows", "uncheckpointed"),
    [
        (["model=reference", "train.batch_size=16"], H100_BYTES, 16, 12),
        (["model=reference"], H100_BYTES, 32, 12),
        (["model=reference", "train.micro_batch_size=96"], H100_BYTES, 96, 3),
        (["model=7b"], H100_BYTES, 16, 21),  # 23 fit, but then fill the card
        (["model=7b"], 40e9, 48, 0),  # recomputing nothing would take 24 micro-batches
    ],
)
def test_reflow_gets_smaller_micro_batches_only_where_they_save_enough_recomputing(
    overrides, gpu_bytes, rows, uncheckpointed
):
    sizing = sized(composed("system=reflow", *overrides), gpu_bytes)
    assert (sizing.rows, sizing.uncheckpointed_layers) == (rows, uncheckpointed)
    assert sizing.gpu_bytes <= gpu_bytes


def test_reflow_takes_a_step_of_chat_rows_at_once_where_it_would_split_as_many_full_rows():
    chat = composed("system=reflow", "model=7b", "train.batch_size=64", "train.seq_len=4096")
    assert sized(chat, pack=True, batch_tokens=15 * 4096).rows == 15
    assert sized(chat, batch_size=15).rows < 15


def test_ligers_loss_gives_native_larger_micro_batches():
    def rows(liger):
        return sized(composed("system=native_tuned", "model=3b", f"system.liger={liger}"), size=size_native).rows

    assert rows(liger=True) == 48 > rows(liger=False)


def test_a_limit_on_locked_memory_is_named_with_its_remedy(monkeypatch):
    monkeypatch.setattr(locked_memory.resource, "getrlimit", lambda _: (2**16, 2**20))
    monkeypatch.setattr(locked_memory.resource, "setrlimit", lambda *_: None)
    assert not locked_memory._is_refused(4096)
    monkeypatch.setattr(locked_memory, "_is_refused", lambda _: True)
    locked_memory.allow_locking(2**20)
    with pytest.raises(Unsupported, match="ulimit -l unlimited"):
        locked_memory.allow_locking(10**9)
