from collections import Counter

import numpy as np
import pytest

from megatrain.data.mixing import Mixture
from megatrain.errors import InputError
from tests.command import composed, run_in_process, write_rows
from tests.data.loading import load, open_splits


class Numbered:
    """Rows whose batches are their numbers. `sizes` has the rows of each example, for each source."""

    def __init__(self, *sizes):
        every = np.concatenate(sizes)
        self.examples = np.repeat(np.arange(len(every)), every)
        self._sources = np.repeat(np.arange(len(sizes)), [sum(own) for own in sizes])

    def __len__(self):
        return len(self.examples)

    def sources(self):
        return self._sources

    def lengths(self):
        return 10 + self._sources

    def take(self, indices):
        return indices.tolist()


def steps_of(mixture):
    return [mixture.batch(step) for step in range(mixture.steps_per_epoch)]


def test_each_step_has_the_shares_and_an_epoch_reads_every_source():
    mixture = Mixture(Numbered([1] * 60, [1] * 5), [3, 1], 8, shuffle=True, seed=0)
    steps = steps_of(mixture)
    assert [sum(row >= 60 for row in step) for step in steps] == [2] * 10
    drawn = [row for step in steps for row in step]
    assert Counter(drawn) == dict.fromkeys(range(60), 1) | dict.fromkeys(range(60, 65), 4)
    epochs = np.array([row for row in drawn if row >= 60]).reshape(4, 5).tolist()
    assert all(len(set(epoch)) == 5 for epoch in epochs)
    assert len(set(map(tuple, epochs))) > 1
    assert mixture.drawn() == [(60, 600, 1), (20, 220, 4)]


@pytest.mark.parametrize("seed", range(20))
def test_conversations_stay_whole_and_a_longer_run_begins_as_a_shorter_one(seed):
    random = np.random.default_rng(seed)
    rows = Numbered(*(random.integers(1, 5, random.integers(2, 20)) for _ in range(3)))
    weights = random.integers(1, 20, 3)
    mixture = Mixture(rows, weights.tolist(), 5, True, seed, steps=500)
    long = steps_of(mixture)
    for step in long:
        assert len(step) <= 5
        assert set(step) == set(np.flatnonzero(np.isin(rows.examples, rows.examples[step])))
    counts = np.array([each.rows for each in mixture.drawn()])
    assert counts == pytest.approx(counts.sum() * weights / weights.sum(), abs=6)
    for length in ({"steps": 1}, {"steps": 7}, {"epochs": 0.001}, {"epochs": 1}):
        short = steps_of(Mixture(rows, (weights / 10).tolist(), 5, True, seed, **length))
        assert short == long[: len(short)]
    assert {row for step in short for row in step} == set(range(len(rows)))


@pytest.mark.parametrize(
    ("weights", "message"),
    [
        ("[1,2,3]", "which has 2, and not 3"),
        ("[]", "and not 0"),
        ("[1,0]", "above 0"),
        ("[a,b]", "list"),
        ("1", "list"),
    ],
)
def test_weights_that_do_not_match_the_sources_are_refused(weights, message):
    with pytest.raises(InputError, match=message):
        composed("data.path=[a,b]", f"data.weights={weights}")


def test_a_source_without_rows_is_refused(tmp_path):
    paths = [write_rows(tmp_path / f"{name}.jsonl", [{"text": text}]) for name, text in (("a", "Some."), ("b", " "))]
    with pytest.raises(InputError, match=r"No row of \S*b.jsonl"):
        open_splits(paths, cache=tmp_path, weights=[1, 1]).training()


def test_a_few_documents_with_the_names_of_splits_make_no_splits(tmp_path):
    for name in ("training.md", "test_results.md", "a.md", "b.md", "c.txt"):
        (tmp_path / name).write_text(name)
    assert len(load(tmp_path)) == 5


@pytest.mark.slow
def test_a_folder_of_documents_mixes_with_a_file_and_resumes_in_the_same_order(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "papers").mkdir()
    for number in range(4):
        (tmp_path / f"papers/{number}.md").write_text(" ".join(str(100 * number + word) for word in range(100, 140)))
    write_rows(tmp_path / "notes.jsonl", [{"text": f"Note {number}."} for number in range(4)])
    common = ("data.path=[papers,notes.jsonl]", "data.holdout=0.25", "train.batch_size=4", "train.seq_len=33")
    whole = run_in_process(*common, "data.weights=[1,1]", "train.epochs=1", "export_dir=tuned")
    assert [line for line in whole.lines if line.startswith("notes")] == [
        "notes.jsonl gives 16 rows (50%) and 128 tokens (20%), in 5.33 epochs"
    ]
    assert whole.eval_losses[-1] < whole.eval_losses[0]
    assert (tmp_path / "tuned/config.json").exists()

    saving = (*common, "checkpoint.dir=saves", "save=false")
    first = run_in_process(*saving, "data.weights=[1,1]", "train.steps=3")
    assert "mixed as 1/2 1/2" in run_in_process(*saving, "data.weights=[2,1]").error
    assert "other data" in run_in_process(*saving).error
    assert first.losses + run_in_process(*saving, "data.weights=[0.5,0.5]", "train.epochs=1").losses == whole.losses


def test_dpo_has_a_reference_for_every_pair_that_is_drawn(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    for name, count in (("many", 6), ("one", 1)):
        pairs = [{"prompt": f"{name} {number}?", "chosen": "Yes.", "rejected": "No."} for number in range(count)]
        write_rows(tmp_path / f"{name}.jsonl", pairs)
    mixed = ("data.path=[many.jsonl,one.jsonl]", "data.weights=[1,2]", "train.batch_size=3", "train.steps=6")
    run = run_in_process(*mixed, "train.loss=dpo", "optim.lr=0", "save=false")
    assert run.losses == pytest.approx([np.log(2)] * 6, abs=1e-5)
    assert any(line.startswith("one.jsonl gives 12 pairs (67%)") for line in run.lines)
