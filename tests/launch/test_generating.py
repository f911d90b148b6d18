"""`task=generate`, and replies at each evaluation."""

import json
import os
import signal
from types import SimpleNamespace

import pytest

from megatrain import Engine, InputError
from megatrain.bench.report.runs import find_files, read_runs
from megatrain.config.unread import unread_keys
from megatrain.launch import generating
from megatrain.runtime.models import TrainedModel
from tests.command import command_in_process, composed, read_records, run_in_process, write_rows
from tests.data.loading import tokenizer_for
from tests.programs.generating.plain import plain_logits
from tests.reference import saved_model
from tests.training.test_dpo import TEMPLATE

ANSWERED = [{"question": "ab"[n % 2] * (2 + n // 2), "answer": f"#### {n % 2}"} for n in range(8)]


@pytest.fixture
def model(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    tokenizer = tokenizer_for(TEMPLATE)
    tokenizer.save_pretrained("model")
    return saved_model("model", vocab_size=len(tokenizer), num_hidden_layers=1, max_position_embeddings=128), tokenizer


def lines_of(path):
    return [json.loads(line) for line in path.read_text().splitlines()]


def test_replies_go_to_a_file_in_order_and_to_no_record(tmp_path, monkeypatch, model):
    (plain, tokenizer), prompts = model, ["A secret", "Why?", "Go on"]
    write_rows(tmp_path / "rows.jsonl", [{"ask": prompt, "id": n, "reply": "old"} for n, prompt in enumerate(prompts)])
    monkeypatch.setattr("megatrain.launch.generating.rows_in_a_call", lambda _: 4)
    monkeypatch.delattr(TrainedModel, "__init__")  # so no optimizer state can be made
    given = ("task=generate", "model.path=model", "data.path=rows.jsonl", "data.prompt_column=ask", "train.samples=2")
    printed = command_in_process(
        tmp_path, *given, "generation.max_tokens=5", "generation.temperature=0", "train.dtype=fp32"
    )
    [path] = tmp_path.glob("results/replies/*.jsonl")
    lines = lines_of(path)
    assert [(line["prompt"], line["id"], line["given_reply"]) for line in lines[::2]] == [
        (prompt, n, "old") for n, prompt in enumerate(prompts)
    ]
    for line in lines:
        turns = [{"role": "user", "content": line["prompt"]}]
        prompt = tokenizer.apply_chat_template(turns, add_generation_prompt=True)["input_ids"]
        assert plain_logits(plain, prompt, line["reply_ids"]).argmax(dim=1).tolist() == line["reply_ids"]
        assert line["reply"] == tokenizer.decode(line["reply_ids"], skip_special_tokens=True)
    [record] = read_records(tmp_path)
    assert record["step_tokens"] == [20, 10] and record["tokens_per_second"] > 0 and "Generated 6 replies" in printed
    assert "secret" not in json.dumps(record)
    runs, skipped = read_runs(find_files(tmp_path / "results"))
    assert runs.empty and not skipped


def test_the_models_own_stop_tokens_end_a_reply(tmp_path, model):
    (tmp_path / "model/generation_config.json").write_text(json.dumps({"eos_token_id": list(range(128))}))
    write_rows(tmp_path / "rows.jsonl", [{"input_ids": [5, 6]}])
    given = ("task=generate", "model.path=model", "data.path=rows.jsonl", "generation.max_tokens=60", "train.samples=4")
    assert run_in_process(*given, "rows_path=out.jsonl").status == "ok"
    for line in lines_of(tmp_path / "out.jsonl"):
        *before, last = line["reply_ids"]
        assert line["stopped"] and last < 128 <= min(before, default=128) and line["prompt"] == [5, 6]
    assert "overwrite" in run_in_process(*given, "rows_path=rows.jsonl").error
    assert "leaves no room" in run_in_process(*given, "generation.max_tokens=127").error
    assert run_in_process(*given, "memory.host_gb=0.1").status == "out_of_memory"


def test_random_prompts_are_timed_after_the_warm_up():
    given = ("task=generate", "train.steps=2", "train.batch_size=2", "train.samples=3", "train.seq_len=12")
    record = run_in_process(*given, "generation.max_tokens=4")
    assert record.step_tokens == [24, 24] and record.tokens_per_second == 24 / record.step_seconds[1]
    assert "no room" in run_in_process(*given).error


def test_keys_that_generating_has_no_use_for_are_refused_or_named():
    for key in ("model.path=model", "rows_path=out.jsonl", "system=native", "parallel.ranks=2"):
        with pytest.raises(InputError, match="task=generate"):
            composed("task=generate", key)
    given = ("task=generate", "data.path=rows.jsonl", "optim.lr=0.1", "train.seed=1", "generation.top_p=0.5")
    assert [notice.split()[0] for notice in unread_keys(composed(*given), given)] == ["optim.lr"]
    assert unread_keys(composed("generation.top_p=0.5"))[0].startswith("generation.top_p")


def tuning(folder, *overrides):
    write_rows(folder / "rows.jsonl", ANSWERED)
    given = ("model.path=model", "data.path=rows.jsonl", "data.eval_path=rows.jsonl", "generation.max_tokens=8")
    return run_in_process(*given, "optim.lr=0.02", "save=false", *overrides)


@pytest.mark.parametrize("system", ["megatrain", pytest.param("native", marks=pytest.mark.slow)])
def test_exact_match_rises_as_the_answers_are_learned(tmp_path, model, system):
    record = tuning(tmp_path, "train.steps=60", "measure.exact_match=true", f"system={system}")
    assert record.exact_match == {"correct": 8, "rows": 8}
    assert record.eval_metrics == ({"exact_match": [0, 1]} if system == "megatrain" else {})
    shown = [line for line in record.lines if "Reply" in line]
    assert len(shown) == (6 if system == "megatrain" else 3) and shown[-1].endswith("Reply (correct): '#### 0'")


@pytest.mark.slow
def test_with_keep_best_the_export_is_scored(tmp_path, model):
    given = ("measure.exact_match=true", "checkpoint.dir=saves", "checkpoint.keep_best=true", "train.eval_every=60")
    record = tuning(tmp_path, "train.steps=60", *given)
    assert record.exact_match == {"correct": 8, "rows": 8} and "Answered 8 of 8 rows, 8 correctly" in record.lines


def test_replies_are_shown_without_a_score_and_change_no_loss(tmp_path, model):
    record = tuning(tmp_path, "train.steps=2", "measure.replies=1")
    assert sum("Reply: " in line for line in record.lines) == 2 and not record.exact_match and not record.eval_metrics
    assert record.losses == tuning(tmp_path, "train.steps=2").losses


def test_a_stop_does_not_wait_for_the_replies(tmp_path, monkeypatch, model):
    told = []

    def stopping(self, progress, *counts):
        told.append(counts)
        os.kill(os.getpid(), signal.SIGTERM)
        progress(*counts)

    monkeypatch.setattr(Engine, "_tell_generating", stopping)
    record = tuning(tmp_path, "train.steps=2", "measure.exact_match=true", "checkpoint.dir=saves")
    assert (record.status, len(told), record.eval_losses) == ("interrupted", 1, [])


def test_the_time_left_goes_by_earlier_calls_and_is_dropped_once_it_is_overrun(monkeypatch):
    times, shown = iter([0, 60, 60, 80, 130]), []
    monkeypatch.setattr(generating, "time", SimpleNamespace(perf_counter=lambda: next(times)))
    meter = generating._Meter(2, shown.append)
    meter.begin()
    meter.end([SimpleNamespace(tokens=[3] * 100, stopped=True)])
    meter.begin()
    meter.progress(0, 300)
    meter.progress(0, 420)
    assert shown == ["Replies: 1 of 2, 5 tokens a second, 0:00:40 left", "Replies: 1 of 2, 4 tokens a second"]
