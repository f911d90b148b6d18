"""Hand-set options that cannot take effect, and plans that are given."""

import json
import warnings
from dataclasses import replace

import pytest
import torch

from megatrain import DoesNotFit, Engine, InputError, Plan, SettingWarning
from tests.command import QUICK, command_in_process, run_in_process
from tests.reference import cpu_engine, small_config, uneven_batch, whole_state


def notices(make):
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        make().close()
    return [str(notice.message).partition("=")[0] for notice in caught if notice.category is SettingWarning]


@pytest.mark.parametrize(
    ("ignored", "beside"),
    [
        ({"slice_tokens": 14}, {}),
        ({"micro_batch_size": 7}, {}),
        ({"micro_batch_size": 4}, {"accumulation_size": 2}),
        ({"micro_batch_size": 2}, {"slice_tokens": 4}),
        ({"accumulation_size": 7}, {}),
        ({"uncheckpointed_layers": 6}, {}),
        ({"offloaded_layers": 4}, {"uncheckpointed_layers": 2}),
        ({"checkpoint_interval": 2}, {"uncheckpointed_layers": 5}),
        ({"depth_first_size": 2}, {"uncheckpointed_layers": 0}),
        ({"selective_checkpointing": True}, {}),
        ({"share_update": True}, {}),
        ({"weight_slots": 1}, {}),
    ],
)
def test_an_option_that_changes_nothing_gets_a_notice(ignored, beside):
    assert notices(lambda: cpu_engine(small_config(), **beside)) == []
    assert notices(lambda: cpu_engine(small_config(), **beside, **ignored)) == list(ignored)


def test_options_that_take_effect_get_none():
    chosen = {
        "placement": "host",
        "share_update": True,
        "weight_slots": 1,
        "micro_batch_size": 1,
        "depth_first_size": 2,
    }
    chosen |= {"accumulation_size": 4, "uncheckpointed_layers": 2, "offloaded_layers": 3, "checkpoint_interval": 2}
    assert notices(lambda: cpu_engine(small_config(), **chosen)) == []


@pytest.mark.slow
def test_the_command_shows_notices_and_names_keys_that_no_system_reads(tmp_path, capsys):
    command_in_process(tmp_path, *QUICK, "system.slice_tokens=64", "system.liger=true")
    assert [line.split()[1] for line in capsys.readouterr().err.splitlines()] == ["system.liger", "slice_tokens=64"]
    command_in_process(tmp_path, "-m", *QUICK, "system=megatrain,native", "system.placement=host")
    assert not capsys.readouterr().err


def trained(engine):
    with engine:
        return engine.plan, [engine.step(uneven_batch(step)) for step in range(2)], whole_state(engine)


def test_a_recorded_plan_is_replayed_with_the_same_bits():
    chosen = {"placement": "host", "accumulation_size": 2, "offloaded_layers": 2, "checkpoint_interval": 2}
    first = cpu_engine(small_config(), dtype="bf16", **chosen)
    recorded = Plan.from_record(json.loads(json.dumps(first.describe())))
    with cpu_engine(small_config(), dtype="bf16") as default:
        settings = default.settings
    (plan, results, state), (again, same_results, same) = (
        trained(first),
        trained(Engine(small_config(), settings, plan=recorded)),
    )
    assert (plan, results) == (again, same_results)
    assert plan != default.plan
    assert torch.equal(state, same)
    assert notices(lambda: Engine(small_config(), replace(settings, micro_batch_size=5), plan=plan)) == [
        "micro_batch_size"
    ]


def test_a_plan_that_does_not_suit_the_model_or_the_memory_is_refused():
    with cpu_engine(small_config()) as deep:
        plan, settings = deep.plan, deep.settings
    with pytest.raises(InputError, match="does not suit this model"):
        Engine(small_config(num_hidden_layers=2), settings, plan=plan)
    with pytest.raises(DoesNotFit, match="Leave out the plan"):
        Engine(small_config(), replace(settings, host_gb=0.1), plan=plan)
    with pytest.raises(InputError, match="not the plan"):
        Plan.from_record(run_in_process(*QUICK, "system=native").plan)
