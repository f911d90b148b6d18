"""What is published follows from the published records."""

import shutil

import pandas as pd
import pytest

from megatrain.bench.report.report import write_report
from megatrain.bench.report.runs import find_files, read_runs
from publishing.comparisons import against_the_baselines
from publishing.pages import PAGES, markdown, with_current_tables
from publishing.records import PUBLISHED, ROOT, SUPPORTING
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
    assert len((ROOT / "docs/results.md").read_text().split()) < 2500
    for file in (PUBLISHED / "report").glob("*.tex"):
        cells = pd.read_csv(file.with_suffix(".csv"), dtype=str)
        assert cells.isin(["-", "not run"]).to_numpy().mean() < 0.3, file.name


def test_every_published_record_opens_and_they_name_few_clean_commits():
    runs, skipped = read_runs([*find_files(PUBLISHED), *find_files(SUPPORTING)])
    assert not skipped
    assert runs["commit"].str.fullmatch("[0-9a-f]{40}").all()
    assert runs.query("hardware != 'CPU'")["commit"].nunique() <= 12


def test_in_the_report_only_the_claims_have_several_commits():
    tables = (PUBLISHED / "report").glob("*.csv")
    assert [file.stem for file in tables if "Commit" in pd.read_csv(file)] == ["claims"]


def test_a_table_of_the_docs_is_one_snapshot():
    rows = [{"Rate": "1", "Commit": "aaaaaaa"}, {"Rate": "2", "Commit": "aaaaaaa"}]
    assert markdown("rates", rows) == "| Rate |\n|---|\n| 1 |\n| 2 |\n\nMeasured at aaaaaaa.\n"
    with pytest.raises(ValueError, match="rates mixes the commits aaaaaaa, bbbbbbb"):
        markdown("rates", [*rows, {"Rate": "3", "Commit": "bbbbbbb"}])


def test_the_table_of_baselines_has_the_clipped_leads_of_each_kind_of_host(tmp_path):
    def store_runs(cache_mib, *pairs, clip=1):
        host = {"gpu": "NVIDIA H100", "cpu": "Intel(R) Xeon(R) Processor", "cpu_cache": f"{cache_mib * 1024} KB"}
        for pair in pairs:
            run(tmp_path, *pair, "model.layers=12", f"optim.clip={clip}", machine=str(cache_mib), environment=host)

    store_runs(105, ("megatrain", 4), ("zero3", 8), ("zero3", 8.4), ("native", 1))
    store_runs(300, ("megatrain", 2), ("reflow", 3))
    store_runs(300, ("megatrain", 1), ("zero3", 9), clip=0)
    assert [list(row.values())[:4] for row in against_the_baselines(tmp_path)] == [
        ["96", "H100, slower host", "-", "2.05x (2.00 to 2.10; 2 runs)"],
        ["96", "H100, faster host", "1.50x (1 run)", "-"],
    ]
