"""Rows are tokenized once, on all cores."""

import os
import tracemalloc

import pytest

from megatrain import InputError
from megatrain.data import documents, parallel_encoding, splits
from megatrain.data.encoding import Encoder
from megatrain.data.tokenizer import load_tokenizer
from tests.command import write_rows
from tests.data.loading import contents, load, tokenizer_for
from tests.data.test_chat import PLAIN

ROWS = [{"question": f"{number}?", "answer": "x" * (number % 7), "id": number} for number in range(50)]


@pytest.fixture
def path(tmp_path):
    return write_rows(tmp_path / "rows.jsonl", ROWS)


def test_a_second_run_encodes_nothing_and_says_the_same(tmp_path, path, monkeypatch):
    first, second = [], []
    expected = contents(load(path, tmp_path / "cache", lines=first))
    monkeypatch.delattr(Encoder, "encode")
    assert contents(load(path, tmp_path / "cache", lines=second, shuffle=False)) == expected
    assert first[1:] == second[1:] == ["Rows: 42 kept (0 of them cut), 8 dropped", "Not used: the column 'id'."]


@pytest.mark.parametrize(
    "change",
    [
        {"seq_len": 5},
        {"holdout": 0.5},
        {"prompt_column": "answer", "response_column": "question"},
        {"tokenizer": tokenizer_for(PLAIN)},
        {"tokenizer": tokenizer_for("", eos="<|stop|>")},
    ],
)
def test_whatever_changes_the_rows_changes_the_key(tmp_path, path, change):
    before = contents(load(path, tmp_path / "cache"))
    assert before != contents(load(path, tmp_path / "cache", **change)) == contents(load(path, **change))


def test_a_file_is_known_by_its_content_and_not_by_its_time(tmp_path, path):
    before, status = contents(load(path, tmp_path / "cache")), os.stat(path)  # noqa: PTH116
    write_rows(tmp_path / "rows.jsonl", ROWS[::-1])
    os.utime(path, ns=(status.st_atime_ns, status.st_mtime_ns))
    assert contents(load(path, tmp_path / "cache")) == before[::-1]


@pytest.mark.parametrize("kept", [slice(0), slice(-3), slice(16, None)])
def test_a_damaged_entry_is_made_again_and_an_old_one_removed(tmp_path, path, kept):
    expected = contents(load(path, tmp_path / "cache"))
    (entry,) = (tmp_path / "cache").glob("*.rows")
    entry.write_bytes(entry.read_bytes()[kept])
    entry.with_stem("old").touch()
    os.utime(entry.with_stem("old"), (0, 0))
    assert contents(load(path, tmp_path / "cache")) == expected
    assert list((tmp_path / "cache").glob("*.rows")) == [entry]


def test_workers_keep_the_order_show_progress_and_name_a_bad_line(tmp_path, path, monkeypatch):
    alone = load(path)
    monkeypatch.setattr(parallel_encoding, "CHUNK_ROWS", 3)
    monkeypatch.setattr(parallel_encoding, "usable_cores", lambda: 3)
    monkeypatch.setattr(splits, "_PROGRESS_SECONDS", 0)
    lines = []
    together = load(path, lines=lines)
    assert (contents(together), together.summary) == (contents(alone), alone.summary)
    assert any(line.startswith("Tokenizing: 48 rows") for line in lines)
    with pytest.raises(InputError, match="line 31: found the columns other"):
        load(write_rows(tmp_path / "bad.jsonl", [*ROWS[:30], {"other": 1}, *ROWS]))


@pytest.mark.slow
@pytest.mark.parametrize("template", [None, PLAIN])
def test_an_enormous_reply_is_counted_without_holding_its_tokens(tmp_path, monkeypatch, template):
    monkeypatch.setattr(documents, "PIECE_CHARACTERS", 2**12)
    tokenizer, row = load_tokenizer(None, template), {"question": "a", "answer": "ab " * 10**5}
    short = load(write_rows(tmp_path / "short.jsonl", [{**row, "answer": "ab " * 100}]), tokenizer=tokenizer)
    path = write_rows(tmp_path / "long.jsonl", [row])
    tracemalloc.start()
    rows = load(path, tokenizer=tokenizer)
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert (contents(rows), rows.summary.cut) == (contents(short), 1)
    assert rows.summary.lost_tokens == short.summary.lost_tokens + 3 * (10**5 - 100)
    assert peak < 15 * 3 * 10**5  # some copies of the text, where its tokens would take over 100 bytes a character
