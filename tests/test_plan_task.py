"""task=plan, and its projections against published records."""

import re
from dataclasses import replace
from statistics import fmean

import pytest
import torch

from megatrain.bench.rates import rates as rates_of
from megatrain.config import parse_config
from megatrain.engine.decoder import Decoder
from megatrain.engine.footprint import Policy, Rates, device_bytes, host_bytes, pace, process_bytes
from megatrain.engine.loan_plan import LENDING_RATES, spared_parameters
from megatrain.engine.plan import Resources, workload
from megatrain.projection.outlook import baseline_outlooks
from megatrain.projection.table import print_plan
from megatrain.training.job import open_model
from tests.command import composed, run_command
from tests.published import host_of, records_in, steady_seconds

HOST_RATES = {"faster": Rates(), "slower": Rates(link_bytes=28e9, updates=3e9)}  # as in docs/scaling.md
REPORTED_MISS = pytest.mark.xfail(reason="a miss that docs/results.md reports", strict=True)


def rows_of(text):
    cells = (re.split(r"\s{2,}", line) for line in text.splitlines())
    return {row[0]: row[1:] for row in cells if len(row) == 8}


def test_120b_fits_a_large_host_only_with_bf16_weights(tmp_path):
    done = run_command(tmp_path, "task=plan", "model=120b", "memory.host_gb=1500", "memory.gpu_gb=141")
    assert done.returncode == 0, done.stderr
    rows = rows_of(done.stdout)
    assert rows["megatrain host"][:2] == ["no: host", "1,639.1"]  # 14 bytes a parameter
    assert rows["megatrain host, weights=bf16"][:2] == ["yes", "1,405.5"]
    assert rows["megatrain host, weights=bf16"][-1] == "CPU update"
    assert (rows["zero3"][0], rows["native"][0]) == ("no: host", "no: GPU")
    assert "projected, not measured" in done.stdout
    assert not list(tmp_path.iterdir())


def test_a_config_without_weights_is_enough_and_rates_scale_the_time(tmp_path, capsys):
    (tmp_path / "config.json").write_text('{"model_type": "llama"}')
    seconds = []
    for rate in (1, 0.5):
        print_plan(
            composed(
                f"model.path={tmp_path}", "memory.gpu_gb=80", "train.batch_size=1", f"rates.update_billions={rate}"
            )
        )
        seconds.append(float(rows_of(capsys.readouterr().out)["megatrain host"][4]))
    # Llama 7B's parameters, in billions, without the rows of its embedding that a step does not look up.
    assert seconds[1] - seconds[0] == pytest.approx(6.74 - 0.127, rel=0.01)


def test_lending_shortens_a_step_by_the_update_of_what_is_lent(capsys):
    seconds = []
    for lends in (True, False):
        budgets = ("memory.gpu_gb=84", "memory.host_gb=130")
        print_plan(composed("model=reference", "train.batch_size=16", *budgets, f"system.lend_state={lends}"))
        seconds.append(float(rows_of(capsys.readouterr().out)["megatrain host"][4]))
    assert seconds[1] - seconds[0] == pytest.approx(2 * 0.275 / 4.8, abs=0.01)  # two layers, in billions of parameters


def test_no_memory_is_allowed_for_loans_that_are_turned_off(capsys):
    gpu_gb = []
    for lends in (True, False):
        fixed = ("memory.gpu_gb=84", "memory.host_gb=130", "system.kept_layers=0")
        print_plan(composed("model=reference", *fixed, f"system.lend_state={lends}"))
        gpu_gb.append(float(rows_of(capsys.readouterr().out)["megatrain host"][2]))
    assert gpu_gb[0] - gpu_gb[1] == pytest.approx(2 * 0.275, abs=0.15)  # one layer's weights in bf16


@pytest.mark.parametrize(
    ("switch", "added_seconds"),
    [
        ("system.overlap_update=false", 14.77 / 4.8),  # the update of every parameter
        ("system.weight_slots=1", 2 * 2 * 14.77 / 41),  # two uploads of two bytes a parameter
    ],
)
def test_what_no_longer_overlaps_is_added_to_the_step(capsys, switch, added_seconds):
    seconds = []
    for switches in ([], [switch]):
        fixed = ("memory.gpu_gb=84", "memory.host_gb=300", "system.checkpoint_interval=1", "system.lend_state=false")
        print_plan(composed("model=14b", *fixed, *switches))
        seconds.append(float(rows_of(capsys.readouterr().out)["megatrain host"][4]))
    assert seconds[1] - seconds[0] == pytest.approx(added_seconds, abs=0.2)


def test_a_gpu_that_is_too_small_is_named(capsys):
    print_plan(composed("model=72b", "model.layers=4", "memory.gpu_gb=8", "memory.host_gb=1000"))
    assert {row[0] for row in rows_of(capsys.readouterr().out).values()} == {"no: GPU"}


def published_runs():
    """The engine's runs on full rows that recorded their last update."""
    return {
        name: record
        for name, record in records_in("*").items()
        if (record["status"], record["config"]["data"]["path"]) == ("ok", None) and "weights" in record["plan"]
    }


@pytest.mark.parametrize("name", published_runs())
def test_projections_are_close_to_the_published_runs(name, request):
    record = published_runs()[name]
    config = parse_config(record["config"])
    settings = config.settings()
    size = Decoder(open_model(config)[0], torch.bfloat16, settings.seq_len).size()
    work = replace(workload(size, settings, has_gpu=True), shares_update=record["plan"].get("shares_update", False))
    policy = Policy(**{key: value for key, value in record["plan"].items() if key in Policy.__dataclass_fields__})
    assert 1 <= device_bytes(work, policy) / 1e9 / record["peak_gpu_gb"] <= 1.1
    if host_bytes(work, policy) > 2 * process_bytes(has_gpu=True):
        assert host_bytes(work, policy) / 1e9 == pytest.approx(record["peak_host_gb"], rel=0.1)
    else:  # most of it is the fixed allowance for the process, which has room for a first compilation
        assert 0 <= host_bytes(work, policy) / 1e9 - record["peak_host_gb"] <= process_bytes(has_gpu=True) / 2e9
    rates = HOST_RATES[host_of(record)]
    spared = spared_parameters(work, policy, LENDING_RATES, "lent_units" in record["plan"]) if work.shares_update else 0
    if name == "c58cda":  # marked this late so that its memory is still checked
        request.applymarker(REPORTED_MISS)
    assert pace(work, policy, rates, spared).step == pytest.approx(steady_seconds(record), rel=0.15)


def offloaded_baselines():
    """Their headline runs with clipping and all state on the host."""
    return {
        name: record
        for name, record in records_in("headline").items()
        for system in [record["config"]["system"]]
        if system["name"] in ("zero3", "zero3_tuned", "reflow", "fsdp")
        and (system["offload_ratio"], record["config"]["optim"]["clip"]) == (1, 1)
    }


@pytest.mark.parametrize("name", offloaded_baselines())
def test_the_baselines_projected_steps_are_close_to_their_published_runs(name, request):
    if name == "609957":
        request.applymarker(REPORTED_MISS)
    record = offloaded_baselines()[name]
    config = parse_config(record["config"])
    decoder = Decoder(open_model(config)[0], torch.bfloat16, config.train.seq_len)
    rates = HOST_RATES[host_of(record)]
    outlooks = baseline_outlooks(decoder, config.settings(), Resources(int(130e9), int(84e9)), rates, offload_ratio=1)
    [projected] = [outlook.step_seconds for outlook in outlooks if outlook.system == config.system.name]
    assert projected == pytest.approx(fmean(record["step_seconds"][-rates_of(record)["timed_steps"] :]), rel=0.15)
