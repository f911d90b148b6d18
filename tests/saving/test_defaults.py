"""No default loses a user's work: what a run saves by itself, when it finishes, stops or diverges."""

import json
import shlex
import shutil
import signal
from pathlib import Path
from types import SimpleNamespace

import pytest
import torch
from transformers import AutoModelForCausalLM

from megatrain import Engine, InputError
from megatrain.config.unread import unread_keys
from megatrain.launch import supervisor
from megatrain.saving import export
from megatrain.training import objectives, saver
from tests.command import QUICK, command_in_process, composed, read_records, write_rows
from tests.reference import uneven_batch
from tests.saving.test_checkpoints import contents, saves

OWN = ("checkpoint.dir=null", "results_dir=results")
BEST = ("data.eval_path=held.jsonl", "train.eval_every=1", "checkpoint.keep_best=true", "optim.schedule=constant")


def assert_same_model(folder, other):
    ours, theirs = (AutoModelForCausalLM.from_pretrained(each).state_dict() for each in (folder, other))
    torch.testing.assert_close(ours, theirs, rtol=0, atol=0)


def in_runs(pattern="*"):
    return sorted(str(Path(*path.parts[3:])) for path in Path("results/runs").glob(f"*/{pattern}"))


def hold_out(seed):
    write_rows(Path("held.jsonl"), [{"input_ids": row.tolist()} for row in uneven_batch(seed).input_ids])


def hang_up(monkeypatch, at, during="step"):
    """The signal comes during that call of the objective, once."""
    original, calls = getattr(objectives.Supervised, during), iter(range(1, 10**6))

    def signalling(*arguments):
        if next(calls) == at:
            assert callable(signal.getsignal(signal.SIGTERM))
            signal.raise_signal(signal.SIGTERM)
        return original(*arguments)

    monkeypatch.setattr(objectives.Supervised, during, signalling)


@pytest.mark.parametrize(
    ("overrides", "saves"),
    [
        ([], False),
        (["data.path=a.jsonl"], True),
        (["export_dir=out"], True),
        (["data.path=a.jsonl", "save=false"], False),
        (["data.path=a.jsonl", "experiment=headline"], False),
        (["data.path=a.jsonl", "model.fold=2"], False),
        (["data.path=a.jsonl", "task=rows"], False),
    ],
)
def test_a_run_on_a_users_rows_saves_unless_it_only_measures(overrides, saves):
    assert composed(*overrides).save is saves


def test_a_stopped_run_prints_the_command_that_finishes_it(tmp_path, job, monkeypatch, capsys):
    same = ("model.path=model", "data.path=rows.jsonl", "train.batch_size=4", "results_dir='my results'")
    whole = command_in_process(tmp_path, *same, "export_dir=whole")
    assert "Saved the model: whole" in whole
    assert not list(tmp_path.glob("my results/runs/*"))

    hang_up(monkeypatch, at=2)
    printed = command_in_process(tmp_path, *same, exit_code=130)
    assert "error" not in printed + capsys.readouterr().err
    (folder,) = tmp_path.glob("my results/runs/*")
    assert [path.name for path in folder.glob("*/step-*")] == ["step-00000002"]

    printed = command_in_process(tmp_path, *shlex.split(printed.splitlines()[-1])[2:])
    assert "Resuming after step 2" in printed
    assert f"Saved the model: {folder.relative_to(tmp_path)}/model" in printed
    assert [path.name for path in tmp_path.glob("my results/runs/*/*")] == ["model"]
    assert_same_model(folder / "model", "whole")


def test_the_record_has_the_size_and_the_time_of_each_checkpoint(job):
    record = job(*OWN, "train.steps=3", "checkpoint.every=2", "checkpoint.dir=kept")
    sizes = [sum(len(file.read_bytes()) for file in folder.iterdir()) for folder in sorted(Path("kept").glob("step-*"))]
    assert record.checkpoint_bytes == sizes
    assert [seconds > 0 for seconds in record.checkpoint_seconds] == [True, True]


def test_a_stop_during_the_last_evaluation_loses_no_step(job, monkeypatch):
    hang_up(monkeypatch, at=4, during="evaluate")  # each evaluation has three batches
    assert job(*OWN, "data.eval_path=rows.jsonl", "train.steps=2").status == "interrupted"
    assert in_runs("*/step-*") == ["checkpoints/step-00000002"]


def test_an_export_that_fails_leaves_a_checkpoint(job, monkeypatch):
    def failing(*_):
        raise OSError("Input/output error")

    monkeypatch.setattr(export, "write_shards", failing)
    assert job(*OWN, "train.steps=2").error.startswith("Could not export")
    assert in_runs("*/*") == ["checkpoints/step-00000002"]


def fail(monkeypatch, at, method):
    """That call of the engine's method does its work, and then raises. Later calls pass."""
    original, calls = getattr(Engine, method), iter(range(1, 10**6))

    def failing(*arguments, **keywords):
        result = original(*arguments, **keywords)
        if next(calls) == at:
            raise OSError("Stale file handle")
        return result

    monkeypatch.setattr(Engine, method, failing)


def test_a_run_that_fails_saves_its_steps_and_resumes_to_the_same_result(job, monkeypatch):
    job(*OWN, "train.steps=4", "export_dir=whole")
    fail(monkeypatch, 3, "backward")
    failed = job(*OWN, "train.steps=4")
    assert (failed.status, failed.error) == ("failed", "OSError: Stale file handle")
    assert in_runs("*/*") == ["checkpoints/step-00000002"]
    [setting] = (word for word in failed.warnings[-1].split() if word.startswith("checkpoint.dir="))
    assert job(*OWN, "train.steps=4", setting, "export_dir=resumed").first_step == 2
    assert_same_model("resumed", "whole")


@pytest.mark.parametrize(("method", "kept"), [("backward", [2, 3]), ("update", [2])])
def test_a_failure_spares_the_last_sound_checkpoint_and_saves_no_half_step(tmp_path, job, monkeypatch, method, kept):
    fail(monkeypatch, 4, method)
    assert job("checkpoint.every=2", "checkpoint.keep=1").status == "failed"
    assert saves(tmp_path) == [f"step-{step:08d}" for step in kept]


def test_a_failure_to_save_does_not_hide_the_first_one(job, monkeypatch):
    fail(monkeypatch, 2, "backward")
    monkeypatch.setattr(Engine, "state_parts", lambda *_, **__: 1 / 0)
    failed = job()
    assert "Stale file handle" in failed.error and "could not be saved" in failed.warnings[-1]


def test_each_hour_replaces_the_checkpoint_before_it(job, monkeypatch):
    monkeypatch.setattr(saver, "SAVE_EVERY_SECONDS", 0)
    seen, step = [], Engine.step
    monkeypatch.setattr(Engine, "step", lambda *given: seen.append(in_runs("*/step-*")) or step(*given))
    assert job(*OWN, "train.steps=3").status == "ok"
    assert seen == [[], ["checkpoints/step-00000001"], ["checkpoints/step-00000002"]]
    assert in_runs() == ["model"]


@pytest.mark.parametrize("system", ["megatrain", "native"])
def test_a_stop_without_a_checkpoint_saves_the_weights_and_spares_an_export(tmp_path, job, monkeypatch, system):
    same = (*OWN, f"system={system}", "export_dir=tuned", "optim.schedule=constant")
    job(*same, "train.steps=2")
    before = contents(tmp_path / "tuned")
    monkeypatch.setattr(shutil, "disk_usage", lambda _: SimpleNamespace(free=2 * sum(map(len, before.values()))))
    hang_up(monkeypatch, at=2)
    stopped = job(*same)
    assert (stopped.status, contents(tmp_path / "tuned")) == ("interrupted", before)
    assert any("a stop will save only the weights" in said for said in stopped.warnings) == (system == "megatrain")
    assert_same_model(next(tmp_path.glob("results/runs/*/model-at-step-2")), "tuned")


def test_what_cannot_fit_is_refused_before_a_shard_is_opened(job, monkeypatch):
    monkeypatch.setattr(export, "open_stored", lambda *_: pytest.fail("a shard was opened"))
    refused = job(*OWN, "memory.host_gb=0.001")
    assert (refused.status, refused.plan) == ("out_of_memory", None)
    monkeypatch.setattr(shutil, "disk_usage", lambda _: SimpleNamespace(free=1000))
    assert job(*OWN).error.startswith("Saving needs")
    assert not list(Path("results/runs").iterdir())


def test_the_best_step_is_the_one_that_is_exported(tmp_path, job):
    hold_out(6)
    record = job(*OWN, *BEST, "optim.lr=0.03", "train.steps=5")
    best = record.eval_losses.index(min(record.eval_losses[1:]))
    assert best < 5
    assert any(line.startswith(f"Saved the model of step {best}, the best") for line in record.lines)
    job(*OWN, "optim.schedule=constant", "optim.lr=0.03", f"train.steps={best}", "export_dir=expected")
    assert_same_model(next(tmp_path.glob("results/runs/*/model")), "expected")


def test_a_resumed_run_names_what_changed_and_a_finished_one_refuses_it(tmp_path, job):
    job("train.steps=2", "save=false")
    refused = job("train.steps=2", "optim.weight_decay=0.3", "export_dir=tuned")
    assert (refused.status, list((tmp_path / "tuned").iterdir())) == ("failed", [])
    assert "optim.weight_decay was 0.01, and is now 0.3" in refused.error
    (warning,) = job("train.steps=3", "optim.clip=2", "save=false").warnings
    assert "train.steps was 2, and is now 3; optim.clip was 1.0, and is now 2.0." in warning


@pytest.mark.slow
@pytest.mark.parametrize("is_older", [False, True])
def test_checkpoints_that_a_run_chose_to_keep_outlive_one_that_says_nothing(tmp_path, job, monkeypatch, is_older):
    with monkeypatch.context() as patch:
        if is_older:
            patch.setattr("megatrain.saving.checkpoint._NOTES", "unknown.json")
        job("train.steps=3", "checkpoint.every=1", "checkpoint.keep=3", "save=false")
    job("train.steps=6", "checkpoint.every=1", "save=false")
    assert [int(name[5:]) for name in saves(tmp_path)] == [1, 2, 3, 5, 6]
    job("checkpoint.keep=1", "save=false")
    assert saves(tmp_path) == ["step-00000007"]


def test_the_best_on_other_rows_stays(tmp_path, job):
    same = (*BEST, "checkpoint.keep=1", "save=false")
    hold_out(6)
    job(*same, "train.steps=1", "train.eval_every=9")
    job("train.steps=2", "checkpoint.keep=1", "save=false")
    hold_out(7)
    job(*same, "train.steps=3")
    assert "step-00000001" in saves(tmp_path)
    assert json.loads((tmp_path / "saves/best.json").read_text())["step"] > 1


def test_a_run_that_diverges_says_so_and_replaces_nothing(tmp_path, job):
    same = ("export_dir=tuned", "checkpoint.keep=1", "optim.schedule=constant")
    job(*same, "train.steps=2")
    before = contents(tmp_path / "tuned")
    ruined = job(*same, "train.steps=4", "optim.lr=5", "checkpoint.every=1")
    assert (ruined.status, "diverged" in ruined.error, contents(tmp_path / "tuned")) == ("failed", True, before)
    assert saves(tmp_path) == ["step-00000002", "step-00000004"]
    with pytest.raises(SystemExit, match="had diverged"):
        command_in_process(tmp_path, "task=export", "checkpoint.dir=saves", "export_dir=tuned")


@pytest.mark.parametrize(
    ("overrides", "message"),
    [
        (["model.path=model", "export_dir=out"], "export_dir needs data.path"),
        (["model.path=model", "save=true"], "save needs data.path"),
        (["checkpoint.keep=4"], "checkpoint.keep needs checkpoint.dir"),
        (["data.path=a.jsonl", "system=native", "checkpoint.every=4"], "Leave out checkpoint.every"),
    ],
)
def test_saving_that_would_mislead_is_refused(overrides, message):
    with pytest.raises(InputError, match=message):
        composed(*overrides)


@pytest.mark.parametrize("more", [["model.shape.hidden_size=128"], ["-m", "+model.shape.head_dim=8,16"]])
def test_a_shape_is_refused_beside_a_path(tmp_path, more):
    with pytest.raises(SystemExit, match=r"cannot be used with model\.path"):
        command_in_process(tmp_path, *more, "model.path=model")


@pytest.mark.parametrize(("system", "disk_gb"), [("megatrain_auto", 0), ("megatrain_disk", None), ("infinity", None)])
def test_a_search_for_what_fits_takes_no_disk_by_itself(system, disk_gb):
    assert composed("experiment=capacity", f"system={system}").memory.disk_gb == disk_gb


def test_keys_that_a_run_has_no_use_for_are_named():
    def named(*overrides):
        return [notice.split()[0] for notice in unread_keys(composed(*overrides))]

    assert named("data.text_column=body", "measure.answer_tokens=9") == ["measure.answer_tokens", "data.text_column"]
    assert named("task=plan", "export_dir=out") == ["export_dir"]
    assert named("data.path=a.txt", "data.lines=true", "export_dir=out") == named() == []


def test_a_retreat_keeps_the_time_that_starting_took(tmp_path, monkeypatch):
    clock, stages = SimpleNamespace(now=0), supervisor._stages

    def with_a_later_plan(*given):
        for fields in stages(*given):
            yield fields
            if "plan" in fields:
                clock.now += 50
                yield {"plan": fields["plan"]}

    monkeypatch.setattr(supervisor, "time", SimpleNamespace(perf_counter=lambda: clock.now))
    monkeypatch.setattr(supervisor, "_stages", with_a_later_plan)
    command_in_process(tmp_path, *QUICK)
    assert (clock.now, read_records(tmp_path)[0]["startup_seconds"]) == (50, 0)
