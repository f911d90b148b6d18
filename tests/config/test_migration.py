"""Former names are refused with the current ones, and stored records that hold them still open."""

import json
from dataclasses import asdict

import pytest

import megatrain
from megatrain import InputError, Plan, Settings
from megatrain.cli.config_files import with_file_expanded
from megatrain.config.migration import migrated
from megatrain.config.parsing import parse_config
from megatrain.launch.requests import request_id
from tests.command import ROOT, composed
from tests.reference import cpu_engine, small_config

FORMER = {"wave_size": 4, "trip_size": 2, "kept_layers": 3}
CURRENT = {"accumulation_size": 4, "depth_first_size": 2, "uncheckpointed_layers": 3}


def test_the_librarys_names_are_where_they_were():
    names = "Batch DoesNotFit Engine InputError MegaTrainError Settings StepResult Unsupported"
    assert all(getattr(megatrain, name).__name__ == name for name in names.split())


@pytest.mark.parametrize(("former", "current"), list(zip(FORMER, CURRENT, strict=True)))
def test_a_former_name_is_refused_with_the_current_one(tmp_path, former, current):
    with pytest.raises(InputError, match=f"{former} is now {current}"):
        Settings(batch_size=6, seq_len=14, **{former: 2})
    (tmp_path / "mine.yaml").write_text(f"system:\n  {former}: 2")
    with pytest.raises(InputError, match=f"is now system.{current}"):
        with_file_expanded([str(tmp_path / "mine.yaml")])


def test_a_new_plan_has_only_current_names_and_a_stored_one_opens():
    with cpu_engine(small_config(), **CURRENT) as engine:
        described, policy = engine.describe(), engine.plan.policy
    assert described.items() >= CURRENT.items()
    assert not described.keys() & {*FORMER, "lean", "lent_units"}
    others = {name: value for name, value in described.items() if name not in (*CURRENT, "selective_checkpointing")}
    assert Plan.from_record(others | FORMER | {"lean": False, "lent_units": 0}).policy == policy
    assert Plan.from_record(others | FORMER | {"lean": True}).policy.selective_checkpointing


@pytest.mark.parametrize("names", [FORMER, FORMER | CURRENT])
def test_a_record_with_former_names_replays(tmp_path, capsys, names):
    config = asdict(composed())
    config["system"] = {"name": "megatrain", "lend_state": False, **names}
    (tmp_path / "record.json").write_text(json.dumps({"schema_version": 1, "config": config}))
    replayed = composed(*with_file_expanded([str(tmp_path / "record.json")]))
    assert vars(replayed.system).items() >= CURRENT.items()
    assert "leaves out lend_state" in capsys.readouterr().err


def test_requests_keep_the_ids_that_they_had_under_former_names():
    assert request_id(composed(*(f"system.{key}={value}" for key, value in CURRENT.items()))) == "621e727d54a7871d"
    assert (
        request_id(composed("model.path=a/b", "data.path=c/d", "train.loss=dpo", "parallel.ranks=2"))
        == "79e8548e9abbd831"
    )


@pytest.mark.slow
def test_every_key_of_a_stored_record_is_accepted():
    files = [*ROOT.glob("tests/bench/report/format_1/*.json"), *ROOT.glob("results/published/*/2*.json")]
    configs = (migrated(json.loads(file.read_text()))["config"] for file in files)
    assert {parse_config(config).system.name for config in configs} > {"megatrain"}
