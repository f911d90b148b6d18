"""No evaluated row is trained on, or the run says how many are."""

import numpy as np
from hypothesis import given
from hypothesis import strategies as st

from megatrain.data.holdout import held_out
from tests.command import write_rows
from tests.data.loading import contents, open_splits


@given(count=st.integers(100, 400), percent=st.integers(1, 99))
def test_a_holdout_takes_its_exact_share(count, percent):
    rows, examples = held_out(np.arange(count), np.arange(count), count, percent / 100)
    assert rows.sum() == len(examples) == count * percent // 100


@given(st.lists(st.tuples(st.integers(0, 2), st.integers(0, 15)), min_size=1), st.integers(1, 99))
def test_equal_rows_fall_on_one_side(rows, percent):
    steps, digests = map(np.array, zip(*rows, strict=True))
    is_held, _ = held_out(steps.cumsum(), digests, steps.sum() + 1, percent / 100)
    assert not set(digests[is_held]) & set(digests[~is_held])


def test_rows_that_differ_only_in_an_unused_column_are_equal(tmp_path):
    rows = [{"question": f"{number // 2}?", "answer": "Yes.", "id": number} for number in range(16)]
    splits = open_splits(write_rows(tmp_path / "rows.jsonl", rows), cache=tmp_path, holdout=0.25)
    held, trained = contents(splits.evaluation()), contents(splits.training())
    assert (len(held), len(trained)) == (4, 12)
    assert not any(row in trained for row in held)


def test_a_holdout_takes_rows_of_a_single_book(tmp_path):
    (tmp_path / "book.txt").write_text(" ".join(map(str, range(500))))
    splits = open_splits(tmp_path / "book.txt", cache=tmp_path, holdout=0.2, eval_rows=3)
    assert (len(splits.evaluation()), len(splits.training())) == (3, 16)


def test_overlap_with_the_evaluation_file_is_counted(tmp_path):
    rows, lines = [{"text": f"Row {number}"} for number in range(9)], []
    paths = write_rows(tmp_path / "a.jsonl", rows[:7]), write_rows(tmp_path / "b.jsonl", rows[4:])
    splits = open_splits(paths[0], cache=tmp_path, lines=lines, eval_path=paths[1])
    splits.evaluation(), splits.training()
    assert any(line.startswith("3 of the 5 evaluation rows are also in data.path") for line in lines)
