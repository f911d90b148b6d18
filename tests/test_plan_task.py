"""task=plan, and its projections against published records."""

import re

import pytest

from megatrain.projection.table import print_plan
from tests.command import composed, run_command


def rows_of(text):
    cells = (re.split(r"\s{2,}", line) for line in text.splitlines())
    return {row[0]: row[1:] for row in cells if len(row) == 8}


def test_120b_fits_a_large_host_only_with_bf16_weights(tmp_path):
    done = run_command(tmp_path, "task=plan", "model=120b", "memory.host_gb=1500", "memory.gpu_gb=141")
    assert done.returncode == 0, done.stderr
    rows = rows_of(done.stdout)
    assert rows["megatrain host"][:2] == ["no: host", "1,640.6"]  # 14 bytes a parameter
    assert rows["megatrain host, weights=bf16"][:2] == ["yes", "1,407.0"]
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
    assert seconds[1] - seconds[0] == pytest.approx(6.74, rel=0.01)  # Llama 7B's parameters, in billions


def test_a_gpu_that_is_too_small_is_named(capsys):
    print_plan(composed("model=72b", "model.layers=4", "memory.gpu_gb=8", "memory.host_gb=1000"))
    assert {row[0] for row in rows_of(capsys.readouterr().out).values()} == {"no: GPU"}
