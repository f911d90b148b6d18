"""TRL as a baseline."""

from dataclasses import replace

import pytest

from megatrain import Engine
from megatrain.training.objectives.grpo import GroupRelative
from tests.command import run_in_process

GRPO = ("model=tiny", "train.loss=grpo", "train.reward=random", "train.samples=4", "generation.max_tokens=5")
SMALL = ("train.batch_size=3", "train.steps=3", "optim.lr=1e-3", "generation.temperature=0.8")


@pytest.mark.slow
@pytest.mark.parametrize("rows", [("train.seq_len=12",), ("train.seq_len=200", "data.lengths=chat", "data.pack=true")])
def test_on_the_same_samples_it_takes_the_engines_steps(monkeypatch, rows):
    drawn, rewards = [], GroupRelative._rewards
    monkeypatch.setattr(GroupRelative, "_rewards", lambda self, found: drawn.append(found) or rewards(self, found))
    theirs = run_in_process(*GRPO, *SMALL, *rows, "system=trl", "train.micro_batch_size=5")
    assert (theirs.status, theirs.step_tokens) == ("ok", [3 * 4 * 5] * 3), theirs.error

    def replayed(engine, *_, **__):
        samples = drawn.pop(0)
        batch = samples.batch(temperature=0.8)
        scored = zip(samples.replies, engine.log_probabilities(batch), strict=True)
        return [replace(reply, log_probabilities=own) for reply, own in scored]

    monkeypatch.setattr(Engine, "generate", replayed)
    ours = run_in_process(*GRPO, *SMALL, *rows)
    assert ours.metrics["reward"] == theirs.metrics["reward"]
    assert ours.grad_norms == pytest.approx(theirs.grad_norms, rel=1e-3) and min(ours.grad_norms) > 0


@pytest.mark.parametrize("overrides", [("model=tiny",), (*GRPO, "export_dir=tuned")])
def test_it_only_times_grpo(overrides):
    record = run_in_process(*overrides, "system=trl")
    assert record.status == "unsupported" and "only times train.loss=grpo" in record.error
