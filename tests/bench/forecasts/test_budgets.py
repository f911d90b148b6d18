"""A preview counts the disk, and counts only once a memory that the GPU shares with the host."""

from dataclasses import replace

import pytest

from megatrain.bench.forecasts import forecast
from megatrain.bench.forecasts.estimates import baseline_estimates
from megatrain.hardware.disks import LocalDisk
from megatrain.hardware.machine import Resources
from megatrain.planning.timing import Rates
from tests.command import composed

GB = 10**9


@pytest.fixture(scope="module")
def decoders():
    return {}


def obstacle(decoders, free, *overrides):
    return forecast.forecast(composed("model=3b", *overrides), free, decoders)["obstacle"]


@pytest.mark.parametrize(
    ("free_gb", "overrides", "fits"), [(60, (), True), (40, (), False), (60, ("memory.disk_gb=7",), False)]
)
def test_infinity_fits_only_with_its_disk(decoders, monkeypatch, free_gb, overrides, fits):
    monkeypatch.setattr(forecast, "free_disk_bytes", lambda _: free_gb * GB)
    found = obstacle(decoders, Resources(100 * GB, 80 * GB), "system=infinity", *overrides)
    assert found == (None if fits else "it needs about 49 GB of disk")


def test_a_baseline_has_one_budget_where_the_gpu_shares_the_hosts_memory(decoders):
    apart = Resources(73 * GB, 73 * GB, 100 * GB)
    assert obstacle(decoders, apart, "system=zero3") is None
    assert "host memory" in obstacle(decoders, replace(apart, is_unified=True), "system=zero3")

    (decoder,), settings = decoders.values(), composed("model=3b").settings()
    for is_unified in (False, True):
        estimates = list(
            baseline_estimates(decoder, settings, Resources(120 * GB, 120 * GB, 100 * GB, 1, is_unified), Rates(), 1)
        )
        assert not any(each.lacking for each in estimates)
        assert all(each.host_bytes + each.gpu_bytes <= 120 * GB for each in estimates) == is_unified


@pytest.mark.slow
@pytest.mark.parametrize(
    ("rate", "overrides", "fits"), [(3e9, (), True), (1e7, (), False), (3e9, ("memory.disk_gb=0",), False)]
)
def test_a_preview_finds_a_local_disk_as_a_run_does(monkeypatch, tmp_path, rate, overrides, fits):
    monkeypatch.setattr(forecast, "find_local_disk", lambda: LocalDisk(str(tmp_path), 100 * GB, lambda: rate))
    found = forecast.forecast(composed("model=14b", *overrides), Resources(130 * GB, 80 * GB), {})
    assert (found["obstacle"] is None) == fits
