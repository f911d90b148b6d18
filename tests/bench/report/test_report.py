import csv
import itertools
import json
import shutil
from dataclasses import asdict
from functools import cache
from html.parser import HTMLParser

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from megatrain import InputError
from megatrain.bench.report.cells import with_its_commit
from megatrain.bench.report.comparison import groups
from megatrain.bench.report.paper import SHAPES
from megatrain.bench.report.plots import comparison_plot
from megatrain.bench.report.report import write_report
from megatrain.bench.report.reproduction import paper_table
from megatrain.bench.report.runs import find_files
from megatrain.launch.record import Record
from publishing.records import runs_under
from tests.command import ROOT, composed

TFLOPS, THEIRS = "TFLOPS (paper's count)", "The paper's (second-hand)"
CLOCK = itertools.count(1000)
composed_once = cache(composed)


def store(folder, *overrides, seconds=(2.0, 2.0), machine="aaaaaaaa", **fields):
    """A record of 1,000 tokens a step, for a model that makes 1 TFLOPS of 10 tokens a second."""
    config = asdict(composed_once("model=14b", *overrides))
    record = Record(config=config, environment={"gpu": "NVIDIA H100"}, machine_id=machine, paper_flops_per_token=10**11)
    record.update({"status": "ok", "started": str(next(CLOCK)), "peak_host_gb": 70, "peak_gpu_gb": 30, **fields})
    if record.status == "ok":
        for index, time in enumerate([99.0, *seconds]):
            step = {
                "loss": 1,
                "grad_norm": 1,
                "skipped": False,
                "tokens": 1000,
                "computed_tokens": 1000,
                "flops": 10**14,
            }
            record.update({"step": {**step, "seconds": time, "timed": index > 0}})
        record.compute_rates()
    return record.write(folder)


def table(folder, name):
    with (folder / "report" / f"{name}.csv").open() as file:
        return list(csv.DictReader(file))


def test_systems_on_one_machine_are_compared_with_their_spread(tmp_path):
    store(tmp_path, "system.placement=host", seconds=(1, 1.5, 2.5, 3))
    store(tmp_path, seconds=(1, 1))
    store(tmp_path, "system=zero3", "system.placement=host", "train.micro_batch_size=4", seconds=(5, 5))
    store(tmp_path, "system=fsdp", status="out_of_memory", error="No room.")
    write_report(tmp_path)
    shown = ("System", "Tokens/s", "Step seconds", "Speed-up, host", "Speed-up, auto")
    assert [[row[column] for column in shown] for row in table(tmp_path, "comparison")] == [
        ["megatrain host", "500", "2 (1.5 to 2.5)", "-", "2.00x"],
        ["megatrain auto", "1,000", "1", "0.50x", "-"],
        ["zero3, micro_batch_size=4", "200", "5", "2.50x", "5.00x"],
        ["fsdp", "out of memory", "-", "-", "-"],
    ]
    assert [row["Cause"] for row in table(tmp_path, "unfinished")] == ["No room."]


def test_bars_name_their_batch_where_batches_differ(tmp_path, figures):
    store(tmp_path, "memory.gpu_gb=24")
    store(tmp_path, "memory.gpu_gb=24", "train.batch_size=3", machine="bbbbbbbb")
    write_report(tmp_path)
    labels = [label.get_text() for figure in figures for axes in figure.axes for label in axes.get_yticklabels()]
    assert {f"14b  megatrain auto H100, batch {rows}, 24 GB" for rows in (3, 96)} <= {
        label.replace("\n", " ") for label in labels
    }


def test_no_two_lines_of_a_plot_look_alike(tmp_path, figures):
    for difference in ({}, {"kind": "folded"}, {"environment": {"gpu": "NVIDIA H200"}, "machine": "bbbbbbbb"}):
        store(tmp_path, "experiment=width", **difference)
    write_report(tmp_path)
    [axes] = (figure.axes[0] for figure in figures if figure.axes[0].get_xlabel() == "Width")
    looks = {line.get_label(): (line.get_color(), line.get_marker(), line.get_linestyle()) for line in axes.lines}
    assert len(looks) == len(set(looks.values())) == 4  # with the paper's engine


@pytest.mark.mostly_slow(7)
@pytest.mark.parametrize(
    "difference",
    [
        "train.batch_size=8",
        "train.seq_len=512",
        "train.dtype=fp32",
        "optim.clip=0",
        "model.layers=12",
        "model.shape.hidden_size=640",
        "memory.gpu_gb=24",
        "data.path=rows.jsonl",
        {"machine": "aaaaaaab"},
        {"kind": "folded"},
    ],
)
def test_no_ratio_is_formed_across_machines_or_unequal_settings(tmp_path, difference):
    store(tmp_path, "system.placement=host")
    if isinstance(difference, str):
        store(tmp_path, "system=zero3", difference)
    else:
        store(tmp_path, "system=zero3", **difference)
    write_report(tmp_path)
    first, second = table(tmp_path, "comparison")
    assert "Speed-up, host" not in first
    assert "machine" in difference or first["Workload"] != second["Workload"]
    assert "(engine " not in (tmp_path / "report/report.md").read_text()


@pytest.mark.slow
def test_equal_runs_of_the_latest_code_are_pooled_and_a_drifting_host_is_flagged(tmp_path):
    store(tmp_path, seconds=(9,), environment={"commit": "older"})
    for seconds in (2.05, 2, 1.9):
        store(tmp_path, seconds=(seconds,))
    store(tmp_path, status="interrupted")
    assert "drifted" not in write_report(tmp_path).read_text()
    (row,) = table(tmp_path, "comparison")
    assert (row["Tokens/s"], row["Step seconds"]) == ("500", "2 (1.9 to 2.05; 3 runs)")
    assert len(table(tmp_path, "runs")) == 5
    store(tmp_path, seconds=(2.4,))
    assert "Machine aaaaaa drifted" in write_report(tmp_path).read_text()


@pytest.mark.slow
@pytest.mark.usefixtures("drawing")
def test_the_papers_figure_shows_ours_beside_theirs_and_names_the_gaps(tmp_path):
    store(tmp_path, "system.placement=host")
    store(tmp_path, "system=zero3", seconds=(4,))
    store(tmp_path, "system=native", status="out_of_memory")
    page = write_report(tmp_path).read_text()
    assert [(row["System"], row[TFLOPS], row[THEIRS]) for row in table(tmp_path, "throughput")] == [
        ("megatrain host", "50", "264"),
        ("zero3", "25 (engine 2.00x)", "143"),
        ("native", "out of memory", "out of memory"),
    ]
    assert "The paper also has 7b, 32b, 120b, 72b" in page
    assert (tmp_path / "report/throughput.pdf").read_bytes().startswith(b"%PDF")
    assert "no runs of this yet: python run.py -m experiment=depth" in page


@pytest.mark.mostly_slow(5)
@pytest.mark.parametrize(
    ("experiment", "overrides", "axis", "case", "column", "ours", "theirs"),
    [
        ("ablation", ["ablation=one_weight_slot"], "Variant", "no double buffering", TFLOPS, "50", "183"),
        ("depth", ["model.layers=42"], "Layers", "42", TFLOPS, "50", "272"),
        ("width", ["model.width=3.5"], "Width", "3.5", TFLOPS, "50", "193"),
        ("long_context", ["train.seq_len=524288"], "Context", "524288", "Step seconds", "2", "871"),
        ("small_gpu", ["memory.gpu_gb=24"], "Model", "14b", TFLOPS, "50", "30.2"),
    ],
)
def test_a_run_lands_beside_the_papers_value(tmp_path, experiment, overrides, axis, case, column, ours, theirs):
    store(tmp_path, f"experiment={experiment}", *overrides)
    write_report(tmp_path)
    assert [(row[axis], row[column], row[THEIRS]) for row in table(tmp_path, experiment)] == [(case, ours, theirs)]


def test_folded_and_inexact_runs_are_labelled_and_projections_fill_host_memory(tmp_path):
    store(tmp_path, "model=120b", "model.fold=2", kind="folded")
    store(tmp_path, "system.placement=host", "system.weights=bf16")
    store(tmp_path, "system.placement=host", "system.fp8=true")
    store(tmp_path, "system=zero3")
    write_report(tmp_path)
    assert "Speed-up, host" not in table(tmp_path, "comparison")[0]
    assert "megatrain host, fp8=True" in [row["System"] for row in table(tmp_path, "throughput")]
    (folded,) = (row for row in table(tmp_path, "throughput") if "folded" in row["Setting"])
    assert folded[TFLOPS] == "50 (counts idle experts)"
    memory = {row["Model"]: row["megatrain host, weights=bf16"] for row in table(tmp_path, "host_memory")}
    assert (memory["120b"], memory["14b"]) == ("1,405 (projected)", "70")


@pytest.mark.slow
def test_a_run_of_the_throughput_experiment_also_measures_host_memory(tmp_path):
    store(tmp_path, "experiment=throughput", "system.placement=host")
    store(tmp_path, "experiment=ablation", "system=zero3")
    write_report(tmp_path)
    (row,) = (row for row in table(tmp_path, "host_memory") if row["Model"] == "14b")
    assert (row["megatrain host"], row["zero3"]) == ("70", "324 (projected)")


@pytest.mark.parametrize("is_timed", [True, False])
def test_a_lack_of_cores_is_noted_only_for_runs_that_are_compared_by_speed(tmp_path, is_timed):
    scored = {} if is_timed else {"exact_match": {"correct": 9, "rows": 10}}
    store(tmp_path, *([] if is_timed else ["experiment=accuracy"]), cores_lacked=8.0, **scored)
    page = write_report(tmp_path).with_name("report.md").read_text()
    assert ("lacked their cores" in page) == is_timed


def test_without_a_value_of_the_papers_a_plot_states_the_lead(tmp_path, figures):
    for system, seconds in (("megatrain", 2), ("zero3", 3), ("fsdp", 4)):
        store(tmp_path, "experiment=width", "model.width=1.5", f"system={system}", seconds=(seconds,))
    paper_table(next(shape for shape in SHAPES if shape.experiment == "width"), runs_under(tmp_path))
    assert figures[0].get_suptitle() == "The engine is 1.50 to 2.00 times as fast as zero3 and fsdp"


@pytest.mark.parametrize(("most", "footer"), [(3, ""), (2, "These are the first 2 of 3 comparisons")])
def test_a_plot_says_how_many_comparisons_it_leaves_out(tmp_path, monkeypatch, figures, most, footer):
    monkeypatch.setattr("megatrain.bench.report.plots.MOST_PANELS", most)
    for batch in (1, 2, 3):
        store(tmp_path, f"train.batch_size={batch}")
    comparison_plot(list(groups(runs_under(tmp_path))))
    assert figures[0].get_supxlabel().partition(".")[0] == footer


class Page(HTMLParser):
    def __init__(self, text):
        super().__init__()
        self.tags, self.links, self.text = set(), [], ""
        self.feed(text)

    def handle_starttag(self, tag, attributes):
        self.tags.add(tag)
        self.links += [value for name, value in attributes if name in ("src", "href")]

    def handle_data(self, data):
        self.text += data


@pytest.mark.usefixtures("drawing")
def test_names_and_errors_stay_plain_text(tmp_path):
    hostile = "=1+1 <script>x</script> \\input{a} $\\bad{$ 50% a_b | [c](d)\n# e"
    for system, fields in (("megatrain", {}), ("zero3", {"status": "failed", "error": hostile})):
        path = store(tmp_path, f"system={system}", **fields)
        path.write_text(path.read_text().replace('"14b"', json.dumps(hostile)))
    page = Page(write_report(tmp_path).read_text())
    one_line = hostile.replace("\n", " ")
    assert "script" not in page.tags
    assert one_line in page.text
    assert all(link.startswith(("#", "data:image/svg+xml")) for link in page.links)
    assert table(tmp_path, "unfinished")[0]["Cause"] == f"'{one_line}"
    latex = (tmp_path / "report/unfinished.tex").read_text()
    assert r"\textbackslash{}input\{a\} \$\textbackslash{}bad\{\$ 50\% a\_b \textbar{}" in latex
    assert (
        r"\<script\>x\</script\> \\input{a} \$\\bad{\$ 50% a_b \| \[c\](d) \# e"
        in (tmp_path / "report/report.md").read_text()
    )


@pytest.mark.slow
def test_damaged_foreign_and_newer_files_are_named_and_skipped(tmp_path, capsys):
    good = store(tmp_path).read_text()
    files = {
        "cut.json": (good[:200], "not valid JSON"),
        "foreign.json": ('{"name": "x"}', "not a record"),
        "notes.txt": ("hello", "not a record"),
        "newer.json": ('{"schema_version": 99}', "newer format 99"),
        "holed.json": (good.replace('"machine_id"', '"other"'), "without 'machine_id'"),
    }
    for name, (text, _) in files.items():
        (tmp_path / name).write_text(text)
    (tmp_path / "resaved.JSON").write_bytes(b"\xef\xbb\xbf" + good.replace("\n", "\r\n").encode())
    for _ in range(2):  # the second report does not stumble over the first
        write_report(tmp_path)
        lines = capsys.readouterr().err.splitlines()
        assert len(lines) == len(files)
    for name, (_, reason) in files.items():
        assert any(name in line and reason in line for line in lines)
    assert len(table(tmp_path, "runs")) == 2


def places(value, path=()):
    yield path
    if isinstance(value, dict | list):
        for key in value if isinstance(value, dict) else range(len(value)):
            yield from places(value[key], (*path, key))


@pytest.mark.slow
@settings(max_examples=20)
@given(st.data(), st.sampled_from([None, "x", -1, 0, 1e308, 10**400, [], [None], {}, {"a": 1}, True]))
def test_no_damage_to_one_value_breaks_the_report(tmp_path_factory, data, damage):
    folder = tmp_path_factory.mktemp("records")
    store(folder, "system=zero3")
    path = store(folder, "system.placement=host")
    record = target = json.loads(path.read_text())
    *parents, last = data.draw(st.sampled_from(list(places(record))[1:]))
    for key in parents:
        target = target[key]
    target[last] = damage
    path.write_text(json.dumps(record))
    write_report(folder)
    assert "zero3" in [row["System"] for row in table(folder, "comparison")]


def test_records_are_found_under_a_folder_named_like_that_of_the_traces(tmp_path):
    (folder := tmp_path / "timelines/records").mkdir(parents=True)
    (tmp_path / "timelines/trace.json").write_text('{"traceEvents": []}')
    record = store(folder)
    assert find_files(tmp_path) == [record]


def test_an_empty_folder_says_what_to_run(tmp_path):
    with pytest.raises(InputError, match=r"no records.*python run\.py -m"):
        write_report(tmp_path / "missing")


def test_a_table_names_its_one_commit_or_that_of_each_row(tmp_path):
    def depths(layers, commit):
        store(tmp_path, "experiment=depth", f"model.layers={layers}", environment={"commit": commit})
        return paper_table(next(shape for shape in SHAPES if shape.experiment == "depth"), runs_under(tmp_path))

    one = with_its_commit(depths(28, "a" * 40))
    assert one.note.startswith("The runs are from commit aaaaaaa.")
    assert "Commit" not in one.cells
    assert list(with_its_commit(depths(42, "b" * 40 + "-dirty")).cells["Commit"]) == ["aaaaaaa", "bbbbbbb-dirty"]


@pytest.mark.usefixtures("drawing")
def test_the_first_records_of_format_1_still_give_their_report(tmp_path):
    """They lack every field and key that was added since. ZeRO-3's timed its second step, which is left out."""
    shutil.copytree(ROOT / "tests/bench/report/format_1", tmp_path / "records")
    write_report(tmp_path)
    assert [row["zero3"] for row in table(tmp_path, "headline")] == ["1.90x (1 run)"]
    assert [row["Tokens/s"] for row in table(tmp_path, "comparison")] == ["9,039", "4,758"]


def test_each_context_shows_the_speeds_of_one_machine_and_who_ran_out_of_memory(tmp_path):
    def run(system, length, **fields):
        store(tmp_path, "experiment=context_reach", f"system={system}", f"train.seq_len={length}", **fields)

    run("megatrain", 32768, seconds=(1, 1))
    run("megatrain", 524288)
    run("megatrain", 524288, machine="bbbbbbbb")
    run("zero3_tuned", 32768, seconds=(4, 4))
    run("zero3_tuned", 131072)
    run("zero3_tuned", 524288, status="out_of_memory")
    write_report(tmp_path)
    rows = table(tmp_path, "context_reach")
    assert {row["Model"] for row in rows} == {"14b, 4 layers, GPU capped at 80 GB"}
    assert [[row[heading] for heading in ("Context", "megatrain host", "zero3_tuned")] for row in rows] == [
        ["32,768", "1,000", "250 (4.00x)"],
        ["131,072", "not run", "500"],
        ["524,288", "500", "out of memory"],
    ]
