"""The same rows give the same tokens, however they were saved."""

import csv
import io
import json
import tracemalloc
from types import SimpleNamespace

import fsspec
import pandas as pd
import pytest
from hypothesis import given
from hypothesis import strategies as st

from megatrain import InputError
from megatrain.data.files import read_rows
from megatrain.data.locations import EVALUATION, TRAINING, locate
from tests.command import write_rows
from tests.data.loading import contents, load

ROWS = [
    {"question": 'Is "1,5" more than 1; or less?', "answer": "More.\nBy half."},
    {"question": "Café?", "answer": "007"},
    {"question": "NA", "answer": "null"},
]


def read(path, layouts=(), splits=TRAINING, subset=None):
    return [row for _, row in read_rows(locate(str(path), splits, subset).parts, layouts)]


def as_csv(rows=ROWS, delimiter=",", newline="\n", header=("question", "answer")):
    text = io.StringIO()
    csv.writer(text, delimiter=delimiter, lineterminator="\n").writerows(
        [header, *((row["question"], row["answer"]) for row in rows)]
    )
    return text.getvalue().replace("\n", newline)


SAVED = {
    "array.json": json.dumps(ROWS, indent=2),
    "lines.json": "\n".join(map(json.dumps, ROWS)),
    "wrapped.json": json.dumps({"version": 2, "items": ROWS}, indent=1),
    "wrapped_in_a_line.json": json.dumps({"data": ROWS}),
    "one_after_another.json": "\n".join(json.dumps(row, indent=2) for row in ROWS),
    "plain.csv": as_csv(),
    "EXCEL.CSV": "\ufeff" + as_csv(delimiter=";", newline="\r\n", header=("Question", " ANSWER ")),
    "tabs.tsv": as_csv(delimiter="\t"),
    "titled.csv": "Questions, 2026\n\n" + as_csv(delimiter=";") + ";\n\n",
    "spaced.csv": '"question", "answer"\n'
    + as_csv(delimiter="\t").partition("\n")[2].replace("Café?", '"Café?"').replace("\t", ", "),
    "joined.csv": as_csv(ROWS[:1]) + as_csv(ROWS[1:]),
}


@pytest.fixture
def expected(tmp_path_factory):
    return contents(load(write_rows(tmp_path_factory.mktemp("clean") / "rows.jsonl", ROWS)))


@pytest.mark.parametrize("name", SAVED)
def test_text_formats(tmp_path, expected, name):
    (tmp_path / name).write_bytes(SAVED[name].encode())
    assert contents(load(tmp_path / name)) == expected


def test_parquet_and_folders_with_splits(tmp_path, expected):
    pd.DataFrame(ROWS).to_parquet(tmp_path / "train.parquet")
    write_rows(tmp_path / "test.jsonl", ROWS[:1])
    (tmp_path / "README.md").write_text("Three questions.")
    assert contents(load(tmp_path / "train.parquet")) == contents(load(tmp_path)) == expected
    assert read(tmp_path, splits=EVALUATION) == ROWS[:1]


@pytest.mark.parametrize("name", ["lines.json.gz", "array.json.bz2", "plain.csv.xz", "lines.json.zst"])
def test_compressed_files(tmp_path, expected, name):
    with fsspec.open(tmp_path / name, "wb", compression="infer") as file:
        file.write(SAVED[name.rpartition(".")[0]].encode())
    assert contents(load(tmp_path / name)) == expected
    (tmp_path / name).write_bytes((tmp_path / name).read_bytes()[:-9])
    with pytest.raises(InputError, match="ended before the end"):
        load(tmp_path / name)


def test_arrow_files_and_saved_data_sets(tmp_path, expected):
    from datasets import Dataset, DatasetDict

    DatasetDict(train=Dataset.from_list(ROWS), test=Dataset.from_list(ROWS[:1])).save_to_disk(tmp_path)
    for path in (tmp_path, tmp_path / "train", next(tmp_path.glob("train/*.arrow"))):
        assert contents(load(path)) == expected
    assert read(tmp_path, splits=EVALUATION) == ROWS[:1]


def test_in_parquet_a_call_gets_no_arguments_of_other_calls(tmp_path):
    rows = [{"calls": [{"arguments": {"to": "Ayr"}}]}, {"calls": [{"arguments": {"day": 3}}]}]
    pd.DataFrame(rows).to_parquet(tmp_path / "rows.parquet")
    assert read(tmp_path / "rows.parquet") == rows


def test_a_quote_in_a_tab_separated_file_is_a_character(tmp_path):
    (tmp_path / "rows.tsv").write_text('question\tanswer\n"Emma" is by?\tAusten\n"Kim"\t5" of it\n')
    assert [list(row.values()) for row in read(tmp_path / "rows.tsv")] == [
        ['"Emma" is by?', "Austen"],
        ['"Kim"', '5" of it'],
    ]


def test_a_hub_name_is_streamed_through_datasets(tmp_path, monkeypatch, expected):
    import datasets

    load_dataset, asked = datasets.load_dataset, []
    file = write_rows(tmp_path / "rows.jsonl", ROWS)

    def from_the_file(path, name, streaming):
        asked.append((path, name))
        return load_dataset("json", data_files=file, streaming=streaming)

    monkeypatch.setattr(datasets, "load_dataset", from_the_file)
    assert read("owner/questions", subset="main") == ROWS
    assert asked == [("owner/questions", "main")]
    with pytest.raises(InputError, match="has the splits train, but not test"):
        read("owner/questions", splits=["test"])
    with pytest.raises(InputError, match="No such file"):
        read("folder/missing.jsonl")


def test_a_text_file_is_one_document_unless_lines_are_asked_for(tmp_path):
    for name in ("rows.txt", "rows.MD"):
        (tmp_path / name).write_bytes(b"ab\r\n\r\nc")
        assert read(tmp_path / name) == [{"text": "ab\n\nc"}]
    assert [row for _, row in read_rows([tmp_path / "rows.txt"], lines=True)] == [{"text": "ab"}, {"text": "c"}]


@pytest.mark.parametrize(
    ("content", "ending"),
    [
        (as_csv(delimiter="\t"), ".tsv"),
        ("Export of May\n" + as_csv(delimiter=";"), ".csv"),
        ("city\tfact\nAyr\tWet\n", ".tsv"),
        (SAVED["lines.json"], ".jsonl"),
        (SAVED["array.json"], ".json"),
    ],
)
def test_rows_under_the_ending_of_plain_text_are_refused_with_the_right_one(tmp_path, content, ending):
    (tmp_path / "rows.txt").write_text(content)
    with pytest.raises(InputError, match=f"Give it the ending {ending},"):
        load(tmp_path / "rows.txt")


@pytest.mark.parametrize(
    "prose", ["She read the\ntext, and then she went out,\nat last.", '{"a": 1} is an object.', "\tOne.\n\tTwo.\n"]
)
def test_prose_is_not_taken_for_rows(tmp_path, prose):
    (tmp_path / "book.txt").write_text(prose)
    assert bytes(contents(load(tmp_path / "book.txt"))[0][0][:-1]).decode() == prose


@pytest.mark.parametrize("encoding", ["utf-16", "utf-16-le", "utf-32"])
@pytest.mark.parametrize("name", ["lines.json", "tabs.tsv"])
def test_windows_encodings(tmp_path, expected, name, encoding):
    (tmp_path / name).write_bytes(SAVED[name].encode(encoding))
    assert contents(load(tmp_path / name)) == expected


def test_several_wrapped_lists_are_refused(tmp_path):
    (tmp_path / "rows.json").write_text(json.dumps({"train": ROWS, "test": ROWS}))
    with pytest.raises(InputError, match=r"several lists of rows \(train, test\)"):
        load(tmp_path / "rows.json")


@pytest.mark.parametrize("typed", ["2.50", "0.00003", "1E3", "12345678901234567890.10", "7.0"])
def test_a_number_is_trained_as_it_was_typed(tmp_path, typed):
    (tmp_path / "rows.jsonl").write_text(f'{{"question": "?", "answer": {typed}}}')
    assert bytes(contents(load(tmp_path / "rows.jsonl"))[0][0][2:-1]).decode() == typed


def test_a_tab_separated_file_that_can_be_read_in_two_ways_is_refused(tmp_path):
    (tmp_path / "rows.tsv").write_text('question\tanswer\na\tb\nMotto?\t"Onward\nc\td\nWidth?\t3"\n')
    with pytest.raises(InputError, match=r"line 3: .* two ways"):
        load(tmp_path / "rows.tsv")
    (tmp_path / "rows.tsv").write_text('question\tanswer\nMotto?\t"Onward"\n')
    assert read(tmp_path / "rows.tsv")[0]["answer"] == '"Onward"'


def test_without_the_hub_a_data_set_is_read_from_the_cache(tmp_path, monkeypatch, expected):
    import datasets

    monkeypatch.setattr("huggingface_hub.dataset_info", lambda *_, **__: SimpleNamespace(sha="abc"))
    monkeypatch.setattr(datasets, "load_dataset", lambda *_, **__: {"train": ROWS})
    assert contents(load("owner/questions", tmp_path)) == expected
    monkeypatch.setattr("huggingface_hub.dataset_info", None)
    monkeypatch.setattr(datasets, "load_dataset", None)
    assert contents(load("owner/questions", tmp_path, lines=(lines := []))) == expected
    assert "revision abc" in lines[0]
    assert len(list(tmp_path.glob("*.rows"))) == 1


CELLS = st.text(st.sampled_from('ab ,;\t|"\n'), min_size=1).filter(str.strip)


@given(st.lists(st.fixed_dictionaries({"question": CELLS, "answer": CELLS}), max_size=5), st.sampled_from(",;\t|"))
def test_any_cell_survives_any_separator(tmp_path_factory, rows, delimiter):
    path = tmp_path_factory.mktemp("csv") / "rows.csv"
    path.write_text(as_csv(rows, delimiter))
    try:
        assert read(path, [("question", "answer")]) == rows
    except InputError as error:
        assert delimiter == "\t" and "two ways" in str(error)


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        ("a.csv", 'question,answer\na,"b\nc"\nd,e,f\n', "line 4: there are more cells than columns"),
        ("a.csv", 'question,answer\na,b\nc,"d\n', "line 3: not valid CSV"),
        ("a.csv", "question,answer,Answer\na,b,c\n", "line 1: two columns have the same name"),
        ("a.csv", "title;body\na;b\n", "found the columns title, body"),
        ("a.jsonl.gz", "not gzip", "Cannot read the data file"),
        ("a.jsonl.zst", "not zstd", "Cannot read the data file"),
        ("a.parquet", "not parquet", "Cannot read the data file"),
    ],
)
def test_a_broken_file_is_named_with_its_line(tmp_path, name, content, message):
    (tmp_path / name).write_text(content)
    with pytest.raises(InputError, match=message):
        load(tmp_path / name)


@pytest.mark.slow
def test_five_times_the_rows_take_about_the_same_memory(tmp_path, monkeypatch):
    # How many chunks are on their way at once is up to the scheduler, and one of the usual size exceeds the bound.
    monkeypatch.setattr("megatrain.data.parallel_encoding.CHUNK_ROWS", 16)
    peaks = []
    for count in (2000, 10_000):
        path = write_rows(tmp_path / "rows.jsonl", [{"input_ids": list(range(100))}] * count)
        tracemalloc.start()
        rows = load(path, seq_len=100)
        peaks.append(tracemalloc.get_traced_memory()[1])
        tracemalloc.stop()
        assert len(rows) == count
    assert peaks[1] - peaks[0] < 8000 * 40  # offsets and lengths, against 800 bytes of tokens a row
