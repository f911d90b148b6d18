"""All of a text is trained, and whatever else is too long is accounted for in tokens."""

import json

import pytest
from hypothesis import given
from hypothesis import strategies as st
from transformers import AutoTokenizer

from megatrain import RowEncoder
from megatrain.data import documents, files
from tests.command import command_in_process, run_in_process, write_rows
from tests.data.loading import END, contents, load, tokenizer_for
from tests.data.test_chat import PLAIN, reply, user
from tests.reference import cpu_engine, saved_model, small_config


def targets(rows):
    return [token for _, labels in rows for token in labels[1:] if token != -100]


@given(st.lists(st.integers(1, 9), min_size=2, max_size=40), st.sampled_from([[], [0]]), st.integers(2, 12))
def test_every_token_but_the_first_is_a_target_once(tokens, start, length):
    rows = documents.divide([*start, *tokens], start, length)
    assert targets((row.input_ids, row.labels) for row in rows) == [*start, *tokens][1:]
    assert all(len(row.input_ids) <= length and row.input_ids[: len(start)].tolist() == start for row in rows)


@pytest.mark.parametrize("name", [None, pytest.param("HuggingFaceTB/SmolLM2-135M-Instruct", marks=pytest.mark.hub)])
@pytest.mark.parametrize("separator", [" ", ".\n\n"])
def test_a_book_that_is_read_in_pieces_has_the_tokens_of_the_whole(tmp_path, monkeypatch, name, separator):
    for module in (documents, files):
        monkeypatch.setattr(module, "PIECE_CHARACTERS", 1000)
    tokenizer = AutoTokenizer.from_pretrained(name) if name else tokenizer_for("")
    book = separator.join(f"Ferry number {number} is café-bound" for number in range(200))
    (tmp_path / "book.txt").write_text(book)
    for path in (tmp_path / "book.txt", write_rows(tmp_path / "book.jsonl", [{"text": book}])):
        rows = load(path, tokenizer=tokenizer)
        assert targets(contents(rows)) == [*tokenizer.encode(book)[1:], tokenizer.eos_token_id]
        assert (rows.summary.read, rows.summary.cut, rows.summary.lost_tokens) == (1, 0, 0)


def test_what_a_cut_leaves_out_is_stated_in_tokens(tmp_path):
    turns = [turn for number in range(30) for turn in (user(f"Stop {number}?"), reply("It is the next one."))]
    path, tokenizer, lines = write_rows(tmp_path / "rows.jsonl", [{"messages": turns}]), tokenizer_for(PLAIN), []
    lost = load(path, tokenizer=tokenizer, seq_len=10_000).longest - 50
    assert load(path, tokenizer=tokenizer, seq_len=50, lines=lines).summary.lost_tokens == lost
    assert f"{lost:,} tokens" in lines[-1]


@pytest.fixture
def model(tmp_path):
    tokenizer = tokenizer_for(PLAIN)
    saved_model(tmp_path / "model", vocab_size=len(tokenizer), max_position_embeddings=3000, num_hidden_layers=1)
    tokenizer.save_pretrained(tmp_path / "model")
    return tmp_path / "model"


@pytest.mark.slow
def test_by_default_only_the_models_own_limit_cuts_a_conversation(tmp_path, model):
    rows = [{"question": "?", "answer": "a" * length} for length in (2500, 3500)] + [{"text": "b" * 2500}]
    keys = (f"model.path={model}", f"data.path={write_rows(tmp_path / 'rows.jsonl', rows)}")
    command_in_process(tmp_path, "task=rows", *keys)
    written = [json.loads(line)["input_ids"] for line in (tmp_path / "results/rows.jsonl").read_text().splitlines()]
    assert [len(row) for row in written] == [2518, 3000, 2048, 454]
    record = run_in_process(*keys)
    assert (record.step_tokens, record.rows["lost_tokens"]) == ([sum(map(len, written))], 518)


@pytest.mark.slow
def test_a_plan_reads_the_rows(tmp_path, model):
    path = write_rows(tmp_path / "rows.jsonl", [{"text": "b" * 99}] * 20)
    printed = command_in_process(tmp_path, "task=plan", f"model.path={model}", f"data.path={path}", "train.epochs=2")
    assert "6 steps and 4,000 tokens" in printed
    assert "Hours" in printed


@pytest.mark.slow
def test_an_engine_takes_all_the_rows_that_its_batch_of_texts_became():
    batch = RowEncoder(tokenizer_for("", eos="<|endoftext|>"), seq_len=14)([{"text": "c" * 60}])
    assert targets(zip(batch.input_ids, batch.labels, strict=True)) == [*b"c" * 59, END]
    with cpu_engine(small_config(vocab_size=300), batch_size=1) as engine:
        assert engine.step(batch).loss > 0
