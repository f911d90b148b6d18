"""A record holds none of the user's text, and no folder of an absolute path."""

import json

import pytest

from megatrain.launch import process
from megatrain.launch.record import Record
from megatrain.training.privacy import portable, without_folders


def written(folder, *reports, before="", **data):
    config = {"system": {"name": "megatrain"}, "model": {"name": "tiny"}, "data": data}
    record = Record(config=config, environment={}, machine_id="")
    for fields in reports:
        record.update(fields)
    record.error = before + record.error
    return record, json.loads(record.write(folder).read_text())


def test_the_error_is_shown_whole_and_recorded_without_the_users_text(tmp_path):
    fields = process._prefixed({"error": "No column in 'my diagnosis'.", "recorded_error": "No column."}, "Rank 1: ")
    record, stored = written(tmp_path, fields, before="Interrupted. ")
    assert "my diagnosis" in record.error
    assert stored["error"] == "Interrupted. Rank 1: No column."
    assert "diagnosis" not in json.dumps(stored)
    assert "recorded_error" not in stored
    assert written(tmp_path, fields, {"error": "Killed."})[1]["error"] == "Killed."


@pytest.mark.parametrize(
    ("message", "shared"),
    [
        ("Cannot read /srv/Ada King/rows.csv: it is empty.", "Cannot read rows.csv: it is empty."),
        ("No data.path=~/clinic/rows.csv here", "No data.path=rows.csv here"),
        ("~ada/clinic/rows.csv is empty", "rows.csv is empty"),
        ("[Errno 2] No such file: '/srv/King, A. B/x.json'", "[Errno 2] No such file: 'x.json'"),
        ("Both /srv/a/one and /srv/b c/two.csv, or [/srv/x,/srv/y]", "Both one and two.csv, or [x,y]"),
        ("/srv/ada/rows.csv is no Qwen/Qwen3-8B. Try a/b", "rows.csv is no Qwen/Qwen3-8B. Try a/b"),
        ("Open file:///srv/ada/rows.csv or json:/srv/ada/b", "Open rows.csv or json:b"),
        ("See https://example.org/a/b, data/*/x.csv, ../up/x or 1 / 2", None),
        ("No </think> or </s> in </srv/ada/rows.csv>", "No </think> or </s> in <rows.csv>"),
    ],
)
def test_a_path_in_a_message_keeps_only_its_last_part(message, shared):
    assert without_folders(message) == (shared or message)


def test_a_folder_that_reads_like_a_sentence_is_known_from_the_settings_or_the_disk(tmp_path):
    (tmp_path / "Dr. King, notes").mkdir()
    error = f"{tmp_path}/Dr. King, notes/a.csv differs from /gone/St. Mary's/b.csv."
    _, stored = written(tmp_path, {"error": error}, path=["/gone/St. Mary's/b.csv", "~/clinic/c.csv", "d/e.csv"])
    assert stored["error"] == "a.csv differs from b.csv."
    assert stored["config"]["data"]["path"] == ["b.csv", "c.csv", "d/e.csv"]


def test_paths_leave_a_plan_too():
    assert portable({"disk": ("/mnt/ada/state",), "why": "kept in /mnt/ada/state"}) == {
        "disk": ["state"],
        "why": "kept in state",
    }
