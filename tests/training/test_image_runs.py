"""Whole runs on rows with images, against plain transformers with the model's own processor."""

import json
import math
import shutil
from pathlib import Path

import matplotlib.cbook
import PIL.Image
import pytest
import torch
from peft import PeftModel
from safetensors.torch import load_file
from transformers import AutoModelForImageTextToText, AutoProcessor

from megatrain import Engine, RowEncoder, Settings
from tests.command import command_in_process, run_in_process, write_rows
from tests.pictures import FAMILIES, chat, drawn, plain_inputs, plain_processor, saved_model_with_processor, text

pytestmark = pytest.mark.slow


def conversation(number, reply="So"):
    """It has no image, one or two, of several sizes."""
    images = [{"type": "image", "path": f"{(number + each) % 5}.png"} for each in range(number % 3)]
    return chat([*images, text(f"What is {number}?")], f"{reply} {number}.")


@pytest.fixture(autouse=True)
def folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr("megatrain.training.job.choose_device", lambda: torch.device("cpu"))
    monkeypatch.setattr("megatrain.engine.choose_device", lambda _: torch.device("cpu"))
    for number in range(5):
        drawn(number, (12 + 6 * number, 30 - 5 * number)).save(f"{number}.png")
    write_rows(tmp_path / "train.jsonl", [{"messages": conversation(number)} for number in range(8)])
    write_rows(tmp_path / "test.jsonl", [{"messages": conversation(number)} for number in range(10, 13)])
    return tmp_path


def run(*overrides, status="ok"):
    common = ("model.path=model", "data.path=train.jsonl", "train.batch_size=4", "train.steps=3", "optim.lr=3e-3")
    record = run_in_process(*common, *overrides)
    assert record.status == status, record.error
    return record


def plain_loss(model, folder):
    """Of the evaluation rows. All their tokens and pixels come from the folder's own processor."""
    processor, encode, losses = plain_processor(Path(folder)), RowEncoder(folder, 1000), []
    for number in range(10, 13):
        (labels,) = encode([{"messages": conversation(number)}]).labels
        logits = model(**plain_inputs(processor, conversation(number)), use_cache=False).logits[0, :-1]
        each = torch.nn.functional.cross_entropy(logits, torch.tensor(labels[1:]), reduction="none")
        losses += each[labels[1:] >= 0].tolist()
    return sum(losses) / len(losses)


def loaded(folder):
    return AutoModelForImageTextToText.from_pretrained(folder)


def weights(folder):
    return {name: each for file in Path(folder).glob("*.safetensors") for name, each in load_file(file).items()}


@pytest.mark.parametrize(
    ("family", "keys"),
    [
        ("idefics3", ["data.image_tokens=4"]),
        ("qwen2_5_vl", ["data.image_tokens=6", "model.vision=all", "data.pack=true"]),
        ("qwen3_vl", ["model.lora_rank=2"]),
        ("gemma3", ["model.vision=none"]),
    ],
)
def test_plain_transformers_gives_the_export_the_runs_last_evaluation_loss(folder, family, keys):
    saved_model_with_processor(folder / "model", family)
    record = run("data.eval_path=test.jsonl", "export_dir=tuned", *keys)
    first, last = record.eval_losses
    assert len(record.decoding_wait_seconds) == 3 and all(record.decoding_wait_seconds)
    assert plain_loss(loaded("tuned"), "tuned") == pytest.approx(last, rel=1e-5)
    assert plain_loss(loaded("model"), "tuned") == pytest.approx(first, rel=1e-5) and last < first


def test_an_adapter_takes_the_projector_and_the_processor_along(folder):
    saved_model_with_processor(folder / "model", "idefics3")
    # This is how transformers 5 saves a processor.
    fields = {"image_seq_len": 4, "image_processor": json.loads(Path("model/preprocessor_config.json").read_text())}
    Path("model/processor_config.json").write_text(json.dumps(fields))
    Path("model/preprocessor_config.json").unlink()
    keys = ("model.lora_rank=2", "export_adapter=true", "export_dir=tuned", "data.image_tokens=4")
    last = run("data.eval_path=test.jsonl", *keys).eval_losses[-1]
    shutil.copy("model/config.json", shutil.copytree("tuned", "processor", ignore=shutil.ignore_patterns("adapter*")))
    assert plain_loss(PeftModel.from_pretrained(loaded("model"), "tuned"), "processor") == pytest.approx(last, rel=1e-5)


@pytest.mark.parametrize(
    "family",
    [
        pytest.param(name, marks=[] if name in ("qwen3_vl_moe", "qwen3_5") else pytest.mark.exhaustive)
        for name in FAMILIES
    ],
)
def test_either_export_of_adapters_has_the_runs_loss_and_replies_to_text(folder, family):
    saved_model_with_processor(folder / "model", family)
    keys = ("model.lora_rank=2", "export_adapter=true", "export_dir=adapter", "checkpoint.dir=saves")
    last = run("data.eval_path=test.jsonl", *keys).eval_losses[-1]
    command_in_process(folder, "task=export", "checkpoint.dir=saves", "export_dir=merged")
    for model in (loaded("merged"), PeftModel.from_pretrained(loaded("model"), "adapter")):
        assert plain_loss(model, "merged") == pytest.approx(last, rel=1e-5)

    asking = ("task=generate", f"data.path={write_rows(folder / 'ask.jsonl', [{'prompt': 'Why?'}])}")
    for name in ("merged", "adapter"):
        record = run_in_process(*asking, f"model.path={name}", "generation.max_tokens=6", f"rows_path={name}.jsonl")
        assert record.status == "ok", record.error
    assert Path("merged.jsonl").read_text() == Path("adapter.jsonl").read_text()


def test_an_adapter_that_was_trained_on_text_goes_on_with_images(folder):
    """Qwen3.5 has a class for text alone, which names its layers differently."""
    saved_model_with_processor(folder / "model", "qwen3_5")
    write_rows(folder / "text.jsonl", [{"messages": conversation(3 * number, "<new>")} for number in range(4)])
    keys = ("data.eval_path=text.jsonl", "model.lora_rank=2")
    adapting = ("data.path=text.jsonl", "model.new_tokens=['<new>']", "export_adapter=true", "export_dir=adapter")
    first, last = run(*keys, *adapting).eval_losses
    assert run(*keys, "model.path=adapter", "train.steps=1").eval_losses[0] == pytest.approx(last, rel=1e-5) != first


def test_dpo_learns_from_pairs_with_images(folder):
    saved_model_with_processor(folder / "model", "qwen2_5_vl")
    pairs = [{"chosen": conversation(number), "rejected": conversation(number, "No")} for number in range(4)]
    write_rows(folder / "train.jsonl", pairs)
    losses = run("train.loss=dpo").losses
    assert losses[0] == pytest.approx(math.log(2), abs=1e-5) and losses[-1] < 0.65


def test_a_resumed_run_ends_as_a_whole_one_and_only_with_the_same_pictures(folder):
    saved_model_with_processor(folder / "model", "idefics3")
    keys = ("model.vision=all", "data.image_tokens=4")
    run(*keys, "export_dir=whole")
    run(*keys, "checkpoint.dir=saves", "train.steps=1")
    shutil.copytree(folder, "moved", ignore=lambda _, names: [n for n in names if not n.endswith((".png", ".jsonl"))])
    drawn(9, (12, 30)).save("0.png")
    assert "other data" in run(*keys, "checkpoint.dir=saves", status="failed").error
    assert len(run(*keys, "checkpoint.dir=saves", "data.path=moved/train.jsonl", "export_dir=resumed").losses) == 2
    command_in_process(folder, "task=export", "checkpoint.dir=saves", "export_dir=later")
    for name in ("resumed", "later"):
        torch.testing.assert_close(weights(name), weights("whole"), rtol=0, atol=0)
        assert plain_processor(folder / name).image_processor.size["longest_edge"] == 8


def test_text_rows_are_answered_beside_training_on_images_and_the_plan_counts_the_tower(folder):
    saved_model_with_processor(folder / "model", "qwen2_5_vl")
    write_rows(folder / "text.jsonl", [{"messages": conversation(9)}])
    record = run("data.eval_path=text.jsonl", "measure.exact_match=true", "measure.answer_tokens=2")
    assert record.exact_match["rows"] == 1
    assert any("vision=all" in each for each in run("data.path=text.jsonl", "model.vision=all").warnings)
    run("data.path=text.jsonl", "data.eval_path=test.jsonl")
    planned = command_in_process(folder, "task=plan", "model.path=model", "data.path=train.jsonl")
    assert "7 images take" in planned and "zero3" not in planned


@pytest.mark.hub
def test_a_real_models_loss_on_a_real_row_is_plain_transformers():
    name = "HuggingFaceTB/SmolVLM-256M-Instruct"
    processor = AutoProcessor.from_pretrained(name, backend="pil", do_image_splitting=False)
    with matplotlib.cbook.get_sample_data("grace_hopper.jpg") as file:
        portrait = {"type": "image", "image": PIL.Image.open(file).convert("RGB")}
    messages = chat([portrait, text("What is she wearing?")], "A naval uniform with a white cap.")
    batch = RowEncoder(processor, 256)([{"messages": messages}])
    with Engine(name, Settings(batch_size=1, seq_len=256, image_share=0.7, device="cpu")) as engine:
        ours = engine.evaluate(batch)
    with torch.no_grad():
        model = AutoModelForImageTextToText.from_pretrained(name, dtype=torch.float32)
        theirs = model(**plain_inputs(processor, messages), labels=torch.tensor(batch.labels[0])[None]).loss.item()
    assert ours == pytest.approx(theirs, rel=1e-5)
