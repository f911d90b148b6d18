import pytest
from hypothesis import given
from hypothesis import strategies as st

from megatrain import Batch, InputError
from megatrain.batch import pack, split


@given(
    lengths=st.lists(st.integers(0, 300), max_size=30),
    most_rows=st.integers(1, 8),
    full_rows=st.integers(1, 8),
    align=st.sampled_from([1, 4, 64]),
)
def test_splitting_keeps_every_target_and_every_limit(lengths, most_rows, full_rows, align):
    batch = Batch([[number + 1] * length for number, length in enumerate(lengths)])
    parts = split(batch, most_rows=most_rows, most_tokens=300 * full_rows, seq_len=300, align=align)
    rows = sorted(row[row != -100].tolist() for part in parts for row in part.labels)
    assert rows == [row.tolist() for row in batch.input_ids if len(row) > 1]
    for part in parts:
        assert len(part.input_ids) <= most_rows
        assert part.input_ids.shape[1] <= 300
        assert part.input_ids.size <= 300 * full_rows
        assert ((part.input_ids == part.labels) | (part.labels == -100)).all()


@given(lengths=st.lists(st.integers(0, 300), max_size=60), most_rows=st.integers(1, 60), full_rows=st.integers(1, 8))
def test_packing_keeps_every_target_and_every_limit_and_pads_nothing(lengths, most_rows, full_rows):
    batch = Batch([[number + 1] * length for number, length in enumerate(lengths)])
    parts = pack(batch, most_rows=most_rows, most_tokens=300 * full_rows)
    assert [token for part in parts for token in part.input_ids[0]] == [
        token for row in batch.input_ids if len(row) > 1 for token in row
    ]
    assert sum((part.labels != -100).sum() for part in parts) == batch.targets
    for part in parts:
        assert len(part.lengths) <= most_rows
        assert sum(part.lengths) == part.input_ids.size <= 300 * full_rows


def test_packing_leaves_no_short_last_line():
    parts = pack(Batch([[1] * 10] * 101), most_rows=101, most_tokens=500)
    assert [part.input_ids.size for part in parts] == [340, 340, 330]


def test_one_long_row_does_not_pad_the_short_ones():
    parts = split(Batch([[1] * 60] * 30 + [[1] * 1000]), most_rows=32, most_tokens=32768, seq_len=1024, align=64)
    assert [part.input_ids.shape for part in parts] == [(1, 1024), (30, 64)]


@pytest.mark.parametrize("arguments", [([1, 2],), ([[1.5, 2]],), (["ab"],), ([[1, 2]], [[1]])])
def test_a_malformed_batch_is_refused(arguments):
    with pytest.raises(InputError):
        Batch(*arguments)
