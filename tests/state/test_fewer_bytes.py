"""The update in backward and the disk change where state lies and when it moves, and never a bit of the result."""

import errno
import os
import resource
import time
from dataclasses import replace

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from megatrain import Engine, InputError, MegaTrainError, Settings
from megatrain.hardware.disks import BLOCK_BYTES
from megatrain.kernels.optimizers import adamw_cpu
from megatrain.optim import optimizer
from megatrain.state.disk import Disk
from tests.kernels.optimizers.test_adamw import DEVICES
from tests.programs.test_exactness import force_policy
from tests.reference import ROWS, WIDTH, cpu_engine, small_config, uneven_batch, whole_state

RULES = {"adamw": {}, "int8": {"moments": "int8"}, "adafactor": {"optimizer": "adafactor"}}
ALL_ON_DISK = {"resident_units": 0, "optimizer_on_disk": 7, "weights_on_disk": 7}


def trained(config, policy, **choices):
    choices = {"clip": 0, "lr": 1e-3, "device": "cpu", "compile": False, "micro_batch_size": 4, **choices}
    with pytest.MonkeyPatch.context() as patch:
        force_policy(patch, **policy)
        with Engine(config, Settings(batch_size=ROWS, seq_len=WIDTH, **choices)) as engine:
            results = [engine.step(uneven_batch(step)) for step in range(3)]
            return (results, engine.evaluate(uneven_batch(9))), whole_state(engine)


def assert_same(ours, theirs):
    assert ours[0] == theirs[0]
    assert torch.equal(ours[1], theirs[1])


@pytest.mark.slow
@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize("rule", RULES)
@pytest.mark.parametrize(("family", "weights"), [("llama", "fp32"), ("qwen2", "bf16"), ("gpt_oss", "fp32")])
def test_in_backward_and_on_disk_give_the_defaults_bits(tmp_path, family, weights, rule, device):
    config, same = small_config(family), {**RULES[rule], "weights": weights, "dtype": "bf16", "device": device}
    same |= {"uncheckpointed_layers": 0}
    default = trained(config, {"resident_units": 0}, **same)
    assert_same(trained(config, {"resident_units": 3}, **same, update_in_backward=True), default)
    assert_same(trained(config, ALL_ON_DISK, **same, disk_dir=tmp_path), default)
    if rule != "adafactor":
        assert_same(trained(config, {"resident_units": 0, "gradients_on_disk": 4}, **same, disk_dir=tmp_path), default)
    mixed = {"resident_units": 1, "optimizer_on_disk": 4, "weights_on_disk": 2}
    assert_same(trained(config, mixed, **same, disk_dir=tmp_path, update_in_backward=True), default)
    assert not list(tmp_path.iterdir())


@settings(max_examples=25)
@given(
    layers=st.integers(1, 4),
    tied=st.booleans(),
    counts=st.lists(st.integers(0, 6), min_size=4, max_size=4),
    rule=st.sampled_from(list(RULES)),
    in_backward=st.booleans(),
    same=st.fixed_dictionaries(
        {
            "dtype": st.sampled_from(["fp32", "bf16"]),
            "weights": st.sampled_from(["fp32", "bf16"]),
            "uncheckpointed_layers": st.integers(0, 4),
            "depth_first_size": st.none() | st.just(4),
            "clip": st.sampled_from([0, 0.1]),
        }
    ),
    overlap=st.fixed_dictionaries(
        {
            "weight_slots": st.integers(1, 2),
            "gradient_slots": st.integers(1, 2),
            "overlap_update": st.booleans(),
            "share_update": st.booleans(),
        }
    ),
)
@pytest.mark.slow
def test_any_mix_gives_the_defaults_bits(tmp_path_factory, layers, tied, counts, rule, in_backward, same, overlap):
    config = small_config(num_hidden_layers=layers, tie_word_embeddings=tied)
    same = {**same, **RULES[rule], "clip": 0 if in_backward else same["clip"]}
    resident = counts[0]
    weights_on_disk, on_disk = sorted(min(count, max(0, layers + 2 - tied - resident)) for count in counts[1:3])
    policy = {"resident_units": resident, "optimizer_on_disk": on_disk, "weights_on_disk": weights_on_disk}
    if rule != "adafactor" and not in_backward:
        policy["gradients_on_disk"] = min(counts[3], max(0, layers + 2 - tied - resident))
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(optimizer, "DISK_CHUNK", 2 * BLOCK_BYTES * (64 if rule == "int8" else 1))
        ours = trained(
            config, policy, **same, **overlap, update_in_backward=in_backward, disk_dir=tmp_path_factory.mktemp("disk")
        )
    assert_same(ours, trained(config, {"resident_units": resident}, **same))


def test_the_cpus_own_threads_update_units_with_only_their_gradient_on_disk(tmp_path, monkeypatch):
    """The few threads that serve the disk would otherwise do most of the model's arithmetic."""
    names, update = set(), optimizer.Optimizer._update_on_disk
    monkeypatch.setattr(optimizer, "DISK_THREADS", 0)
    monkeypatch.setattr(optimizer.Optimizer, "_update_on_disk", lambda *args: names.add(args[2].name) or update(*args))
    ours = trained(small_config(), {"resident_units": 0, "gradients_on_disk": 4}, disk_dir=tmp_path)
    assert len(names) == 4
    assert_same(ours, trained(small_config(), {"resident_units": 0}))


def test_gradients_on_disk_accumulate_as_those_in_memory_do(tmp_path):
    config, same = small_config(tie_word_embeddings=True), {"micro_batch_size": 1, "accumulation_size": 2}
    ours = trained(config, {"resident_units": 0, "gradients_on_disk": 6}, **same, disk_dir=tmp_path)
    assert_same(ours, trained(config, {"resident_units": 0}, **same))


def test_a_slow_update_does_not_lose_its_gradient_to_a_later_layer(monkeypatch):
    default, update = trained(small_config(), {"resident_units": 0}), adamw_cpu.update
    monkeypatch.setattr(adamw_cpu, "update", lambda *given: time.sleep(0.03) or update(*given))
    assert_same(trained(small_config(), {"resident_units": 0}, update_in_backward=True), default)


def test_in_backward_keeps_no_gradient_with_the_state():
    with cpu_engine(small_config(), placement="host", clip=0, update_in_backward=True) as engine:
        assert all(state.gradient is None for state in engine._states.values())
        with pytest.raises(MegaTrainError, match="no halves"):
            engine.backward(uneven_batch(0))


@pytest.mark.parametrize("rule", RULES)
def test_in_backward_a_gradient_that_is_not_finite_never_reaches_a_result(tmp_path, rule):
    with cpu_engine(small_config(), placement="host", clip=0, update_in_backward=True, **RULES[rule]) as engine:
        *others, head = engine._states.values()
        head.weights[0] = torch.inf
        before = [state.master() for state in others]
        assert (engine.step(uneven_batch(0)).skipped, engine.updates) == (True, 0)
        assert all(map(torch.equal, before, (state.master() for state in others)))
        head.weights[0] = 0
        engine.save(tmp_path)
        engine.step(uneven_batch(0))
        expected = whole_state(engine)

        def spoil(place):
            if place.startswith("backward, layer 3"):
                engine._model.gradients._square_sum.fill_(torch.inf)

        engine.watch = spoil
        with pytest.raises(MegaTrainError, match="of the layer 2 is not finite"):
            engine.step(uneven_batch(0))
        with pytest.raises(MegaTrainError, match="failed partway"):
            next(engine.state_parts())
        engine.watch = None
        engine.resume(tmp_path)
        engine.step(uneven_batch(0))
        assert torch.equal(whole_state(engine), expected)


@pytest.mark.parametrize(
    ("choices", "message"),
    [
        ({"update_in_backward": True}, "needs optim.clip=0"),
        ({"update_in_backward": True, "clip": 0, "accumulation_size": 2}, "stores no gradient"),
        ({"optimizer": "adafactor", "moments": "int8"}, "Adafactor has none"),
        ({"fold": 2, "placement": "host", "disk_dir": "offload"}, "fold times AdamW"),
    ],
)
def test_choices_that_cannot_go_together_are_refused(choices, message):
    with pytest.raises(InputError, match=message):
        cpu_engine(small_config(), **choices)


@pytest.mark.slow
def test_a_plan_takes_the_disk_only_when_it_must_and_knows_how_much(tmp_path):
    config = small_config(hidden_size=512, intermediate_size=2048, num_hidden_layers=12)  # outweighs the disk buffers
    roomy = Settings(
        batch_size=2, seq_len=8, device="cpu", disk_dir=tmp_path, placement="host", uncheckpointed_layers=0
    )
    with pytest.warns(UserWarning, match="everything fits"), Engine(config, roomy) as engine:
        whole = engine.plan
    with Engine(config, replace(roomy, host_gb=whole.host_bytes / 1e9 - 0.02)) as engine:
        assert whole.disk_bytes == 0 < engine.plan.disk_bytes == pytest.approx(engine._model.disk._size_bytes, rel=0.01)


def test_a_disk_without_room_is_found_before_the_first_step(tmp_path, monkeypatch):
    force_policy(monkeypatch, **ALL_ON_DISK)
    limits = resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (100_000, limits[1]))
    try:
        with pytest.raises(MegaTrainError, match=r"Cannot keep state in disk_dir=.*too large"):
            cpu_engine(small_config(), disk_dir=tmp_path)
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)
    assert not list(tmp_path.iterdir())


@pytest.mark.slow
@pytest.mark.parametrize("call", ["preadv", "pwritev"])
@pytest.mark.parametrize("rule", ["adamw", "adafactor"])
@pytest.mark.parametrize("weights_on_disk", [0, 7])
def test_a_disk_that_fails_in_a_step_gives_a_clear_error_and_no_torn_state_to_save(
    tmp_path, monkeypatch, call, rule, weights_on_disk
):
    def fail(*_):
        raise OSError(errno.EIO, os.strerror(errno.EIO))

    force_policy(monkeypatch, **ALL_ON_DISK | {"weights_on_disk": weights_on_disk})
    choices = {**RULES[rule], "dtype": "bf16", "clip": 0, "update_in_backward": True, "overlap_update": False}
    with cpu_engine(small_config(), disk_dir=tmp_path, **choices) as engine:
        engine.step(uneven_batch(0))
        before = whole_state(engine)
        with monkeypatch.context() as patch:
            patch.setattr(os, call, fail)
            with pytest.raises(MegaTrainError, match="Input/output error"):
                engine.step(uneven_batch(1))
        if call == "preadv" and weights_on_disk:  # the first upload fails, before any unit is updated
            assert torch.equal(whole_state(engine), before)
        else:
            with pytest.raises(MegaTrainError):
                next(engine.state_parts())


@given(st.lists(st.tuples(st.integers(0, 5000), st.integers(1, 3000)), max_size=6))
def test_an_array_on_disk_behaves_like_one_in_memory(tmp_path_factory, writes):
    disk = Disk(str(tmp_path_factory.mktemp("disk")))
    arrays, plain = [disk.allocate(5001, torch.int16) for _ in range(2)], torch.zeros(5001, dtype=torch.int16)
    for value, (start, length) in enumerate(writes, 1):
        stretch = slice(start, start + length)
        plain[stretch] = value
        arrays[0][stretch] = plain[stretch]
    assert torch.equal(arrays[0][:], plain)
    assert not arrays[1][:].any()
    disk.close()
