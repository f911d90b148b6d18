"""A user's own file of settings, a replayed record, the recipes and cards, and the help."""

import re

import pytest

from megatrain.cli.config_files import with_file_expanded
from megatrain.cli.overrides import options
from megatrain.config.schema import Config, dotted
from megatrain.errors import InputError
from tests.command import QUICK, command_in_process, composed, read_records, write_rows

MINE = """
model: tiny
model.shape.hidden_size: 32
data:
  path: my rows.jsonl
train: {epochs: 2, batch_size: 2}
optim:
  lr: 1e-3
results_dir: results
"""


def test_a_file_runs_from_any_directory_and_its_record_replays(tmp_path):
    (project := tmp_path / "project").mkdir()
    (project / "mine.yaml").write_text(MINE)
    write_rows(project / "my rows.jsonl", [{"text": f"Row {number}."} for number in range(4)])
    command_in_process(tmp_path, "project/mine.yaml", "train.seed=3", "checkpoint.dir=saves")
    (first,) = read_records(project)
    assert (len(first["losses"]), first["config"]["optim"]["lr"], first["config"]["train"]["seed"]) == (4, 1e-3, 3)

    (path,) = project.glob("results/records/*.json")
    command_in_process(tmp_path, str(path))
    (replayed,) = read_records(tmp_path)
    assert replayed["losses"] == first["losses"]
    assert replayed["config"]["model"] == first["config"]["model"]


def test_a_files_own_objective_is_found_beside_it(tmp_path):
    (tmp_path / "mine.py").touch()
    (tmp_path / "mine.yaml").write_text("train.loss: mine.py:Mine")
    assert composed(*with_file_expanded([str(tmp_path / "mine.yaml")])).train.loss == f"{tmp_path}/mine.py:Mine"


def test_the_command_lines_steps_replace_a_files_epochs(tmp_path):
    (tmp_path / "mine.yml").write_text("\ufefftrain.epochs: 3\r\n\r\nmodel:\r\n  freeze: ['*.layers.[01].*']\r\n")
    config = composed(*with_file_expanded([str(tmp_path / "mine.yml"), "train.steps=5"]))
    assert (config.train.steps, config.train.epochs, config.model.freeze) == (5, None, ["*.layers.[01].*"])


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("train:\n  stpes: 3", "Did you mean train.steps"),
        ("train.steps: 3\ntrain:\n  steps: 4", "sets train.steps twice"),
        ("train.steps: 3\ntrain.steps: 4", "duplicate key"),
        ("optim:\n  schedule:", "optim.schedule is empty"),
        ("data.shuffle:", "data.shuffle is empty"),
        ("- a list", "holds no settings"),
        ("", "holds no settings"),
        ("train: [", "Cannot read"),
        ("task: !!python/object/apply:os.getcwd []", "Cannot read"),
    ],
)
def test_a_bad_file_is_refused_with_its_cause(tmp_path, text, message):
    (tmp_path / "mine.yaml").write_text(text)
    with pytest.raises(InputError, match=message):
        with_file_expanded([str(tmp_path / "mine.yaml")])


@pytest.mark.parametrize(
    ("recipe", "machine"),
    [
        ("8b_24gb", ("model=7b", "card=rtx4090", "memory.host_gb=64")),
        ("lora_24gb", ("model=8b", "card=rtx4090", "memory.host_gb=32")),
        ("14b_h100", ("model=14b", "card=h100", "memory.host_gb=134")),
        ("dpo", ("model=7b", "card=h100", "memory.host_gb=134")),
    ],
)
@pytest.mark.slow
@pytest.mark.usefixtures("without_ladder")
def test_each_recipe_fits_its_machine(tmp_path, recipe, machine):
    printed = command_in_process(tmp_path, "task=plan", f"recipe={recipe}", "model.path=null", *machine)
    assert next(line for line in printed.splitlines() if line.startswith("megatrain auto  ")).split()[2] == "yes"


def test_every_card_states_its_memory_and_rate():
    for card in options("card"):
        config = composed("task=plan", f"card={card}")
        assert config.memory.gpu_gb >= 24 and config.rates.tflops > 40


def test_the_help_explains_every_key_and_the_version_names_the_libraries(tmp_path):
    shown = command_in_process(tmp_path, "--help", exit_code=0)
    assert all(re.search(rf"^  {re.escape(key)}(=\S+)? +\w", shown, re.MULTILINE) for key in dotted(Config()))
    assert "optim.beta2=0.999" in shown
    assert "transformers 5." in command_in_process(tmp_path, "--version")


def test_a_crash_names_the_log_with_its_traceback(tmp_path, monkeypatch, capsys):
    monkeypatch.setattr("megatrain.training.loop.learning_rate", lambda *_: 1 / 0)
    with pytest.raises(SystemExit):
        command_in_process(tmp_path, *QUICK)
    (log,) = tmp_path.glob("results/logs/*")
    assert log.name in capsys.readouterr().err
    assert "loop.py" in log.read_text()
