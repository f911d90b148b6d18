import re

import pytest

from megatrain.bench.report.claims import claims_table
from megatrain.bench.report.report import write_report
from megatrain.bench.report.runs import find_files, read_runs
from tests.bench.report.test_report import TFLOPS, store, table

HOST = "system.placement=host"


def verdicts(folder):
    return {
        claim: (verdict, why) for claim, verdict, why in claims_table(read_runs(find_files(folder))[0]).cells.to_numpy()
    }


@pytest.mark.parametrize(("seconds", "verdict"), [(3.7, "reproduced"), (3.6, "not reproduced")])
def test_the_speed_up_is_judged_at_full_depth(tmp_path, seconds, verdict):
    store(tmp_path, HOST)
    store(tmp_path, "system=zero3", seconds=(seconds,))
    assert verdicts(tmp_path)["1.84x ZeRO-3 at 14B"][0] == verdict


def test_a_shallow_or_folded_run_is_evidence_and_no_reproduction(tmp_path):
    store(tmp_path, HOST, "model.layers=12")
    store(tmp_path, "system=zero3", "model.layers=12", seconds=(9,))
    store(tmp_path, "system=zero3", status="out_of_memory")
    store(tmp_path, "model=120b", "model.fold=2", kind="folded")
    store(tmp_path, HOST, "model=7b", "model.layers=2", "train.seq_len=524288")
    found = verdicts(tmp_path)
    assert [verdict for verdict, _ in found.values()] == ["not testable here"] * 2 + ["not run"] * 3
    assert "4.50x zero3" in found["1.84x ZeRO-3 at 14B"][1]
    store(tmp_path, HOST, "model=120b")
    assert verdicts(tmp_path)["120B on one GPU"][0] == "reproduced"


def test_a_larger_model_that_is_not_exact_stands_beside_the_fastest_exact_one(tmp_path):
    store(tmp_path, "model=120b", "system=megatrain_adafactor_bf16", "data.path=books.txt", parameters=10**11)
    store(tmp_path, seconds=(4,), parameters=10**10)
    store(tmp_path, "memory.gpu_gb=24", seconds=(8,), parameters=10**10)
    verdict, why = verdicts(tmp_path)["120B on one GPU"]
    assert verdict != "reproduced"
    assert "really trained is 120b, at 500 tokens" in why
    assert "not the paper's full-precision AdamW. The largest exact run is 14b, at 250 tokens" in why


def test_evidence_names_each_peer_once_and_says_when_clipping_is_off(tmp_path):
    for machine, seconds in (("aaaaaaaa", 9), ("bbbbbbbb", 3)):
        store(tmp_path, HOST, machine=machine)
        store(tmp_path, "system=reflow", seconds=(seconds,), machine=machine)
    store(tmp_path, HOST, "optim.clip=0")
    store(tmp_path, "system=reflow", "optim.clip=0", seconds=(2.5,))
    assert verdicts(tmp_path)["1.84x ZeRO-3 at 14B"][1].startswith(
        "With 48 layers at batch 96, the engine is 3.00x reflow (H100). "
        "With 48 layers at batch 96 without clipping, the engine is 1.25x reflow (H100). With about 330 GB of RAM"
    )


@pytest.mark.parametrize("experiment", ["headline", "throughput"])
def test_the_claim_and_the_tables_give_one_lead_for_each_gpu(tmp_path, experiment):
    def store_both(machine, gpu, *peer_seconds):
        place = {"machine": machine, "environment": {"gpu": f"NVIDIA {gpu}"}}
        store(tmp_path, f"experiment={experiment}", HOST, **place)
        for seconds in peer_seconds:
            store(tmp_path, f"experiment={experiment}", "system=zero3", seconds=(seconds, seconds), **place)

    store_both("aaaaaaaa", "H100", 4)
    store_both("bbbbbbbb", "H100", 3, 3.2)  # the median of the two machines would be 1.78
    store_both("cccccccc", "H200", 5)
    write_report(tmp_path)
    assert "the engine is 1.60x zero3 (H100) and 2.50x zero3 (H200)." in table(tmp_path, "claims")[0]["Why"]
    column = "zero3" if experiment == "headline" else TFLOPS
    cells = " ".join(row[column] for row in table(tmp_path, experiment))
    assert re.findall(r"[\d.]+x", cells) == ["1.60x", "2.50x"]


@pytest.mark.parametrize(
    ("layers", "seconds", "verdict"),
    [(180, 2.4, "reproduced"), (180, 2.6, "not reproduced"), (42, 2, "not testable here")],
)
def test_depth_is_judged_over_the_papers_range(tmp_path, layers, seconds, verdict):
    store(tmp_path, "experiment=depth", "model=7b")
    store(tmp_path, "experiment=depth", "model=7b", f"model.layers={layers}", seconds=(seconds,))
    assert verdicts(tmp_path)["Flat throughput with depth"][0] == verdict


@pytest.mark.parametrize(
    ("model", "correct", "verdict"),
    [
        ("Qwen/Qwen2.5-7B", 889, "reproduced"),
        ("Qwen/Qwen2.5-7B", 880, "not reproduced"),
        ("a/b", 890, "not testable here"),
    ],
)
def test_accuracy_is_judged_on_the_papers_model_and_data(tmp_path, model, correct, verdict):
    for system, count in (("megatrain", 890), ("zero3", correct)):
        scores = {"exact_match": {"correct": count, "rows": 1000}, "eval_losses": [0.1]}
        store(tmp_path, "experiment=accuracy", f"model.path={model}", f"system={system}", **scores)
    assert verdicts(tmp_path)["Equal accuracy"][0] == verdict
