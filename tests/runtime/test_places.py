"""Where units go when the disk works beside the backward pass."""

import os
import threading
from collections import Counter
from itertools import pairwise

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from megatrain import Settings
from megatrain.model.decoder import Decoder
from megatrain.optim.formats import layout_for
from megatrain.planning.plan import Policy
from megatrain.planning.workload import Workload
from megatrain.runtime.places import places
from tests.kernels.optimizers.test_adamw import DEVICES
from tests.programs.test_exactness import force_policy
from tests.reference import cpu_engine, small_config, uneven_batch
from tests.state.test_fewer_bytes import assert_same, trained

ADAFACTOR = {"optimizer": "adafactor", "dtype": "bf16", "clip": 0}
INT8 = {"moments": "int8", "weights": "bf16", "dtype": "bf16", "clip": 0}
LAYERS = 24


@pytest.fixture(scope="module")
def decoders():
    config = small_config(num_hidden_layers=LAYERS)
    return [Decoder(config, torch.bfloat16, 16, False, False, freeze) for freeze in ((), ("*.layers.1?.mlp.*",))]


def placed(decoder, rule, resident, on_disk, in_backward):
    chosen = Settings(batch_size=1, seq_len=16, update_in_backward=in_backward, **rule)
    work = Workload(decoder.size(), chosen, layout_for(chosen, "bf16"), has_gpu=True)
    return places(decoder, work, Policy(resident, 1, 1, 1, 0, 64, optimizer_on_disk=on_disk))


@settings(max_examples=40)
@given(rule=st.sampled_from([ADAFACTOR, INT8]), resident=st.integers(0, LAYERS), on_disk=st.integers(1, LAYERS))
def test_layers_on_disk_are_evenly_spread_and_take_the_planned_memory(decoders, rule, resident, on_disk):
    on_disk = min(on_disk, LAYERS + 2 - resident)
    for decoder in decoders:
        spread, in_order = (placed(decoder, rule, resident, on_disk, in_backward) for in_backward in (True, False))
        assert [bool(in_order[layer].on_disk) for layer in decoder.layers[-on_disk:]] == [True] * on_disk
        sizes = [Counter((unit.size, unit.trained_size, each[unit]) for unit in each) for each in (spread, in_order)]
        assert sizes[0] == sizes[1]
    spread = placed(decoders[0], rule, resident, on_disk, in_backward=True)
    numbers = [-1] + [number for number, layer in enumerate(decoders[0].layers) if spread[layer].on_disk]
    assert {b - a for a, b in pairwise(numbers)} <= {LAYERS // on_disk, -(-LAYERS // on_disk)}


@pytest.mark.mostly_slow(5)
@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize(("rule", "tied"), [(ADAFACTOR, False), (ADAFACTOR, True), (INT8, False), (INT8, True)])
def test_spreading_and_reading_ahead_change_no_bit(tmp_path, rule, tied, device):
    config = small_config(num_hidden_layers=8, tie_word_embeddings=tied)
    same = {**rule, "update_in_backward": True, "device": device, "checkpoint_interval": 3}
    default = trained(config, {"resident_units": 10 - tied}, **same)
    for resident, on_disk in ((4, 3), (0, 10 - tied)):
        policy = {"resident_units": resident, "optimizer_on_disk": on_disk}
        assert_same(trained(config, policy, **same, disk_dir=tmp_path), default)


def test_the_disk_is_read_before_backward_begins(tmp_path, monkeypatch):
    force_policy(monkeypatch, resident_units=0, optimizer_on_disk=2)
    has_read, read, seen = threading.Event(), os.preadv, []
    with cpu_engine(small_config(), disk_dir=tmp_path, update_in_backward=True, **ADAFACTOR) as engine:
        monkeypatch.setattr(os, "preadv", lambda *given: has_read.set() or read(*given))
        engine.watch = lambda where: where.startswith("forward, layer 1 ") and seen.append(has_read.wait(20))
        engine.step(uneven_batch(0))
    assert seen == [True]


def test_backward_goes_on_while_adamw_waits_for_the_disk(tmp_path, monkeypatch):
    force_policy(monkeypatch, resident_units=0, optimizer_on_disk=1)
    at_first_layer, read, seen = threading.Event(), os.preadv, []
    with cpu_engine(small_config(), disk_dir=tmp_path, update_in_backward=True, **INT8) as engine:
        monkeypatch.setattr(os, "preadv", lambda *given: seen.append(at_first_layer.wait(10)) or read(*given))
        engine.watch = lambda where: where.startswith("backward, layer 1 ") and at_first_layer.set()
        engine.step(uneven_batch(0))
        engine.flush()
    assert set(seen) == {True}
