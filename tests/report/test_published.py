"""The committed report, and the README's figures, follow from the committed records."""

import re
import shutil

from megatrain.report.cells import speed_ups
from megatrain.report.report import write_report
from megatrain.report.runs import find_files, latest, read_runs
from tests.command import ROOT

PUBLISHED = ROOT / "results/published"


def readme_table(first_heading):
    table = re.search(rf"^\| {first_heading} \|.*\n.*\n((?:\|.*\n)+)", (ROOT / "README.md").read_text(), re.MULTILINE)
    return [[cell.strip() for cell in line.split("|")[1:-1]] for line in table[1].splitlines()]


def test_the_committed_tables_are_those_of_the_records(tmp_path):
    """To bring them up to date: python run.py task=report results_dir=results/published"""
    shutil.copytree(PUBLISHED, tmp_path, dirs_exist_ok=True, ignore=shutil.ignore_patterns("report"))
    rebuilt = write_report(tmp_path).parent
    assert {file.name for file in rebuilt.iterdir()} == {file.name for file in (PUBLISHED / "report").iterdir()}
    for file in rebuilt.iterdir():
        if file.suffix in (".md", ".csv", ".tex") and file.name != "runs.csv":  # its last digits vary with pandas
            assert (PUBLISHED / "report" / file.name).read_text() == file.read_text(), file.name


def test_the_readmes_figures_are_those_of_the_records():
    runs = latest(read_runs(find_files(PUBLISHED))[0])
    measured = {
        (run.model, run.hardware.split()[0], f"{run.tokens_per_second:,.0f}", run.kind == "folded")
        for run in runs.itertuples()
    }
    for model, gpu, setting, speed, _ in readme_table("Model"):
        assert (model.lower().removeprefix("gpt-oss-"), gpu, speed, setting == "folded") in measured

    headline = runs.assign(ratio=speed_ups(runs, "host")).query("experiment == 'headline' and layers == 12")
    ratios = {(f"{run.batch:g}", run.system): f"{run.ratio:.2f}" for run in headline.itertuples()}
    for batch, *shown in readme_table("Batch"):
        assert shown == [ratios[batch, system] for system in ("zero3", "zero3_tuned", "reflow", "fsdp")]
