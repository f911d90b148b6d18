"""Held-out rows, exact match, and the experiment that uses them."""

import csv

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from megatrain import InputError
from megatrain.bench.report.report import write_report
from megatrain.training.answers import same_answer, split_question
from tests.command import composed, read_records, run_command, run_in_process, write_rows


@pytest.mark.parametrize(
    ("reply", "reference", "same"),
    [
        ("so 3 + 4\n#### 7", "3 + 4 = 7\n#### 7", True),
        ("It is 7.\n#### 8", "#### 7", False),
        ("She pays $1,200.00 for 3 of them, so $1,200.", "#### 1200", True),
        ("First 7, then 9", "#### 7", False),
        ("#### -7", "#### 7", False),
        ("#### 7\nAnother problem\n#### 9", "#### 7\nThe answer is: 7", True),
        (r"so \boxed{\frac{1}{2}}.", r"The answer is: \frac{1}{2}", True),
        ("", "#### 0", False),
        (" Paris.", "Paris", True),
        ("Room 7", "Gate 7", False),
        ("#### Step 1: Add\n3 + 4\n#### Result\n\\boxed{7}, since 3 < 4", "#### 7", True),
        ("#### Step 1\nThat makes 7.", "#### 7", True),
        ("#### Choices\nThe answer is: B", "#### B", True),
        ("#### B\n", "#### B", True),
        (r"The answer is: $\boxed{7}$.", "#### 7", True),
        ("The answer is: **7**.", "#### 7", True),
        ("<think>\n#### 8\nNo.\n</think>\nIt is 7.", "#### 7", True),
        (r"<think>\boxed{7}</think>I give up.", "#### 7", False),
        ("<think>France?</think>\n\nParis", "<think>Easy.</think>Paris", True),
        (r"\boxed{\dfrac{\sqrt{3}}{2}}", r"From \boxed{1} we get \boxed{\frac{\sqrt{3}}{2}}.", True),
        (r"\boxed{1}", r"From \boxed{1} we get \boxed{\frac{\sqrt{3}}{2}}.", False),
        (r"\boxed{\left\{ 1 \right.} or \boxed{2", r"\boxed{\{1}", True),
        (r"\boxed{\$1{,}200}", "#### 1200", True),
        (r"\boxed{40\%}", "#### 40", True),
        (r"\boxed{7 \, \text{days}}", "#### 7", True),
        (r"\boxed{7 \text{ or 8}}", "#### 7", False),
        (r"\boxed{\text{B}}", "#### B", True),
        (r"\boxed{7x}", "#### 7", False),
        ("#### 2**3", "#### 23", False),
    ],
)
def test_final_answers_are_compared(reply, reference, same):
    assert same_answer(reply, reference) == same


@given(
    st.recursive(st.text("xy+", min_size=1), lambda inner: st.tuples(inner, inner).map("{0[0]}{{{0[1]}}}".format)),
    st.text("{}x1 \n"),
)
def test_a_boxed_answer_is_found_whole_at_any_depth_and_among_stray_braces(answer, around):
    assert same_answer(rf"{around}\boxed{{{answer}}}{around}", f"#### {answer}")
    assert not same_answer(rf"{around}\boxed{{{answer}x}}{around}", f"#### {answer}")


def test_the_question_is_everything_before_the_last_reply():
    parts = split_question(np.arange(8), np.array([-100, -100, 2, -100, -100, 5, 6, -100]))
    assert [part.tolist() for part in parts] == [[0, 1, 2, 3, 4], [5, 6]]


def test_what_cannot_be_scored_is_refused_before_training(tmp_path):
    with pytest.raises(InputError, match="exact_match needs data"):
        composed("measure.exact_match=true")
    for row, holdout, cause in (
        ({"text": "abc"}, 0.5, "a prompt and a reply"),
        ({"text": "abc"}, 0.1, "none of the 4"),
    ):
        path = write_rows(tmp_path / "rows.jsonl", [{"text": row["text"] + str(number)} for number in range(4)])
        record = run_in_process(f"data.path={path}", f"data.holdout={holdout}", "measure.exact_match=true")
        assert (cause in record.error, record.losses) == (True, [])


@pytest.mark.slow
def test_the_experiment_scores_a_learned_task_beside_the_untuned_model(tmp_path):
    """A number keeps the rows apart, or a holdout would take them for one. One held-out answer cannot be learned."""
    questions = [f"{n:02} " + "abc"[n % 3] * (2 + n % 3) for n in range(40)]
    rows = [{"question": asked, "answer": f"#### {9 if n == 3 else n % 3}"} for n, asked in enumerate(questions)]
    toy = ("model.path=null", f"data.path={write_rows(tmp_path / 'rows.jsonl', rows)}", "measure.answer_tokens=8")
    done = run_command(tmp_path, "-m", "experiment=accuracy", *toy, "train.steps=150", "system=untuned,megatrain")
    assert done.returncode == 0, done.stderr
    untuned, tuned = read_records(tmp_path)
    assert (untuned["exact_match"], untuned["losses"]) == ({"correct": 0, "rows": 12}, [])
    assert (tuned["exact_match"], tuned["rows"]["kept"]) == ({"correct": 11, "rows": 12}, 28)
    page = write_report(tmp_path / "results")
    with page.with_name("accuracy.csv").open() as file:
        shown = [(row["System"], row["Exact match, %"]) for row in csv.DictReader(file)]
    assert shown == [("no fine-tuning", "0.00 ± 0.00"), ("megatrain host", "91.67 ± 7.98")]
    assert "no fine-tuning 33.47" in page.read_text()
    assert "scaled-down stand-in" in page.read_text()
    assert page.with_name("accuracy.svg").exists()
