"""The package as users get it: built as a wheel and from a git URL, and used outside the checkout."""

import os
import re
import shutil
import subprocess
import sys

import pytest

from tests.command import QUICK, ROOT, read_records, write_rows


def package_files(site):
    return {path.relative_to(site): path.read_bytes() for path in (site / "megatrain").rglob("*") if path.is_file()}


@pytest.mark.slow
def test_once_installed_the_command_trains_fine_tunes_generates_and_reports_anywhere(tmp_path):
    source, from_git, from_wheel = tmp_path / "source", tmp_path / "git", tmp_path / "wheel"
    skipped = shutil.ignore_patterns(".*", "build", "results", "*.egg-info", "__pycache__")
    shutil.copytree(ROOT, source, symlinks=True, ignore=skipped)
    git = ["git", "-C", source, "-c", "user.name=test", "-c", "user.email=test@example.invalid"]
    for arguments in (["init", "-q"], ["add", "."], ["commit", "-qm", "Copy"]):
        subprocess.run([*git, *arguments], check=True)
    commit = subprocess.check_output([*git, "rev-parse", "HEAD"], text=True).strip()
    pip = [sys.executable, "-m", "pip", "-q"]
    subprocess.run([*pip, "wheel", "--no-deps", "-w", source / "dist", source], check=True)
    for site, package in ((from_git, f"git+{source.as_uri()}"), (from_wheel, *source.glob("dist/*.whl"))):
        subprocess.run([*pip, "install", "--no-deps", "--no-compile", "--target", site, package], check=True)
        assert {path.name.partition("-")[0] for path in site.iterdir()} == {"bin", "megatrain"}
    shutil.rmtree(source)
    assert package_files(from_git) == package_files(from_wheel)  # so each job needs to run from only one of them

    write_rows(tmp_path / "rows.jsonl", [{"input_ids": [10 + n, 11, 12, 13]} for n in range(12)])
    generate = ["task=generate", "generation.max_tokens=2", "rows_path=replies.jsonl"]
    for site, arguments in (
        (from_wheel, [*QUICK, "export_dir=base"]),
        (from_git, [*QUICK, "model.path=base", "data.path=rows.jsonl", "export_dir=tuned"]),
        (from_wheel, [*generate, "model.path=tuned", "data.path=rows.jsonl"]),
        (from_git, ["task=report"]),
    ):
        environment = {**os.environ, "PYTHONPATH": str(site)}
        subprocess.run([site / "bin/megatrain", *arguments], cwd=tmp_path, env=environment, check=True)
    records = [(record["status"], record["environment"]["commit"]) for record in read_records(tmp_path)]
    assert records == [("ok", None), ("ok", commit), ("ok", None)]
    assert len((tmp_path / "replies.jsonl").read_text().splitlines()) == 12
    assert "base" in (tmp_path / "results/report/report.md").read_text()


@pytest.mark.hub
def test_the_readmes_example_trains(capsys):
    (example,) = re.findall(r"```python\n(.*?)```", (ROOT / "README.md").read_text(), re.DOTALL)
    assert len([line for line in example.splitlines() if line]) <= 10
    exec(example, {})
    losses = [float(line) for line in capsys.readouterr().out.splitlines()]
    assert losses[-1] < losses[0]
