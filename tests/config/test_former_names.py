"""A program that was written against an earlier release goes on working."""

import json
from dataclasses import replace

import pytest

import megatrain
from megatrain import InputError, Settings
from megatrain.config.schema import parse_config
from megatrain.launch.requests import request_id
from tests.command import QUICK, ROOT, composed, run_in_process
from tests.reference import cpu_engine, small_config

FORMER = {"wave_size": 4, "trip_size": 2, "kept_layers": 3}
CURRENT = {"accumulation_size": 4, "depth_first_size": 2, "uncheckpointed_layers": 3}


def test_the_librarys_names_are_where_they_were():
    names = "Batch DoesNotFit Engine InputError MegaTrainError Settings StepResult Unsupported"
    assert all(getattr(megatrain, name).__name__ == name for name in names.split())


def test_settings_and_plans_take_and_give_former_names():
    settings = Settings(batch_size=6, seq_len=14, **FORMER)
    assert settings == Settings(batch_size=6, seq_len=14, **CURRENT)
    assert (replace(settings, wave_size=5).accumulation_size, replace(settings, accumulation_size=6).wave_size) == (
        5,
        6,
    )
    with cpu_engine(small_config(), **FORMER) as engine:
        assert {name: getattr(engine.plan.policy, name) for name in FORMER} == FORMER
        assert engine.describe().items() >= {**FORMER, **CURRENT, "lean": False, "lent_units": 0}.items()
        assert engine.plan.shelf_bytes == 0


def test_former_keys_mean_what_they_meant():
    former, current = ([f"system.{key}={value}" for key, value in keys.items()] for keys in (FORMER, CURRENT))
    assert composed(*former) == composed(*current)
    assert request_id(composed(*former)) != request_id(composed())
    assert run_in_process(*QUICK, *former).config["system"].items() >= {**FORMER, **CURRENT}.items()
    with pytest.raises(InputError, match="former name"):
        composed("system.wave_size=1", "system.accumulation_size=2")


def test_every_key_of_a_stored_record_is_accepted():
    files = [*ROOT.glob("tests/bench/report/format_1/*.json"), *ROOT.glob("results/published/*/2*.json")]
    assert {parse_config(json.loads(file.read_text())["config"]).system.name for file in files} > {"megatrain"}
