"""GRPO against TRL's trainer, its rewards, and distillation from the command line."""

import json
import sys
from dataclasses import replace
from pathlib import Path
from types import SimpleNamespace

import pytest
import torch
from safetensors.torch import load_file

from megatrain import Engine, InputError, Objective
from megatrain.training.divergence import Start, divergence
from megatrain.training.job import prepare
from megatrain.training.objectives.grpo import GroupRelative, advantages_of
from megatrain.training.rewards import Rewards
from megatrain.training.samples import Samples
from tests.command import command_in_process, composed, read_records, run_command, run_in_process, write_rows
from tests.data.loading import real_templates, tokenizer_for
from tests.reference import assert_same_gradients, saved_model
from tests.training.test_dpo import TEMPLATE, turn

ROWS = [{"prompt": turn("user", f"{n} + {n * n}?"), "Level": n, "answer": n + n * n} for n in range(8)]
REWARDS = """
from pathlib import Path
def evens(completion_ids, level, **_):
    return [1.0 if n == 1 else sum(token % 2 for token in ids) for ids, n in zip(completion_ids, level)]
def length(prompts, completions, **kwargs):
    pairs = enumerate(zip(completions, kwargs["Level"]))
    return [None if n == 1 or row == 0 else len(reply[0]["content"]) / 3 for row, (reply, n) in pairs]
async def flaky(completion_ids, level, trainer_state):
    if trainer_state.global_step == 2 and Path("broken").exists():
        raise ValueError("a secret")
    return evens(completion_ids, level)
def constant(completions): return [1] * len(completions)
def short(completions): return [1]
def wordy(completions): return ["a secret"] * len(completions)
def nan(completions): return [float("nan")] * len(completions)
def needy(completions, solution): return []
def sly(**kwargs): return kwargs["solution"]
"""
COMMON = ("model.path=model", "data.path=rows.jsonl", "train.batch_size=3", "train.dtype=fp32", "optim.lr=1e-3")
COMMON += ("generation.max_tokens=6", "train.steps=4")
GRPO = (*COMMON, "train.loss=grpo", "train.samples=4")
DISTIL = (*COMMON, "train.loss=distil", "train.teacher=teacher")


@pytest.fixture(autouse=True)
def folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    tokenizer = tokenizer_for(TEMPLATE)
    for name, width in (("model", 32), ("teacher", 48)):
        saved_model(name, vocab_size=len(tokenizer), num_hidden_layers=2, hidden_size=width)
        tokenizer.save_pretrained(name)
    write_rows(tmp_path / "rows.jsonl", ROWS)
    Path("rewards.py").write_text(REWARDS)


@pytest.mark.slow
def test_loss_and_gradients_equal_those_of_trl(monkeypatch):
    """The samples are ours, made uneven and given a sampler's errors. TRL works out the rest from them."""
    real_templates()
    from datasets import Dataset
    from trl import GRPOConfig, GRPOTrainer

    seen, sample = SimpleNamespace(), Objective.sample

    def roughened(self, batch, evaluating=False):
        if evaluating:
            return sample(self, batch, evaluating)
        seen.samples = samples = sample(self, batch)
        for row, reply in enumerate(samples.replies):
            count = 1 + row % len(reply.tokens)
            drawn = reply.log_probabilities[:count] + torch.randn(count)
            samples.replies[row] = replace(reply, tokens=reply.tokens[:count], log_probabilities=drawn)
        return samples

    def without_update(self, batch, lr, loss):
        result = self.backward(batch, loss=loss)
        seen.gradients, seen.rows = dict(self.named_gradients()), len(batch.lengths)
        return result

    torch.manual_seed(0)
    monkeypatch.setattr(Objective, "sample", roughened)
    monkeypatch.setattr(Engine, "step", without_update)
    rewards = "train.reward=[rewards.py:evens,rewards.py:length]"
    record = run_in_process(
        *GRPO, rewards, "train.steps=1", "data.shuffle=false", "generation.temperature=0.7", "save=false"
    )
    assert record.status == "ok" and seen.rows == 8, record.error

    replies = seen.samples.replies
    fixed = {
        "prompt_ids": [prompt.tokens for prompt in seen.samples.prompts],
        "completion_ids": [reply.tokens for reply in replies],
        "logprobs": [reply.log_probabilities.tolist() for reply in replies],
    }
    exec(REWARDS, functions := {})
    arguments = GRPOConfig(
        output_dir="trl",
        per_device_train_batch_size=12,
        num_generations=4,
        temperature=0.7,
        vllm_importance_sampling_mode="token_truncate",
        use_cpu=True,
        bf16=False,
        gradient_checkpointing=False,
        report_to=[],
    )
    rows = [row | {"level": row["Level"]} for row in ROWS[:3] for _ in range(4)]
    trainer = GRPOTrainer(
        "model",
        [functions["evens"], functions["length"]],
        arguments,
        Dataset.from_list(rows),
        processing_class=tokenizer_for(TEMPLATE),
        rollout_func=lambda *_: fixed,
    )
    trainer.model.train()
    inputs = trainer._generate_and_score_completions(rows)
    trainer.use_vllm, trainer.current_gradient_accumulation_steps = True, 1  # only then does it weigh the samples
    (loss := trainer._compute_loss(trainer.model, inputs)).backward()
    assert record.losses == pytest.approx([loss.item()], rel=1e-4)
    assert_same_gradients(seen.gradients, {name: each.grad for name, each in trainer.model.named_parameters()})
    for ours, theirs in (("reward",) * 2, ("reward_std",) * 2, ("no_signal_share", "frac_reward_zero_std")):
        assert record.metrics[ours] == pytest.approx(trainer._metrics["train"][theirs], rel=1e-5)


@pytest.mark.slow
def test_a_failed_reward_saves_the_work_and_the_run_resumes_to_the_same_result():
    common = (*GRPO, "train.reward=rewards.py:flaky", "generation.temperature=0.8", "results_dir=results")
    whole = run_in_process(*common, "export_dir=whole")
    assert whole.status == "ok" and max(whole.metrics["probability_gap"]) < 1e-6
    assert not any("taught nothing" in said for said in whole.warnings)
    assert whole.step_tokens[0] == round(12 * whole.metrics["reply_tokens"][0])
    [kept] = Path("results/runs").glob("*/samples.jsonl")
    lines = [json.loads(line) for line in kept.read_text().splitlines()]
    assert [line["step"] for line in lines] == [1, 2, 3, 4] and len({r["reward"] for r in lines[0]["replies"]}) > 1

    Path("broken").touch()
    failed = run_in_process(*common, "checkpoint.dir=saves")
    assert (failed.status, failed.losses) == ("failed", whole.losses[:2])
    assert failed.error == "The reward flaky raised ValueError in rewards.py, line 10: a secret"
    assert "secret" not in failed.write(Path()).read_text()
    assert "checkpoint.dir=saves" in failed.warnings[-1]
    Path("broken").unlink()
    resumed = run_in_process(*common, "checkpoint.dir=saves", "export_dir=resumed")
    assert resumed.grad_norms == whole.grad_norms[2:]
    torch.testing.assert_close(
        *(load_file(next(Path(name).glob("*.safetensors"))) for name in ("whole", "resumed")), atol=0, rtol=0
    )


@pytest.mark.parametrize("on_policy", [True, False])
@pytest.mark.slow
def test_distillation_learns_and_resumes_to_the_same_result(on_policy):
    write_rows(Path("rows.jsonl"), [{"question": f"{n} + 1?", "answer": n + 1} for n in range(8)])
    common = (*DISTIL, f"train.on_policy={on_policy}", "data.holdout=0.25")
    common = [each for each in common if on_policy or not each.startswith("generation")]
    whole = run_in_process(*common)
    assert whole.status == "ok" and whole.eval_losses[-1] < whole.eval_losses[0], whole.error
    run_in_process(*common, "checkpoint.dir=saves", "train.steps=2")
    resumed = run_in_process(*common, "checkpoint.dir=saves")
    assert (resumed.losses, resumed.eval_losses[-1]) == (whole.losses[2:], whole.eval_losses[-1])


@pytest.mark.slow
@pytest.mark.parametrize(
    ("reward", "words"),
    [("short", "1 values, and not a list of 12"), ("wordy", "returned ..."), ("nan", "returned nan")],
)
def test_nonsense_from_a_reward_stops_the_run(reward, words):
    record = run_in_process(*GRPO, f"train.reward=rewards.py:{reward}")
    assert record.status == "failed" and words in record.write(Path()).read_text()


@pytest.mark.slow
def test_a_step_without_any_signal_has_a_zero_gradient():
    record = run_in_process(
        *GRPO, "train.reward=[rewards.py:constant,exact_match]", "train.steps=1", "data.holdout=0.25"
    )
    assert (record.grad_norms, record.metrics["no_signal_share"], record.eval_losses) == ([0], [1], [-1, -1])
    assert record.metrics["reward/exact_match"] == [0]
    assert any("taught nothing" in said and "generation.max_tokens" in said for said in record.warnings)


@pytest.mark.slow
def test_the_summary_gives_the_reward(tmp_path):
    printed = command_in_process(tmp_path, *GRPO, "train.reward=rewards.py:constant", "train.steps=2")
    assert "Reward 1.0000 -> 1.0000 in 2 steps." in printed


@pytest.mark.slow
def test_the_experiment_counts_new_tokens_and_skips_no_group():
    record = run_in_process("experiment=rl", "train.batch_size=2", "train.steps=1", "model.layers=1")
    assert (record.step_tokens, record.metrics["no_signal_share"]) == ([2 * 8 * 512], [0]), record.error
    job = prepare(composed("experiment=rl", "train.batch_size=2"), print)
    assert job.source.batch(0).lengths == [200, 200] and job.settings.batch_size == 16


@pytest.mark.gpu
def test_on_a_gpu_sampling_and_training_agree_and_a_student_nears_its_teacher():
    common = ("generation.max_tokens=24", "train.seq_len=96", "train.steps=4", "system.placement=host")
    record = run_in_process(*common, "train.loss=grpo", "train.reward=random", "generation.temperature=0.3")
    assert record.status == "ok" and max(record.metrics["probability_gap"]) < 0.01, record.error
    record = run_in_process(*common, "train.loss=distil", "train.teacher=tiny", "train.on_policy=true")
    assert record.status == "ok" and record.losses[-1] < record.losses[0], record.error


@pytest.mark.parametrize(
    ("overrides", "words"),
    [
        (GRPO, "needs train.reward"),
        ((*GRPO, "train.reward=rewards.py:absent"), "does not define"),
        ((*GRPO, "train.reward=rewards.py:needy"), "needs the column solution"),
        ((*GRPO, "train.reward=rewards.py:sly"), "needs the column solution"),
        ((*GRPO, "train.reward=exact_match", "generation.max_tokens=60"), "line 1: .* leaves no room"),
        ((*GRPO, "train.reward=exact_match", "data.prompt_column=prompt", "data.response_column=a"), "needs a"),
        ((*GRPO, "train.reward=exact_match", "generation.temperature=0"), "above 0"),
        ((*COMMON, "train.teacher=teacher"), "needs train.loss=distil"),
        ((*DISTIL, "train.on_policy=true", "train.teacher=tiny"), "random weights"),
    ],
)
def test_refused_before_the_model_loads(overrides, words):
    with pytest.raises(InputError, match=words):
        prepare(composed(*overrides), lambda **_: None)


@pytest.mark.parametrize(
    ("text", "if_stopped", "if_cut"),
    [
        ("First take 3, then 12", 1, 0),
        ("So\n#### 12", 1, 0),
        ("So\n#### 12\nNow let us check 3", 1, 1),
        (r"So \boxed{12}. Let us check 3", 1, 1),
        (r"So \boxed{12", 1, 0),
        (r"So \boxed{3}. Let us check 12", 0, 0),
        ("12", 1, 1),  # the limit was made for a bare answer
    ],
)
def test_a_cut_reply_is_rewarded_only_for_an_answer_that_it_finished(text, if_stopped, if_cut):
    replies = [SimpleNamespace(tokens=[], stopped=stopped) for stopped in (True, False)]
    samples = Samples([SimpleNamespace(reference=12)] * 2, replies, 2, lambda _: text)
    assert Rewards(["exact_match"], [], steps=1)(samples, 1)[0].tolist() == [if_stopped, if_cut]


def scores_by(*names, calls=1):
    prompts, replies = [SimpleNamespace(given="?")] * 2, [SimpleNamespace(tokens=[1] * count) for count in (1, 2)]
    rewards, samples = Rewards(names, [], steps=calls), Samples(prompts, replies, 2, lambda tokens: "a" * len(tokens))
    return [rewards(samples, step)[0].tolist() for step in range(calls)]


JUDGES = """
import asyncio
LIMIT = asyncio.Semaphore(1)  # like a client's connections, it belongs to the loop that first waits for it
async def ask(text):
    async with LIMIT:
        return await asyncio.sleep(0, len(text))
async def first(completions): return await asyncio.gather(*map(ask, completions))
second = first
"""


def test_async_rewards_keep_their_event_loop():
    Path("judges.py").write_text(JUDGES)
    assert scores_by("judges.py:first", "judges.py:second", calls=2) == [[2, 4], [2, 4]]


IN_WORKERS = """
import concurrent.futures, csv, multiprocessing
from grading_rules import POINTS
def grade(text): return POINTS * len(text)
def graded(completions):
    with concurrent.futures.ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
        return list(pool.map(grade, completions))
"""


def test_a_reward_imports_the_files_beside_it_and_they_hide_no_library(monkeypatch):
    monkeypatch.setattr(sys, "path", [*sys.path])
    Path("own").mkdir()
    Path("own/grading_rules.py").write_text("POINTS = 3")
    Path("own/in_workers.py").write_text(IN_WORKERS)
    Path("own/csv.py").write_text("def ones(completions): return [1] * len(completions)")
    assert scores_by("own/csv.py:ones", "own/in_workers.py:graded") == [[4, 7]]
    assert sys.modules["csv"].reader


RUNS_CODE = """
import multiprocessing, os, signal, subprocess, sys, time
def run_code(completions, trainer_state):
    started = multiprocessing.Event()
    endless = multiprocessing.Process(target=lambda: (started.set(), time.sleep(600)))
    endless.start()
    started.wait()
    if trainer_state.global_step == 1:
        os.kill(os.getpid(), signal.SIGKILL)  # the worker outlives the run
    endless.terminate()
    endless.join(30)
    assert endless.exitcode == -signal.SIGTERM
    assert subprocess.run([sys.executable, "-c", "input()"], capture_output=True, timeout=30).returncode
    return list(range(len(completions)))
"""


@pytest.mark.slow
def test_the_processes_of_a_reward_can_be_ended_and_never_hold_up_the_run(tmp_path):
    Path("code_runner.py").write_text(RUNS_CODE)
    run_command(tmp_path, *GRPO, "train.reward=code_runner.py:run_code", "measure.timeout_seconds=120")
    [record] = read_records(tmp_path)
    assert (record["status"], len(record["losses"])) == ("killed", 1), record["error"]


def test_a_missing_reward_is_left_out_of_its_group():
    advantages = advantages_of(torch.tensor([[0, 2, torch.nan], [0.1, 0.1, 0.1], [torch.nan, 5, torch.nan]]))
    expected = torch.tensor([[-1, 1, 0], [0, 0, 0], [0, 0, 0]]) / (2**0.5 + 1e-4)
    torch.testing.assert_close(advantages, expected, atol=0, rtol=1e-6)


@pytest.mark.parametrize(("first", "spread", "has_diverged"), [(0.03, 0.17, False), (0.7, 0.45, True)])
def test_a_reward_that_fell_to_nothing_has_diverged_unless_luck_explains_it(first, spread, has_diverged):
    engine, saved = SimpleNamespace(settings=SimpleNamespace(batch_size=64)), torch.tensor([spread / 8])
    objective = GroupRelative(engine, SimpleNamespace(restored=lambda *_: saved))
    objective.evaluate = lambda _: {"loss": 0.0, "reward_std": 0.0}
    assert bool(divergence(objective, SimpleNamespace(batch=int), Start(1, -first), 9)) == has_diverged
