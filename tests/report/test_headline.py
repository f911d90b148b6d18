from megatrain.report.report import write_report
from tests.report.test_report import store, table


def run(folder, system, seconds, *overrides, **fields):
    store(folder, "experiment=headline", f"system={system}", *overrides, seconds=(seconds, seconds), **fields)


def test_a_row_joins_machines_but_each_ratio_stays_on_its_own(tmp_path):
    for system, seconds in {"megatrain": 2, "megatrain_auto": 1, "zero3": 5, "fsdp": 9}.items():
        run(tmp_path, system, seconds)
    run(tmp_path, "native", 0, status="out_of_memory")
    for system, seconds in {"megatrain": 4, "fsdp": 12}.items():
        run(tmp_path, system, seconds, machine="bbbbbbbb")
    run(tmp_path, "zero3", 50, machine="without the engine")
    write_report(tmp_path)
    assert table(tmp_path, "headline") == [
        {"GPU": "H100", "Workload": "14b, 96 x 1,024 tokens"}
        | {"megatrain auto": "0.50x", "zero3": "2.50x", "fsdp": "3.00x", "native": "out of memory"}
    ]
    assert (tmp_path / "report/headline.svg").exists()


def test_auto_placement_is_compared_on_its_own_machine(tmp_path):
    run(tmp_path, "megatrain", 2)
    run(tmp_path, "zero3", 4)
    write_report(tmp_path)
    assert not list(tmp_path.glob("report/headline_auto.*"))
    run(tmp_path, "megatrain_auto", 4, machine="bbbbbbbb")
    run(tmp_path, "zero3_tuned", 6, "system.offload_ratio=0.5", machine="bbbbbbbb")
    write_report(tmp_path)
    assert table(tmp_path, "headline_auto") == [
        {"GPU": "H100", "Workload": "14b, 96 x 1,024 tokens", "zero3_tuned, offload_ratio=0.5": "1.50x"}
    ]
    assert list(table(tmp_path, "headline")[0]) == ["GPU", "Workload", "zero3"]


def test_of_several_offload_ratios_the_closest_to_the_engine_is_shown(tmp_path):
    run(tmp_path, "megatrain_auto", 4)
    run(tmp_path, "zero3_tuned", 0, "system.offload_ratio=0.1", status="out_of_memory")
    run(tmp_path, "zero3_tuned", 5, "system.offload_ratio=0.3")
    run(tmp_path, "zero3_tuned", 8)
    run(tmp_path, "megatrain_auto", 2, machine="bbbbbbbb")
    run(tmp_path, "zero3_tuned", 3, "system.offload_ratio=0.5", machine="bbbbbbbb")  # fewer seconds, but further behind
    write_report(tmp_path)
    assert table(tmp_path, "headline_auto") == [
        {"GPU": "H100", "Workload": "14b, 96 x 1,024 tokens", "zero3_tuned": "2.00x"}
        | {"zero3_tuned, best offload_ratio": "1.25x (offload_ratio=0.3; 3 tried)"}
    ]


def test_workloads_on_two_machines_are_told_apart(tmp_path):
    for system, seconds in {"megatrain": 2, "zero3": 4}.items():
        run(tmp_path, system, seconds)
    for system, seconds in {"megatrain": 2, "reflow": 3}.items():
        run(tmp_path, system, seconds, "optim.clip=0", machine="bbbbbbbb")
    write_report(tmp_path)
    rows = {row["Workload"].split("tokens, ")[1]: (row["zero3"], row["reflow"]) for row in table(tmp_path, "headline")}
    assert rows == {"optim.clip=default": ("2.00x", "not run"), "optim.clip=0.0": ("not run", "1.50x")}


def test_the_table_goes_once_the_engine_has_no_peer(tmp_path):
    run(tmp_path, "megatrain", 2)
    run(tmp_path, "zero3", 4)
    write_report(tmp_path)
    assert len(list(tmp_path.glob("report/headline.*"))) == 3
    next(tmp_path.glob("*zero3*.json")).unlink()
    write_report(tmp_path)
    assert not list(tmp_path.glob("report/headline.*"))
