"""Which files a path stands for."""

import gzip
import json

import pytest

from megatrain import InputError
from megatrain.data.locations import EVALUATION, locate
from tests.data.loading import load, open_splits


def lay_out(folder, names):
    """Each file has two rows, or is one document."""
    for name in names.split():
        (folder / name).parent.mkdir(exist_ok=True)
        text = "".join(json.dumps({"text": f"{name} {number}"}) + "\n" for number in range(2)).encode()
        text = name.encode() if name.endswith(".txt") else text
        (folder / name).write_bytes(gzip.compress(text) if name.endswith(".gz") else text)


def names(folder, paths):
    return " ".join(str(path.relative_to(folder)) for path in paths)


@pytest.mark.parametrize(
    ("read", "others"),
    [
        ("a-0.jsonl a-1.jsonl.gz a-2.jsonl.gz", ""),
        ("art.jsonl music.jsonl train_stations.jsonl", ""),
        ("rows.jsonl", "COPYING.txt README.md dataset_info.json todo.txt"),
        ("a.txt b.txt", "README.txt"),
        ("train.jsonl", "stats.json test.jsonl"),
        ("sums_train.jsonl", "sums_test.jsonl"),
        ("data/train-00000-of-00002.jsonl data/train-00001-of-00002.jsonl", "data/validation-00000-of-00001.jsonl"),
        ("train/a.jsonl train/b.jsonl", "dev/a.jsonl"),
    ],
)
def test_a_folder_is_read_whole_and_what_is_left_out_is_named(tmp_path, read, others):
    lay_out(tmp_path, f"{read} {others} .hidden.jsonl")
    located = locate(str(tmp_path))
    assert (names(tmp_path, located.parts), names(tmp_path, sorted(located.left_out))) == (read, others)
    lines = []
    assert len(load(tmp_path, lines=lines)) == (1 if ".txt" in read else 2) * len(read.split())
    assert all(name in " ".join(lines) for name in f"{read} {others}".split())


def test_lists_and_globs(tmp_path):
    lay_out(tmp_path, "b.jsonl a1.jsonl a2.jsonl x/a3.jsonl odd[1].jsonl")
    paths = [str(tmp_path / name) for name in ("b.jsonl", "**/a*.jsonl", "odd[1].jsonl")]
    assert names(tmp_path, locate(paths).parts) == "b.jsonl a1.jsonl a2.jsonl x/a3.jsonl odd[1].jsonl"


@pytest.mark.parametrize(
    ("files", "paths", "cause"),
    [
        ("a.jsonl", ["*.csv"], "No file matches"),
        ("a.jsonl", ["a.jsonl", "*.jsonl"], "named twice"),
        ("a.jsonl a.jsonl.gz", ["."], "two copies"),
        ("a.jsonl test_scores.jsonl", ["."], "has the splits test, but not train"),
        ("README.md", ["."], "holds no data file"),
    ],
)
def test_an_ambiguous_place_is_refused(tmp_path, files, paths, cause):
    lay_out(tmp_path, files)
    with pytest.raises(InputError, match=cause):
        locate([str(tmp_path / path) for path in paths])


def test_a_folder_never_gives_its_training_rows_for_evaluation(tmp_path):
    lay_out(tmp_path, "split/train.jsonl whole/a.jsonl both/train.jsonl both/test.jsonl")
    with pytest.raises(InputError, match="has the splits train, but not validation or test"):
        locate(str(tmp_path / "split"), EVALUATION)
    with pytest.raises(InputError, match="rows that are trained on"):
        open_splits(tmp_path / "whole", eval_path=str(tmp_path / "whole"))
    lines = []
    splits = open_splits(tmp_path / "both", eval_path=str(tmp_path / "both"), lines=lines)
    assert (names(tmp_path, splits.parts), lines) == ("both/train.jsonl both/test.jsonl", [])
