"""Each claim's verdict follows from the records, and contrary records change it."""

import re

import pytest

from megatrain.bench.report.accuracy import accuracy_table
from megatrain.bench.report.claims import claims_table
from megatrain.bench.report.lead_by_depth import lead_by_depth_table
from megatrain.bench.report.learning import learning_table
from megatrain.bench.report.report import write_report
from megatrain.bench.report.runs import find_files, read_runs
from publishing.records import PUBLISHED, runs_under
from tests.bench.report.test_report import TFLOPS, store, table

HOST = "system.placement=host"
SPEED, LARGEST, LONGEST, DEPTH, ACCURACY = range(5)
NO_EVIDENCE, FAILS = "no evidence", "does not hold at the paper's size"
LARGE_MACHINE = {"gpu": "NVIDIA H200", "gpu_memory_gb": 150, "host_memory_gb": 2000}


def claim(folder, index):
    return claims_table(read_runs(find_files(folder))[0]).cells.iloc[index]


def verdict(folder, index):
    return claim(folder, index)["Verdict"]


def store_lead(folder, lead, *overrides, **fields):
    store(folder, HOST, *overrides, **fields)
    store(folder, "system=zero3", *overrides, seconds=(2 * lead,), **fields)


def store_depths(folder, layers, kept, *overrides, **fields):
    store(folder, "experiment=depth", "model=7b", *overrides, **fields)
    store(folder, "experiment=depth", "model=7b", f"model.layers={layers}", *overrides, seconds=(2 / kept,), **fields)


def store_score(folder, system, correct, model="Qwen/Qwen2.5-7B", seed=0, overrides=(), **fields):
    overrides = ("experiment=accuracy", f"model.path={model}", f"system={system}", f"train.seed={seed}", *overrides)
    store(folder, *overrides, exact_match={"correct": correct, "rows": 1000}, eval_losses=[0.1], **fields)


def test_contrary_records_overturn_each_published_verdict(tmp_path):
    store_lead(tmp_path, 1.8)
    for overrides in (["model=120b"], ["model=7b", "train.seq_len=524288"]):
        store(tmp_path, HOST, *overrides, status="out_of_memory", error="No room.", environment=LARGE_MACHINE)
    store_depths(tmp_path, 180, 0.7)
    for system, correct in (("untuned", 330), ("megatrain", 850), ("zero3", 890)):
        store_score(tmp_path, system, correct)
    assert list(claims_table(runs_under(PUBLISHED)).cells["Verdict"]) == [
        "holds at a smaller size",
        "holds with leaner state",
        "reproduced",
        "holds as a folded timing",
        "holds at a smaller size",
    ]
    # A run that finished at 512K has shown that it can be done, so the contrary one must take its place.
    others = (folder for folder in PUBLISHED.iterdir() if folder.name not in ("long-context", "report"))
    assert list(claims_table(runs_under(*others, tmp_path)).cells["Verdict"]) == [FAILS] * 5


def test_without_runs_on_a_gpu_each_claim_has_no_evidence_and_the_command_that_settles_it(tmp_path):
    store_lead(tmp_path, 2, environment={"gpu": None})
    cells = claims_table(read_runs(find_files(tmp_path))[0]).cells
    assert set(cells["Verdict"]) == {NO_EVIDENCE}
    assert cells["To settle it"].str.fullmatch(r"With about [\d,]+ GB of RAM: python run\.py .+").all()


@pytest.mark.slow
def test_the_lead_at_the_greatest_depth_decides_and_the_others_are_shown(tmp_path):
    for other in ("train.batch_size=16", "optim.clip=0", "memory.gpu_gb=24"):
        store_lead(tmp_path, 3, other)
    assert verdict(tmp_path, SPEED) == NO_EVIDENCE
    store_lead(tmp_path, 1.83, "model.layers=6")
    assert verdict(tmp_path, SPEED) == "does not hold at a smaller size"
    store_lead(tmp_path, 1.84, "model.layers=12")
    store(tmp_path, "system=reflow", "model.layers=12", seconds=(2.5,))
    assert list(claim(tmp_path, SPEED)[["Verdict", "Evidence"]]) == [
        "holds at a smaller size",
        "With 12 of 48 layers at batch 96, the lead is 1.84x (1 run). Over the faster reflow it is 1.25x (1 run). "
        "With 6 of 48 layers at batch 96, the lead is 1.83x (1 run).",
    ]
    store_lead(tmp_path, 1.85)
    assert list(claim(tmp_path, SPEED)[["Verdict", "To settle it"]]) == ["reproduced", "-"]
    store_lead(tmp_path, 1.5, machine="bbbbbbbb")
    assert verdict(tmp_path, SPEED) == FAILS


@pytest.mark.slow
@pytest.mark.parametrize("experiment", ["headline", "throughput"])
def test_the_tables_give_one_lead_for_each_gpu_and_the_claim_their_range(tmp_path, experiment):
    def store_both(machine, gpu, *peer_seconds):
        place = {"machine": machine, "environment": {"gpu": f"NVIDIA {gpu}"}}
        store(tmp_path, f"experiment={experiment}", HOST, **place)
        for seconds in peer_seconds:
            store(tmp_path, f"experiment={experiment}", "system=zero3", seconds=(seconds, seconds), **place)

    store_both("aaaaaaaa", "H100", 4)
    store_both("bbbbbbbb", "H100", 3, 3.2)  # the median of the two machines would be 1.78
    store_both("cccccccc", "H200", 5)
    write_report(tmp_path)
    assert "the lead is 1.80x (1.50 to 2.50; 4 runs)." in table(tmp_path, "claims")[SPEED]["Evidence"]
    column = "zero3" if experiment == "headline" else TFLOPS
    cells = " ".join(row[column] for row in table(tmp_path, experiment))
    assert re.findall(r"[\d.]+x", cells) == ["1.60x", "2.50x"]


@pytest.mark.slow
def test_the_largest_model_takes_the_scope_of_its_nearest_run(tmp_path):
    store(tmp_path, HOST, "model=120b", status="out_of_memory", environment={**LARGE_MACHINE, "host_memory_gb": 135})
    store(tmp_path, "model=120b", "model.layers=2")
    store(tmp_path, "model=120b", parameters=10**9)  # a narrower shape under the same name
    assert verdict(tmp_path, LARGEST) == NO_EVIDENCE
    store(tmp_path, "model=120b", "model.fold=2", kind="folded")
    assert verdict(tmp_path, LARGEST) == "holds as a folded timing"
    lean = ("model=120b", "system=megatrain_adafactor_bf16", "data.path=books.txt")
    store(tmp_path, *lean, seconds=[2] * 10)  # its loss stays at 1
    assert verdict(tmp_path, LARGEST) == "does not hold with leaner state"
    store(tmp_path, *lean, seconds=[2] * 10, losses=[5], machine="bbbbbbbb")
    assert verdict(tmp_path, LARGEST) == "holds with leaner state"
    store(tmp_path, HOST, "model=120b")
    assert verdict(tmp_path, LARGEST) == "reproduced"


def test_the_longest_context_needs_the_whole_model_and_the_whole_row(tmp_path):
    store(tmp_path, "model=7b", "model.layers=2", "train.seq_len=524288")
    store(tmp_path, "model=7b", "train.seq_len=262144")
    store(tmp_path, "model=7b", "train.seq_len=1048576", status="out_of_memory", environment=LARGE_MACHINE)
    assert verdict(tmp_path, LONGEST) == NO_EVIDENCE
    store(tmp_path, "model=7b", "train.seq_len=524288")
    assert verdict(tmp_path, LONGEST) == "reproduced"


@pytest.mark.parametrize(
    ("layers", "kept", "kind", "expected"),
    [
        (180, 0.8, "measured", "reproduced"),
        (180, 0.79, "measured", FAILS),
        (180, 0.79, "folded", "does not hold as a folded timing"),
        (42, 0.96, "measured", "holds at a smaller size"),
        (42, 0.95, "measured", "does not hold at a smaller size"),
        (42, 1, "folded", NO_EVIDENCE),
    ],
)
def test_depth_is_judged_against_the_paper_over_the_same_layers(tmp_path, layers, kept, kind, expected):
    store_depths(tmp_path, layers, kept, kind=kind)
    assert verdict(tmp_path, DEPTH) == expected


def test_a_sweep_of_depths_with_state_on_the_gpu_is_shown_and_decides_nothing(tmp_path):
    store_depths(tmp_path, 180, 0.9, "system=megatrain_auto")
    assert verdict(tmp_path, DEPTH) == NO_EVIDENCE
    evidence = claim(tmp_path, DEPTH)["Evidence"]
    assert "unfolded runs keep 90% of their TFLOPS on one H100 (megatrain auto)" in evidence
    assert evidence.endswith("so these runs do not decide.")


@pytest.mark.parametrize(
    ("untuned", "ours", "theirs", "expected"),
    [(330, 888, 890, "reproduced"), (330, 887, 890, FAILS), (330, 330, 890, FAILS), (20, 10, 10, NO_EVIDENCE)],
)
def test_accuracy_counts_only_where_the_model_learned(tmp_path, untuned, ours, theirs, expected):
    store_score(tmp_path, "megatrain", ours)
    store_score(tmp_path, "zero3", theirs)
    assert verdict(tmp_path, ACCURACY) == NO_EVIDENCE
    store_score(tmp_path, "untuned", untuned)
    assert verdict(tmp_path, ACCURACY) == expected


@pytest.mark.slow
def test_a_smaller_test_of_accuracy_is_judged_by_the_spread_between_a_peers_seeds(tmp_path):
    for system, correct in (("untuned", 100), ("megatrain", 600), ("zero3", 610)):
        store_score(tmp_path, system, correct, "a/b")
    store_score(tmp_path, "megatrain", 500, "a/b", seed=1)
    assert verdict(tmp_path, ACCURACY) == NO_EVIDENCE
    store_score(tmp_path, "zero3", 615, "a/b", seed=2)
    assert verdict(tmp_path, ACCURACY) == "does not hold at a smaller size"
    store_score(tmp_path, "zero3", 630, "a/b", seed=3)
    assert verdict(tmp_path, ACCURACY) == "holds at a smaller size"


@pytest.mark.parametrize(
    ("ours", "expected"), [((620, 590), "holds at a smaller size"), ((580, 590), "does not hold at a smaller size")]
)
def test_gaps_that_change_sign_between_seeds_are_noise_and_a_steady_one_is_not(tmp_path, ours, expected):
    store_score(tmp_path, "untuned", 100, "a/b")
    for seed, theirs in enumerate((600, 610)):
        store_score(tmp_path, "megatrain", ours[seed], "a/b", seed)
        store_score(tmp_path, "zero3", theirs, "a/b", seed)
    assert verdict(tmp_path, ACCURACY) == expected


def test_the_plot_of_scores_pools_seeds_and_keeps_other_settings_apart(tmp_path, figures):
    for system, correct, seed in (("megatrain", 600, 0), ("megatrain", 620, 1), ("zero3", 640, 0), ("untuned", 1, 0)):
        store_score(tmp_path, system, correct, "a/b", seed)
    store_score(tmp_path, "zero3", 100, "a/c")
    store_score(tmp_path, "zero3", 300, "a/c", overrides=["optim.lr=0.1"])
    accuracy_table(runs_under(tmp_path))
    [figure] = figures
    dots = [list(line.get_xdata()) for line in figure.axes[0].lines]
    assert dots[:4] == [[-1, 1], [3], [0], [0]]
    assert figure.get_suptitle() == "The systems' mean scores lie within 3.00 points, and the paper's within 0.16"


def test_the_lead_by_depth_has_a_row_for_each_depth_at_which_stock_zero3_ran(tmp_path, figures):
    store_lead(tmp_path, 1.9, "model.layers=12")
    store_lead(tmp_path, 3, "model.layers=4", "train.batch_size=16")
    store(tmp_path, "system=reflow", "model.layers=12")
    assert lead_by_depth_table(runs_under(tmp_path)).cells.empty
    store_lead(tmp_path, 2.5, "model.layers=2")
    cells = lead_by_depth_table(runs_under(tmp_path)).cells
    assert cells[["Layers", "Lead over zero3"]].to_numpy().tolist() == [
        ["2 of 48", "2.50x (1 run)"],
        ["12 of 48", "1.90x (1 run)"],
    ]
    [figure] = figures
    assert figure.get_suptitle().startswith("At 2 to 12 layers the engine is 1.90 to 2.50 times as fast as ZeRO-3.")


def test_the_report_shows_the_longest_run_of_the_largest_model_that_read_real_text(tmp_path):
    for parameters, steps, data in [(9, 30, "null"), (8, 5, "a"), (7, 12, "a"), (7, 11, "b"), (6, 40, "a")]:
        store(tmp_path, f"data.path={data}", parameters=parameters, losses=[9 - step / 10 for step in range(steps)])
    [row] = learning_table(read_runs(find_files(tmp_path))[0]).cells.to_dict("records")
    assert (row["Steps"][:4], row["Training loss"]) == ("15 x", "9.00 to 1.00")  # `store` adds three steps
