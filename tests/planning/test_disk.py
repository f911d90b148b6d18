"""State that just does not fit goes to a local disk by itself."""

import tempfile
from dataclasses import replace

import pytest
import torch

from megatrain import DoesNotFit
from megatrain.hardware.disks import LocalDisk, _measure, find_local_disk
from megatrain.hardware.machine import Resources
from megatrain.optim.formats import layout_for
from megatrain.planning import memory
from megatrain.planning.planner import Planner
from megatrain.programs import fitting
from tests.planning.test_search import REFERENCE, decoder
from tests.reference import cpu_engine, small_config, uneven_batch, whole_state

H100 = Resources(131 * 10**9, 84 * 10**9, 60 * 10**9)
SETTINGS = replace(REFERENCE, batch_size=96, placement="auto")


def planner(model="14b", rate=2.1e9, free_bytes=60 * 10**9, resources=H100):
    return Planner(decoder(model).size(), resources, layout_for, lambda: LocalDisk("/ssd", free_bytes, lambda: rate))


@pytest.mark.slow
def test_14b_on_an_h100_puts_a_small_part_on_the_disk_and_can_be_replayed():
    plan = planner().plan(SETTINGS)
    assert (plan.disk_dir, 0 < plan.disk_bytes < 30e9) == ("/ssd", True)
    assert plan.policy.gradients_on_disk > plan.policy.optimizer_on_disk == 0  # backward hides their writing
    assert planner().replay(plan, SETTINGS) == plan
    assert "/ssd" not in str(plan.for_record())
    assert planner("7b").plan(SETTINGS).disk_dir is None


@pytest.mark.parametrize(
    ("machine", "changes"),
    [({"model": "32b", "free_bytes": 10**12}, {}), ({"free_bytes": 10**9}, {}), ({}, {"disk_gb": 0})],
)
@pytest.mark.slow
@pytest.mark.usefixtures("without_remedies")
def test_no_disk_is_taken_for_much_state_without_room_or_when_it_is_forbidden(machine, changes):
    with pytest.raises(DoesNotFit):
        planner(**machine).plan(replace(SETTINGS, **changes))


@pytest.mark.slow
def test_a_disk_that_would_more_than_halve_the_rate_is_refused_with_remedies():
    with pytest.raises(DoesNotFit, match="times as long") as refusal:
        planner(rate=3e8).plan(SETTINGS)
    assert {"disk_dir": "offload"} in refusal.value.remedies


@pytest.mark.slow
def test_one_memory_is_counted_once():
    apart = Resources(120 * 10**9, 120 * 10**9)
    assert planner(resources=apart, free_bytes=0).best(SETTINGS)
    assert not planner(resources=replace(apart, is_unified=True), free_bytes=0).best(SETTINGS)
    plan = planner("7b", resources=replace(apart, is_unified=True), free_bytes=0).plan(SETTINGS)
    assert plan.host_bytes + plan.device_bytes <= 120e9


@pytest.mark.parametrize(
    ("mount", "is_taken"),
    [
        ("/dev/nvme0n1 {} xfs", True),
        ("tmpfs {} tmpfs", False),
        ("server:/home {} nfs4", False),
        ("mds@tcp:/scratch {} lustre", False),
        ("/dev/zram0 {} ext4", False),
        ("/dev/rbd1 {} ext4", False),
    ],
)
def test_only_a_local_disk_is_taken(tmp_path, monkeypatch, mount, is_taken):
    monkeypatch.setattr(tempfile, "tempdir", str(tmp_path))
    (tmp_path / "mounts").write_text(f"rootfs / ramfs rw\n{mount.format(tmp_path)} rw\n")
    disk = find_local_disk(tmp_path / "mounts")
    assert (disk and disk.folder) == (str(tmp_path) if is_taken else None)


def test_a_disks_rate_is_measured_and_leaves_no_file(tmp_path, monkeypatch):
    monkeypatch.setattr("megatrain.hardware.disks._PROBE_BLOCK_BYTES", 2**16)
    assert _measure(str(tmp_path)) > 1  # which stands for a disk that failed
    assert not list(tmp_path.iterdir())


def test_an_engine_says_what_it_put_on_the_disk_keeps_the_bits_and_leaves_no_file(tmp_path, monkeypatch):
    monkeypatch.setattr(fitting, "find_local_disk", lambda: LocalDisk(str(tmp_path), 10**9, lambda: 1e12))
    monkeypatch.setattr(memory, "DISK_THREADS", 0)  # their buffers are larger than this model
    same = {"micro_batch_size": 6, "accumulation_size": 6, "checkpoint_interval": 1, "uncheckpointed_layers": 0}
    with cpu_engine(small_config(), **same) as engine:
        engine.step(uneven_batch(0))
        expected, search = whole_state(engine), engine._fitting._planner.search(engine.settings)
        planned = min(search.needs(policy)[1] for policy in search.policies())
    with cpu_engine(small_config(), **same, host_gb=(planned - 1000) / 1e9) as engine:
        engine.step(uneven_batch(0))
        assert f"on disk in {tmp_path}, and each step writes" in engine.summary()
        assert torch.equal(whole_state(engine), expected)
        assert not list(tmp_path.iterdir())
