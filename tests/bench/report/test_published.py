"""What is published follows from the published records."""

import shutil

import pandas as pd
import pytest

from megatrain.bench.report.report import write_report
from publishing.comparisons import against_the_baselines, median_leads
from publishing.pages import PAGES, with_current_tables
from publishing.records import PUBLISHED
from tests.bench.report.test_headline import run


@pytest.mark.slow
@pytest.mark.usefixtures("drawing")
def test_the_published_tables_are_current(tmp_path):
    """To bring them up to date: python -m publishing"""
    for page in PAGES:
        assert page.read_text() == with_current_tables(page)
    shutil.copytree(PUBLISHED, tmp_path, dirs_exist_ok=True, ignore=shutil.ignore_patterns("report"))
    rebuilt = write_report(tmp_path).parent
    assert {file.name for file in rebuilt.iterdir()} == {file.name for file in (PUBLISHED / "report").iterdir()}
    for file in rebuilt.iterdir():
        if file.suffix in (".md", ".csv", ".tex") and file.name != "runs.csv":  # its last digits vary with pandas
            assert (PUBLISHED / "report" / file.name).read_text() == file.read_text(), file.name


def test_the_published_report_is_short_and_no_table_of_it_is_mostly_empty():
    assert len((PUBLISHED / "report/report.md").read_text().split()) < 3000
    for file in (PUBLISHED / "report").glob("*.tex"):
        cells = pd.read_csv(file.with_suffix(".csv"), dtype=str)
        assert cells.isin(["-", "not run"]).to_numpy().mean() < 0.3, file.name


def test_the_table_of_baselines_pools_each_gpus_machines_that_ran_both_sides(tmp_path):
    seconds = {
        "aaaaaaaa": [("megatrain", 2), ("zero3", 5)],
        "bbbbbbbb": [("megatrain", 4), ("zero3", 6), ("zero3", 8), ("native", 1)],
        "without a peer": [("megatrain", 50)],
        "without the engine": [("zero3", 50)],
    }
    for machine, pairs in seconds.items():
        for pair in pairs:
            run(tmp_path, *pair, "model.layers=12", machine=machine)
    for pair in [("megatrain", 1), ("zero3", 4)]:
        run(tmp_path, *pair, "model.layers=12", machine="cccccccc", environment={"gpu": "NVIDIA H200"})
    assert [list(row.values())[:4] for row in against_the_baselines(tmp_path)] == [
        ["H200", "`megatrain host`", "1", ""],
        ["H200", "`zero3`", "4", "4.00x"],
        ["H100", "`megatrain host`", "3 (2 to 4; 2 runs)", ""],
        ["H100", "`zero3`", "6 (5 to 8; 3 runs)", "2.00x (1.50 to 2.50; 3 runs)"],
    ]
    for pair in [("megatrain", 1), ("zero3", 9)]:
        run(tmp_path, *pair, "model.layers=12", "optim.clip=0")
    (over_all_gpus,) = median_leads(tmp_path)
    assert list(over_all_gpus.values()) == ["`zero3`", "96", "2.25x (1.50 to 4.00; 4 runs)", "3"]
