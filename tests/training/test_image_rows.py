"""What the command says about rows with images before it loads any weight."""

import json
import runpy
from pathlib import Path

import pytest

from megatrain.errors import InputError
from megatrain.training.job import prepare
from tests.command import ROOT, command_in_process, composed, write_rows
from tests.pictures import chat, drawn, saved_processor

TEXT = {"question": "Who?", "answer": "Me."}
ROWS = [TEXT, {"question": "<image>Or <image>?", "answer": "Both.", "images": ["a.png", "a.png"]}]


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    return saved_processor(tmp_path_factory.mktemp("model"), "idefics3")


@pytest.fixture(autouse=True)
def folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    drawn(0).save("a.png")
    write_rows(tmp_path / "rows.jsonl", ROWS)
    write_rows(tmp_path / "text.jsonl", [TEXT, {**TEXT, "question": "Well?"}])
    return tmp_path


def test_task_rows_shows_where_each_image_lies_and_what_it_costs(folder, model):
    printed = command_in_process(
        folder, "task=rows", f"model.path={model}", "data.path=rows.jsonl", "data.image_tokens=4"
    )
    assert "2 images take 14 of the" in printed
    assert "User:{{image of 7 tokens}}Or {{image of 7 tokens}}?<end_of_utterance>" in printed
    plain, seen = map(json.loads, (folder / "results/rows.jsonl").read_text().splitlines())
    first = {"path": str(folder / "a.png"), "width": 20, "height": 12, "start": 6, "stop": 13, "tokens": 7}
    assert "images" not in plain and seen["images"] == [first, {**first, "start": 16, "stop": 23}]


def test_the_keys_of_images_warn_on_text_alone(folder, model, capsys):
    keys = ("data.image_tokens=4", "data.fetch_images=true")
    command_in_process(folder, "task=rows", f"model.path={model}", "data.path=text.jsonl", *keys)
    assert capsys.readouterr().err.count("does not take effect: no row has an image") == 2


@pytest.mark.mostly_slow(3)
@pytest.mark.parametrize(
    ("keys", "cause"),
    [
        ("model.path=null", "line 2: .* has no vision tower"),
        ("system=native", "line 2: Only system=megatrain trains on images"),
        ("train.loss=distil train.teacher=tiny", "line 2: A teacher cannot be shown images"),
        ("train.loss=grpo train.reward=exact_match", "line 2: .*cannot be generated for prompts with images"),
        ("data.eval_path=rows.jsonl measure.exact_match=true", "Exact match needs replies .* have images"),
        ("data.eval_path=rows.jsonl measure.replies=2", "measure.replies needs replies .* have images"),
        ("data.template=chatml", "line 2: the chat template"),
        ("data.chat_template=false", "line 2: a conversation needs a chat template"),
    ],
)
def test_what_cannot_take_images_refuses_them(model, keys, cause):
    with pytest.raises(InputError, match=cause):
        prepare(composed(f"model.path={model}", "data.path=rows.jsonl", *keys.split()), lambda **_: None)


@pytest.mark.slow
def test_rows_in_the_cache_are_refused_too(model):
    keys = (f"model.path={model}", "data.path=rows.jsonl")
    write_rows(Path("rows.jsonl"), [{"messages": chat("Who?", "Me.")}, ROWS[1]])
    assert prepare(composed(*keys), lambda **_: None).rows.has_images
    with pytest.raises(InputError, match="Only system=megatrain"):
        prepare(composed(*keys, "system=native"), lambda **_: None)


@pytest.mark.slow
def test_named_columns_leave_images_out_only_for_a_model_that_cannot_see_them(folder, model, capsys):
    keys = ("task=rows", "data.path=rows.jsonl", "data.prompt_column=question", "data.response_column=answer")
    assert "2 images take" in command_in_process(folder, f"model.path={model}", *keys)
    assert "images take" not in command_in_process(folder, *keys)
    assert "Not used: the column 'images'" in capsys.readouterr().err


@pytest.mark.slow
def test_text_is_evaluated_in_the_template_of_the_rows_with_images(model):
    keys = (f"model.path={model}", "data.path=rows.jsonl", "data.eval_path=text.jsonl")
    job = prepare(composed(*keys), lambda **_: None)
    assert job.eval_rows.take([0]).input_ids[0].tolist() == job.rows.take([0]).input_ids[0].tolist()
    assert job.settings.image_share == job.rows.summary.image_tokens / job.rows.lengths().sum()


@pytest.mark.slow
def test_the_examples_rows_are_read(folder, model):
    runpy.run_path(str(ROOT / "examples/bins.py"))["draw"](folder / "bins", {"train": 4})
    assert "4 images take" in command_in_process(folder, "task=rows", f"model.path={model}", "data.path=bins")
