import pytest

from megatrain.bench.report.headline import auto_table
from megatrain.bench.report.report import write_report
from publishing.records import runs_under
from tests.bench.report.test_report import store, table


def run(folder, system, seconds, *overrides, **fields):
    store(folder, "experiment=headline", f"system={system}", *overrides, seconds=(seconds, seconds), **fields)


def leads(folder, name="headline"):
    write_report(folder)
    shown = ("Workload", "Fastest peer", "Layers it recomputed", "Lead over it", "zero3")
    return [
        [row[heading].removesuffix(" (1 run)") for heading in shown if heading in row] for row in table(folder, name)
    ]


@pytest.mark.slow
@pytest.mark.usefixtures("drawing")
def test_a_row_pools_machines_but_each_ratio_stays_on_its_own(tmp_path):
    for system, seconds in {"megatrain": 2, "megatrain_auto": 1, "zero3": 5, "fsdp": 4, "native": 1}.items():
        run(tmp_path, system, seconds)
    for system, seconds in [("megatrain", 4), ("fsdp", 6), ("fsdp", 6.4)]:
        run(tmp_path, system, seconds, machine="bbbbbbbb")
    run(tmp_path, "zero3", 50, machine="without the engine")
    assert leads(tmp_path) == [["14b, 96 x 1,024 tokens", "fsdp", "48 of 48", "1.60x (1.50 to 2.00; 3 runs)", "2.50x"]]
    assert (tmp_path / "report/headline.svg").exists()


def test_each_kind_of_host_has_its_own_lead_with_its_runs_and_both_sides_state(tmp_path):
    for cache_mib, seconds in ((105, 4), (300, 3)):
        host = {"gpu": "NVIDIA H100", "cpu": "Intel(R) Xeon(R) Processor", "cpu_cache": f"{cache_mib * 1024} KB"}
        place = {"machine": str(cache_mib), "environment": host}
        run(tmp_path, "megatrain_auto", 2, plan={"resident_units": 7, "units": 30}, **place)
        run(tmp_path, "reflow", seconds, **place)
    cells = auto_table(runs_under(tmp_path)).cells
    assert cells[["Host", "The engine's state", "Its state", "Lead over it"]].to_numpy().tolist() == [
        ["Intel Xeon, 105 MiB cache", "7 of 30 units on the GPU", "weights on the GPU", "2.00x (1 run)"],
        ["Intel Xeon, 300 MiB cache", "7 of 30 units on the GPU", "weights on the GPU", "1.50x (1 run)"],
    ]


def test_auto_placement_meets_the_peer_that_comes_closest_on_its_own_machine(tmp_path):
    run(tmp_path, "megatrain_auto", 4)
    run(tmp_path, "zero3_tuned", 0, "system.offload_ratio=0.1", status="out_of_memory")
    run(tmp_path, "zero3_tuned", 5, "system.offload_ratio=0.3")
    run(tmp_path, "megatrain_auto", 2, machine="bbbbbbbb")
    run(tmp_path, "zero3_tuned", 3, "system.offload_ratio=0.5", machine="bbbbbbbb")  # fewer seconds, but further behind
    assert leads(tmp_path, "headline_auto") == [
        ["14b, 96 x 1,024 tokens", "zero3_tuned, offload_ratio=0.3", "48 of 48", "1.25x"]
    ]
    assert not list(tmp_path.glob("report/headline.*"))


@pytest.mark.slow
def test_a_peer_that_recomputes_is_flagged_and_its_best_micro_batch_sets_the_lead(tmp_path):
    def is_flagged():
        return "A smaller train.micro_batch_size" in (tmp_path / "report/report.md").read_text()

    run(tmp_path, "megatrain", 2)
    run(tmp_path, "zero3", 4, plan={"uncheckpointed_layers": 0})
    run(tmp_path, "reflow", 3, plan={"uncheckpointed_layers": 8})
    assert [row[1:] for row in leads(tmp_path)] == [["reflow", "40 of 48", "1.50x", "2.00x"]]
    assert is_flagged()
    run(tmp_path, "reflow", 2.5, "train.micro_batch_size=8", plan={"uncheckpointed_layers": 48})
    assert [row[1:] for row in leads(tmp_path)] == [["reflow, micro_batch_size=8", "0 of 48", "1.25x", "2.00x"]]
    assert not is_flagged()


def test_workloads_on_two_machines_are_told_apart(tmp_path):
    for system, seconds in {"megatrain": 2, "zero3": 4}.items():
        run(tmp_path, system, seconds)
    for system, seconds in {"megatrain": 2, "reflow": 3}.items():
        run(tmp_path, system, seconds, "optim.clip=0", machine="bbbbbbbb")
    assert {workload.split("tokens, ")[1]: others for workload, *others in leads(tmp_path)} == {
        "optim.clip=default": ["zero3", "48 of 48", "2.00x", "2.00x"],
        "optim.clip=0.0": ["reflow", "48 of 48", "1.50x", "-"],
    }


@pytest.mark.usefixtures("drawing")
@pytest.mark.slow
def test_the_table_goes_once_the_engine_has_no_peer(tmp_path):
    run(tmp_path, "megatrain", 2)
    run(tmp_path, "zero3", 4)
    write_report(tmp_path)
    assert len(list(tmp_path.glob("report/headline.*"))) == 4
    next(tmp_path.glob("*zero3*.json")).unlink()
    write_report(tmp_path)
    assert not list(tmp_path.glob("report/headline.*"))
