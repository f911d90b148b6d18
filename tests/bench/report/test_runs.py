"""Which files are records, and which of them stand for the same run."""

import json

from megatrain.bench.report.pooling import pooled
from megatrain.bench.report.runs import find_files, read_runs
from tests.bench.report.test_report import store


def test_saved_models_are_not_taken_for_records(tmp_path):
    for folder in ("runs/first/model", "records/runs"):
        (tmp_path / folder).mkdir(parents=True)
    (tmp_path / "runs/first/model/config.json").write_text("{}")
    record = store(tmp_path / "records/runs")
    assert find_files(tmp_path) == [record]


def test_the_plan_says_whether_a_run_used_a_disk(tmp_path):
    store(tmp_path, plan={"planned_disk_gb": 12.5})
    store(tmp_path, "system.disk_dir=unused", plan={"planned_disk_gb": 0})
    assert list(read_runs(find_files(tmp_path))[0]["system"]) == ["megatrain auto, disk", "megatrain auto"]


def test_a_record_without_the_newer_keys_pools_with_one_that_has_them(tmp_path):
    older = json.loads((path := store(tmp_path)).read_text())
    del older["cores_lacked"], older["config"]["data"]["lines"]
    older["config"].pop("save", None)
    path.write_text(json.dumps(older))
    store(tmp_path, "memory.disk_gb=0", cores_lacked=0.0)
    assert list(pooled(read_runs(find_files(tmp_path))[0])["runs"]) == [2]
