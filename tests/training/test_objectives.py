"""An objective in a file of the user's, and the metrics that it reports."""

import ast
import json
from pathlib import Path

import pytest

import megatrain
from tests.command import QUICK, ROOT, command_in_process, read_records, run_in_process
from tests.test_docs import blocks

HEAD = "import torch\nfrom megatrain import Objective\n"
MEAN = f"""{HEAD}
class Own(Objective):
    def loss(self, batch, rows, log_probabilities):
        return -torch.cat(log_probabilities).sum() / batch.targets
"""


def test_the_docs_objective_reports_its_metric_everywhere(job, tmp_path):
    Path("focal.py").write_text(next(block for block in blocks("library.md", "python") if "focal.py" in block))
    given = ("model.path=model", "data.path=rows.jsonl", "data.holdout=0.2", "train.steps=3", "train.batch_size=8")
    printed = command_in_process(tmp_path, *given, "train.loss=focal.py:Focal", "optim.lr=3e-3", "metrics_dir=metrics")
    (record,) = read_records(tmp_path)
    lines = [json.loads(line) for line in Path("metrics/metrics.jsonl").read_text().splitlines()]
    for prefix, count in (("", 3), ("eval_", 2)):
        values, name = record[f"{prefix}metrics"]["mean_probability"], f"{prefix}mean_probability"
        assert len(values) == count
        assert values == [line[name] for line in lines if name in line]
        assert all(f"mean_probability {value:.4g}" in printed for value in values)
    assert record["losses"][-1] < record["losses"][0]
    assert record["reward_margins"] == []


def test_an_objective_with_the_usual_loss_trains_as_sft_does_and_may_leave_a_metric_out(job):
    Path("own.py").write_text(f"""{MEAN}
    def metrics(self, batch, log_probabilities):
        return {{"second": 1}} if self.engine.updates == 2 else {{}}
""")
    same = ("train.steps=3", "checkpoint.dir=null", "save=false", "data.holdout=0.2")
    own, usual = job(*same, "train.loss=own.py:Own"), job(*same)
    assert own.losses + own.eval_losses == pytest.approx(usual.losses + usual.eval_losses, rel=1e-5)
    assert (own.metrics, usual.metrics) == ({"second": [None, 1, None]}, {})


def test_a_negative_loss_is_not_taken_for_divergence(job):
    Path("own.py").write_text(MEAN.replace("/ batch.targets", "/ batch.targets - 100 * len(rows)"))
    record = job("train.steps=1", "optim.lr=0", "checkpoint.dir=null", "train.loss=own.py:Own")
    assert (record.status, record.losses[0] < -100) == ("ok", True)


@pytest.mark.parametrize(
    ("text", "more", "words"),
    [
        (None, (), "own.py, which does not exist"),
        ("def (", (), "own.py: SyntaxError"),
        ("\n1 / 0", (), "own.py, line 2: ZeroDivisionError"),
        (HEAD, (), "names Own, which own.py does not define"),
        ("class Own: ...", (), "must be a subclass of megatrain.Objective"),
        (f"{HEAD}class Own(Objective):\n    def step(self, batch, lr): ...", (), "must define loss, or else both"),
        (MEAN, ("system=native",), "Only system=megatrain has train.loss=own.py:Own"),
        (f"{MEAN}    pairs = True", (), "needs data.path"),
        (f"{MEAN}    pairs = True", ("data.path=rows.jsonl", "data.text_column=a"), "with data.text_column"),
    ],
)
def test_an_objective_that_cannot_run_is_refused_before_the_model_loads(tmp_path, monkeypatch, text, more, words):
    monkeypatch.chdir(tmp_path)
    if text is not None:
        Path("own.py").write_text(text)
    record = run_in_process("train.loss=own.py:Own", *more)
    assert words in record.error
    assert record.parameters is None


@pytest.mark.parametrize(("metrics", "words"), [("{'lr': 1}", "called 'lr'"), ("{'a': torch.ones(2)}", "one number")])
def test_a_metric_that_cannot_be_recorded_is_refused(tmp_path, metrics, words):
    (tmp_path / "own.py").write_text(f"{MEAN}    def metrics(self, *_):\n        return {metrics}")
    assert words in run_in_process(*QUICK, f"train.loss={tmp_path}/own.py:Own").error


def test_the_built_in_objectives_import_only_the_public_library():
    files = list(ROOT.glob("megatrain/training/objectives/[!_]*.py"))
    assert files
    for node in (node for file in files for node in ast.walk(ast.parse(file.read_text()))):
        if isinstance(node, ast.ImportFrom) and (node.level or node.module.startswith("megatrain")):
            assert node.module == "megatrain"
            assert {alias.name for alias in node.names} <= set(megatrain.__all__)
        elif isinstance(node, ast.Import):
            assert not any(alias.name.startswith("megatrain.") for alias in node.names)
