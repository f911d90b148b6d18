"""The settings that store fewer bytes, as the planner offers them."""

import re
from dataclasses import replace

import pytest

from megatrain import DoesNotFit
from megatrain.bench.forecasts.table import print_plan
from tests.command import composed
from tests.planning.test_search import H100, H200, REFERENCE, decoder, planner

DISK_BYTES = 60 * 10**9


@pytest.mark.slow
@pytest.mark.parametrize(
    ("name", "machine"),
    [
        pytest.param("14b", H100, marks=pytest.mark.exhaustive),
        pytest.param("32b", H200, marks=pytest.mark.exhaustive),
        pytest.param("72b", H200, marks=pytest.mark.exhaustive),
        ("120b", H200),
    ],
)
def test_a_refusal_lists_settings_that_really_fit_with_the_exact_ones_first(name, machine):
    planning = planner(decoder(name).size(), replace(machine, disk_bytes=DISK_BYTES))
    settings = replace(REFERENCE, batch_size=32)
    with pytest.raises(DoesNotFit) as refusal:
        planning.plan(settings)
    found = refusal.value.alternatives
    exact = [replace(settings, **each.changes).is_exact for each in found]
    assert [each.exact for each in found] == exact == sorted(exact, reverse=True)
    assert exact[0] == (name == "14b")
    for each in found:
        assert planning.plan(replace(settings, **each.changes)).disk_bytes == each.disk_bytes <= DISK_BYTES
        assert str(each) in str(refusal.value)


@pytest.mark.slow
@pytest.mark.parametrize(("name", "machine", "weights"), [("32b", H100, "fp32"), ("72b", H200, "bf16")])
def test_adamw_comes_first_where_only_the_disk_lets_it_fit(name, machine, weights):
    planning = planner(decoder(name).size(), replace(machine, host_bytes=120 * 10**9, disk_bytes=DISK_BYTES))
    first = replace(REFERENCE, **planning.alternatives(replace(REFERENCE, batch_size=8))[0].changes)
    assert (first.optimizer, first.weights, first.update_in_backward) == ("adamw", weights, True)
    assert first.disk_dir


@pytest.mark.slow
@pytest.mark.usefixtures("without_remedies")
def test_the_disk_takes_only_what_fits_nowhere_else_and_moments_before_weights():
    size, settings = decoder("14b").size(), replace(REFERENCE, disk_dir="offload")
    plan = planner(size, replace(H100, disk_bytes=DISK_BYTES)).plan(settings)
    assert plan.disk_bytes > 0
    assert (plan.host_bytes, plan.device_bytes) == pytest.approx((H100.host_bytes, H100.gpu_bytes), rel=0.03)
    assert plan.policy.weights_on_disk == 0
    assert planner(size, replace(H200, disk_bytes=DISK_BYTES)).plan(settings).disk_bytes == 0
    with pytest.raises(DoesNotFit):
        planner(size, replace(H100, disk_bytes=DISK_BYTES)).plan(replace(settings, disk_gb=1))


@pytest.mark.slow
def test_task_plan_prints_overrides_that_a_user_can_type(capsys):
    budgets = ("model=7b", "memory.gpu_gb=24", "memory.host_gb=60", "memory.disk_gb=100")
    print_plan(composed(*budgets))
    offers = re.findall(r"^  (\S.*)\n +(Exact|Not exact), about [\d,]+ tokens", capsys.readouterr().out, re.MULTILINE)
    assert offers[0] == ("system.disk_dir=offload", "Exact")
    assert ("system.moments=int8", "Not exact") in offers
    for overrides, kind in offers:
        assert composed(*budgets, *overrides.split()).settings().is_exact == (kind == "Exact")


@pytest.mark.slow
def test_layers_too_large_for_two_slots_are_refused_with_one_as_the_remedy():
    lean = {"optimizer": "adafactor", "weights": "bf16", "update_in_backward": True, "clip": 0}
    size = decoder("120b").size()
    shallow, settings = replace(size, layers=size.layers[:3], frozen=()), replace(REFERENCE, batch_size=16, **lean)
    with pytest.raises(DoesNotFit) as refusal:
        planner(shallow, replace(H100, gpu_bytes=24 * 10**9)).plan(settings)
    assert refusal.value.remedies[0] == {"weight_slots": 1}
