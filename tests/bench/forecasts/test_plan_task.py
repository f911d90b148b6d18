"""task=plan, and its projections against measured runs."""

import re

import pytest

from megatrain.bench.forecasts.table import print_plan
from megatrain.planning.memory import process_bytes
from publishing.projections import baseline_runs, engine_runs, project_baseline, project_engine
from publishing.records import records_in
from tests.command import command_in_process, composed


def rows_of(text):
    cells = (re.split(r"\s{2,}", line) for line in text.splitlines())
    return {row[0]: row[1:] for row in cells if len(row) == 8}


@pytest.mark.slow
@pytest.mark.usefixtures("without_ladder")
def test_120b_fits_a_large_host_only_with_bf16_weights(tmp_path):
    printed = command_in_process(tmp_path, "task=plan", "model=120b", "memory.host_gb=1500", "memory.gpu_gb=141")
    rows = rows_of(printed)
    assert rows["megatrain host"][:2] == ["no: host", "1,639.1"]  # 14 bytes a parameter
    assert rows["megatrain host, weights=bf16"][:2] == ["yes", "1,405.5"]
    assert rows["megatrain host, weights=bf16"][-1] == "CPU update"
    assert (rows["zero3"][0], rows["native"][0]) == ("no: host", "no: GPU")
    assert "projected, not measured" in printed
    assert not list(tmp_path.iterdir())


@pytest.mark.usefixtures("without_ladder")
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


@pytest.mark.slow
@pytest.mark.parametrize(
    ("switch", "added_seconds"),
    [
        ("system.overlap_update=false", 0.8 * 14.77 / 4.8),  # the whole update, with no transfers beside it
        ("system.weight_slots=1", 2 * 2 * 14.77 / 41),  # two uploads of two bytes a parameter
    ],
)
@pytest.mark.usefixtures("without_ladder")
def test_what_no_longer_overlaps_is_added_to_the_step(capsys, switch, added_seconds):
    seconds = []
    for switches in ([], [switch]):
        fixed = ("memory.gpu_gb=84", "memory.host_gb=300", "system.checkpoint_interval=1")
        print_plan(composed("model=14b", *fixed, *switches))
        seconds.append(float(rows_of(capsys.readouterr().out)["megatrain host"][4]))
    assert seconds[1] - seconds[0] == pytest.approx(added_seconds, abs=0.2)


@pytest.mark.usefixtures("without_ladder")
@pytest.mark.slow
def test_int8_moments_shorten_a_step_that_the_update_limits(capsys):
    seconds = []
    for moments in ("fp32", "int8"):
        fixed = ("memory.gpu_gb=84", "memory.host_gb=300", "train.batch_size=1", "rates.update_billions=1")
        print_plan(composed("model=14b", *fixed, f"system.moments={moments}"))
        rows = rows_of(capsys.readouterr().out)
        seconds.append(float(next(row[4] for name, row in rows.items() if name.startswith("megatrain host"))))
    assert 1.25 < seconds[0] / seconds[1] < 1.4


def test_a_gpu_that_is_too_small_is_named(capsys):
    print_plan(composed("memory.disk_gb=5000", "model=72b", "model.layers=4", "memory.gpu_gb=8", "memory.host_gb=1000"))
    assert {row[0] for row in rows_of(capsys.readouterr().out).values()} == {"no: GPU"}


@pytest.mark.slow
def test_the_engines_projections_are_close_to_its_measured_runs():
    allowance_gb, slow, small = process_bytes(has_gpu=True) / 1e9, [], records_in("cpu-update")
    for name, record in engine_runs().items():
        projected = project_engine(record)
        assert projected.gpu >= 1, name
        if name not in small:  # a known miss: docs/results.md says by how much
            assert projected.gpu <= 1.1, name
        if projected.has_host_state:
            assert projected.host == pytest.approx(1, abs=0.1), name
        else:  # much of it is the fixed allowance for the process, which has room for a first compilation
            assert 0 <= projected.host_excess_gb <= allowance_gb / 2, name
        slow += [(name, projected.step)] * (abs(projected.step - 1) > 0.15)
    assert len(slow) <= 1, slow  # hosts of one kind differ


@pytest.mark.slow
def test_the_baselines_projected_steps_are_close_to_their_measured_runs():
    assert sum(abs(project_baseline(record) - 1) > 0.15 for record in baseline_runs().values()) <= 1
