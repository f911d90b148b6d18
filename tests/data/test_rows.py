import math

import numpy as np
import pytest
from transformers import ByT5Tokenizer

from megatrain import InputError
from megatrain.data import text_files
from megatrain.data.sources import Epochs, RandomTokens
from megatrain.data.tokenizer import load_tokenizer
from tests.command import write_rows
from tests.data.loading import END, contents, load
from tests.reference import saved_model


def test_each_layout_gives_its_tokens_and_targets(tmp_path):
    rows = [{"text": "ab"}, {"question": "a", "answer": 7}, {"input_ids": [5, 6, 7], "labels": [-100, -100, 7]}]
    assert contents(load(write_rows(tmp_path / "rows.jsonl", rows))) == [
        ([97, 98, END], [97, 98, END]),
        ([97, 10, 55, END], [-100, -100, 55, END]),
        ([5, 6, 7], [-100, -100, 7]),
    ]


def test_a_tokenizer_without_offsets_marks_the_same_targets(tmp_path):
    path = write_rows(tmp_path / "rows.jsonl", [{"question": "a", "answer": "b"}])
    ((_, labels),) = contents(load(path, tokenizer=ByT5Tokenizer(pad_token="</s>", extra_ids=0)))
    assert labels == [-100, -100, 101, 1]


def test_a_row_whose_targets_are_cut_off_is_dropped_and_counted(tmp_path):
    lost, cut = {"question": "x" * 12, "answer": "y"}, {"question": "x", "answer": "y" * 12}
    rows = load(
        write_rows(tmp_path / "rows.jsonl", [lost, cut, {"text": " "}, {"question": "", "answer": "y"}]), seq_len=8
    )
    assert (len(rows), rows.summary.cut, rows.summary.dropped) == (1, 1, 3)
    with pytest.raises(InputError, match="seq_len=8"):
        load(write_rows(tmp_path / "rows.jsonl", [lost]), seq_len=8)


@pytest.mark.parametrize("empty", [None, math.nan, ""])
def test_an_empty_cell_is_no_word_however_it_was_saved(tmp_path, empty):
    given = [{"instruction": "a", "input": empty, "output": "b"}, {"instruction": "a", "input": "c", "output": empty}]
    rows = load(write_rows(tmp_path / "rows.jsonl", given))
    assert (contents(rows), rows.summary.dropped) == ([([97, 10, 98, END], [-100, -100, 98, END])], 1)


def test_a_file_as_people_save_it_reads_the_same(tmp_path):
    (tmp_path / "saved").write_bytes(b'\xef\xbb\xbf\r\n{"Text ": "ab", "input_ids": null}\r\n \r\n{"TEXT": "c"}')
    assert contents(load(tmp_path / "saved")) == contents(
        load(write_rows(tmp_path / "clean", [{"text": "ab"}, {"text": "c"}]))
    )


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (
            b'{"title": "a", "body": "b"}',
            "line 1: found the columns title, body, but a row needs input_ids, or messages",
        ),
        (b'{"text": "a"}\n\n{"text": ', "line 3: not valid JSON"),
        (b"[1, 2]", "one JSON object a line"),
        (b'{"text": ["a"]}', "text must be text"),
        (b'{"text": "\\ud800"}', "surrogate"),
        (b'{"text": "a", "Text": "b"}', "same name"),
        (b'{"input_ids": [1, 2.5]}', "list of token ids"),
        (b'{"input_ids": [1, 2], "labels": [1]}', "2 input_ids but 1 labels"),
        (b'{"input_ids": [1, 50000]}', "Token 50000 is outside"),
        ('{"text": "é"}'.encode("latin-1"), "not UTF-8"),
        (b'{"text": "' + b"a" * 200 + b'"}', "100 characters at most"),
        (b"\n", "no rows"),
        (b'[{"text": "a"},\n{"text": }]', "line 2: not valid JSON"),
        (b'{"messages": [{"role": "user", "content": "a"}]}', "needs a chat template"),
        (b'{"messages": [{"role": "wizard", "content": "a"}]}', "the role 'wizard'"),
        (b'{"messages": ["a"]}', "each turn needs role and content"),
    ],
)
def test_a_bad_file_gets_a_message_that_names_the_cause(tmp_path, monkeypatch, content, message):
    monkeypatch.setattr(text_files, "MOST_ROW_CHARACTERS", 100)
    (tmp_path / "rows.jsonl").write_bytes(content)
    with pytest.raises(InputError, match=message):
        load(tmp_path / "rows.jsonl")


@pytest.mark.parametrize("family", ["llama", "qwen2", "gpt2", "gemma2"])
def test_a_model_folder_without_a_tokenizer_is_noticed(tmp_path, family):
    saved_model(tmp_path, family)
    with pytest.raises(InputError, match="tokenizer"):
        load_tokenizer(str(tmp_path))


def test_every_epoch_sees_every_row_once_in_a_seeded_order(tmp_path):
    rows = load(write_rows(tmp_path / "rows.jsonl", [{"input_ids": [number, 0]} for number in range(10)]))

    def order(shuffle, seed, steps):
        epochs = Epochs(rows, 4, shuffle, seed)
        return [[row[0] for row in epochs.batch(step).input_ids] for step in steps]

    assert order(False, 0, range(4)) == [[0, 1, 2, 3], [4, 5, 6, 7], [8, 9], [0, 1, 2, 3]]
    first, second = order(True, 0, range(3)), order(True, 0, range(3, 6))
    assert sorted(np.concatenate(first)) == sorted(np.concatenate(second)) == list(range(10))
    assert order(True, 0, range(6)) == first + second
    assert second != first != order(True, 1, range(3))


def test_random_tokens_differ_by_step_and_repeat_by_seed():
    first, again, second = (np.array(RandomTokens(100, 2, 8, seed=0).batch(step).input_ids) for step in (0, 0, 1))
    assert first.shape == (2, 8)
    assert (first == again).all()
    assert (first != second).any()
