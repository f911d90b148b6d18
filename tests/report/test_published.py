"""The committed report, and the README's figures, follow from the committed records."""

import math
import re
import shutil
from statistics import fmean

import pytest

from megatrain.report.cells import cell, ratio, speed_ups
from megatrain.report.report import write_report
from megatrain.report.runs import find_files, latest, read_runs
from tests.command import ROOT
from tests.published import PUBLISHED, host_of, records_in, steady_seconds


def page_table(first_heading, page="README.md"):
    table = re.search(rf"^\| {first_heading} \|.*\n.*\n((?:\|.*\n)+)", (ROOT / page).read_text(), re.MULTILINE)
    return [[cell.strip() for cell in line.split("|")[1:-1]] for line in table[1].splitlines()]


def published_runs():
    return latest(read_runs(find_files(PUBLISHED))[0])


def headline_runs():
    """On the reference model, by system, batch and clipping, from the machine that ran the most of them."""
    runs = published_runs().query("experiment == 'headline' and layers == 12")
    runs = runs.assign(ratio=speed_ups(runs, "host"))[runs["machine"] == runs["machine"].mode()[0]]
    return {(run.system, run.batch, run.settings.get("optim.clip", 1)): run for run in runs.itertuples()}


def test_the_committed_tables_are_those_of_the_records(tmp_path):
    """To bring them up to date: python run.py task=report results_dir=results/published"""
    shutil.copytree(PUBLISHED, tmp_path, dirs_exist_ok=True, ignore=shutil.ignore_patterns("report"))
    rebuilt = write_report(tmp_path).parent
    assert {file.name for file in rebuilt.iterdir()} == {file.name for file in (PUBLISHED / "report").iterdir()}
    for file in rebuilt.iterdir():
        if file.suffix in (".md", ".csv", ".tex") and file.name != "runs.csv":  # its last digits vary with pandas
            assert (PUBLISHED / "report" / file.name).read_text() == file.read_text(), file.name


def test_the_readmes_figures_are_those_of_the_records():
    runs = published_runs()
    measured = {
        (run.model, run.hardware.split()[0], f"{run.tokens_per_second:,.0f}", run.kind == "folded")
        for run in runs.itertuples()
    }
    for model, gpu, setting, speed, _ in page_table("Model"):
        assert (model.lower().removeprefix("gpt-oss-"), gpu, speed, setting == "folded") in measured

    headline = headline_runs()
    for batch, *shown in page_table("Batch"):
        systems = ("zero3", "zero3_tuned", "reflow", "fsdp")
        assert shown == [f"{headline[system, int(batch), 1].ratio:.2f}" for system in systems]


def test_the_manuals_comparison_is_that_of_the_records():
    headline = headline_runs()
    for name, *shown in page_table("System", "docs/results.md"):
        system, clip = name.split("`")[1], int("no clipping" not in name)
        small, large = (headline[system, batch, clip] for batch in (16, 96))
        paces = [text for run in (small, large) for text in (f"{run.step_seconds:.2f}", ratio(run.ratio).strip("-"))]
        assert shown == [*paces, f"{large.host_gb:.1f}", f"{large.gpu_gb:.1f}"], name


def beside(system, model):
    """The headline runs of a model on the machines that ran this system."""
    runs = published_runs().query("experiment == 'headline' and status == 'ok'")
    runs = runs[runs["model"] == model].assign(host=speed_ups(runs, "host"), auto=speed_ups(runs, "auto"))
    return runs[runs["machine"].isin(runs[runs["system"].str.startswith(system)]["machine"])]


@pytest.mark.parametrize(
    ("heading", "peer", "model", "placement", "systems"),
    [
        ("Run", "zero3_tuned, offload_ratio", "14b", "auto", "megatrain|offload_ratio"),
        ("Run on 3B", "native", "3b", "host", ""),
    ],
)
def test_the_manual_shows_every_run_beside_a_peer_with_state_on_the_gpu(heading, peer, model, placement, systems):
    assert sorted(page_table(heading, "docs/results.md")) == sorted(
        [
            *(f"`{run.system}`", run.machine[:6], f"{run.batch:.0f}", f"{run.step_seconds:.2f}"),
            *(ratio(getattr(run, placement)).strip("-"), f"{run.host_gb:.1f}", f"{run.gpu_gb:.1f}"),
        ]
        for run in beside(peer, model).itertuples()
        if re.search(systems, run.system) and "optim.clip" not in run.settings
    )


def test_the_readmes_lead_with_state_on_the_gpu_is_over_the_fastest_ratio():
    peers = beside("zero3_tuned, offload_ratio", "14b").query("system.str.startswith('zero3')")
    small, large = peers.groupby("batch")["auto"].min()
    words = " ".join((ROOT / "README.md").read_text().split())
    assert f"{small:.2f} times as fast as ZeRO-3 with Liger at batch 16, and {large:.2f} times at batch 96" in words


def sweep_cells(record):
    rates = [f"{record[key]:,.0f}" for key in ("tokens_per_second", "tflops_paper")]
    return [*rates, f"{steady_seconds(record):.1f}", f"{record['peak_gpu_gb']:.1f}"]


@pytest.mark.parametrize(("heading", "experiment"), [("Layers", "depth"), ("Width", "width"), ("Ablation", "ablation")])
def test_the_manuals_folded_sweeps_are_those_of_the_records(heading, experiment):
    shown = sorted(row[1:5] for row in page_table(heading, "docs/results.md"))
    assert shown == sorted(
        sweep_cells(record) for record in records_in(experiment).values() if record["kind"] == "folded"
    )


def test_the_manuals_widths_beside_the_baselines_are_those_of_the_records():
    runs = published_runs().query("experiment == 'width' and kind != 'folded'")
    assert sorted(row[:-1] for row in page_table("Unfolded", "docs/results.md")) == sorted(
        [
            *(f"`{run.system}`", f"{run.width:g}", f"{run.tokens_per_second:,.0f}", f"{run.tflops_paper:.0f}"),
            *(ratio(run.ratio).strip("-"), f"{run.host_gb:.1f}", f"{run.gpu_gb:.1f}"),
        ]
        for run in runs.assign(ratio=speed_ups(runs, "host")).itertuples()
    )


def memory_cells(record):
    return [f"{record[key]:.1f}" for key in ("peak_host_gb", "peak_gpu_gb")]


def test_the_manuals_long_contexts_are_those_of_the_records():
    measured = [
        [
            *(f"{train['seq_len'] // 1024}K", str(train["batch_size"]), f"{fmean(record['step_seconds'][1:]):.1f}"),
            *(f"{record['tokens_per_second']:,.0f}", f"{record['tflops']:.0f}", *memory_cells(record)),
        ]
        for record in records_in("long-context").values()
        for train in [record["config"]["train"]]
        if record["config"]["model"]["layers"] == 28
    ]
    shown = page_table(r"Context \| Rows", "docs/results.md")
    assert sorted(row[:3] + row[4:] for row in shown) == sorted(measured)


def test_each_of_the_manuals_full_depth_rows_is_that_of_a_record():
    measured = [
        [
            *(record["config"]["model"]["name"], record["environment"]["gpu"].split()[1], str(record["timed_steps"])),
            f"{record['tokens_per_second']:,.0f}",
            f"{steady_seconds(record):#.3g}",
            *memory_cells(record),
        ]
        for record in (records_in("throughput") | records_in("small-gpu")).values()
        if record["last_update_seconds"]
    ]
    for command, gpu, steps, speed, *others in page_table("`python run.py`", "docs/results.md"):
        assert [re.search(r"model=(\w+)", command)[1], gpu, steps, speed.split(", ")[0], *others] in measured


def test_the_manuals_small_cards_are_those_of_the_records():
    hosts = {record["machine_id"]: host_of(record) for record in records_in("small-gpu").values()}
    measured = [
        [
            *(f"`{run.system.split()[0]}`, {run.model.upper()}", f"{run.gpu_cap_gb:.0f}", hosts[run.machine]),
            *(f"{run.batch:.0f}", f"{run.tokens_per_second:,.0f}" + ", folded" * (run.kind == "folded")),
            *(f"{run.host_gb:.1f}", f"{run.gpu_gb:.1f}"),
        ]
        for run in published_runs().query("experiment == 'small_gpu'").itertuples()
    ]
    assert sorted(row[:-1] for row in page_table("System and model", "docs/results.md")) == sorted(measured)


def test_the_manuals_contexts_beside_zero3_are_those_of_the_records():
    runs = published_runs().query("experiment == 'context_reach'")
    measured = []
    for length, pair in runs.assign(ratio=speed_ups(runs, "host")).sort_values("system").groupby("seq_len"):
        ours, theirs = pair.itertuples()
        speeds = [cell(run._replace(fastest_step=math.nan), "tokens_per_second") for run in (ours, theirs)]
        memory = [f"{run.gpu_gb:.1f}" * (run.status == "ok") for run in (ours, theirs)]
        measured.append([f"{length / 1024:.0f}K", *speeds, ratio(theirs.ratio).strip("-"), *memory])
    assert page_table(r"Context \| `megatrain`, tokens a second", "docs/results.md") == measured
