"""What an export does to its folder, and what its side files claim."""

import json
import os
import shutil
from itertools import count
from pathlib import Path

import huggingface_hub
import pytest
import torch
from transformers import AutoConfig, AutoModelForCausalLM, GenerationConfig

from megatrain import InputError
from megatrain.errors import Notice
from megatrain.saving import export, model_files
from megatrain.saving.listing import LISTING
from tests.data.loading import tokenizer_for
from tests.data.test_chat import PLAIN
from tests.model import survey
from tests.model.small import small
from tests.reference import cpu_engine, saved_model, uneven_batch
from tests.saving.test_checkpoints import contents
from tests.saving.test_export import edit_json


@pytest.fixture
def engine(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    saved_model(tmp_path / "base", vocab_size=len(tokenizer_for(PLAIN)), eos_token_id=7, pad_token_id=8)
    (tmp_path / "base/README.md").write_text("---\nlicense: mit\nmodel-index: []\n---\nIt scores 99%.")
    with cpu_engine(tmp_path / "base", lr=1e-2) as opened:
        yield opened


def visible(folder):
    return {path.name: path.read_bytes() for path in Path(folder).glob("[!.]*") if path.is_file()}


def test_a_kill_at_any_rename_leaves_one_whole_export(tmp_path, engine, monkeypatch):
    """A copy of the folder, taken just before a rename, is what a kill at that instant would leave."""
    engine.export("tuned")
    (tmp_path / "tuned/notes.txt").write_text("mine")
    old = visible("tuned")
    engine.step(uneven_batch(0))
    numbers, replace = count(), Path.replace

    def copying_first(path, target):
        shutil.copytree("tuned", f"killed-{next(numbers):03d}", symlinks=True)
        return replace(path, target)

    with monkeypatch.context() as patch:
        patch.setattr(export, "SHARD_BYTES", sum(map(len, old.values())) // 2)
        patch.setattr(Path, "replace", copying_first)
        engine.export("tuned")
    new, killed = visible("tuned"), sorted(tmp_path.glob("killed-*"))
    assert old.keys() != new.keys()
    assert {[old, new].index(visible(folder)) for folder in killed} == {0, 1}
    for folder in killed[::4]:
        AutoModelForCausalLM.from_pretrained(folder)
        engine.export(folder)
        assert contents(folder).keys() == {*old, LISTING}
        assert not any(path.is_symlink() for path in [*folder.iterdir(), *Path("tuned").iterdir()])


def test_a_file_system_without_links_takes_an_export_too(tmp_path, engine, monkeypatch):
    def refuse(*_):
        raise PermissionError

    engine.export("tuned")
    engine.step(uneven_batch(0))
    engine.export("expected")
    monkeypatch.setattr(Path, "symlink_to", refuse)
    engine.export("tuned")
    assert contents(tmp_path / "tuned") == contents(tmp_path / "expected")


@pytest.mark.parametrize("is_older", [False, True])
@pytest.mark.parametrize("name", ["README.md", "generation_config.json"])
def test_a_file_that_the_user_edited_is_never_replaced(tmp_path, engine, name, is_older):
    engine.export("tuned")
    listing, edited = tmp_path / "tuned" / LISTING, tmp_path / "tuned" / name
    if is_older:
        listing.write_text("\n".join(line.partition("\t")[0] for line in listing.read_text().splitlines()))
    edited.write_text('{"top_k": 3}')
    os.utime(edited, (listing.stat().st_mtime + 5,) * 2)
    for _ in range(2):
        with pytest.warns(Notice, match=f"{name} is yours") as said:
            engine.export("tuned", stop_tokens=[9])
        assert (edited.read_text(), len(said)) == ('{"top_k": 3}', 1)
        assert edited.with_name(f"{name}.megatrain").exists()


def test_the_users_files_that_would_not_agree_with_the_weights_are_refused(tmp_path, engine):
    engine.export("tuned")
    edit_json(tmp_path / "tuned/config.json", use_cache=False)
    with pytest.warns(Notice, match=r"config\.json is yours"):
        engine.export("tuned")
    edit_json(tmp_path / "base/config.json", note="another model")
    with pytest.raises(InputError, match=r"holds config\.json"):
        engine.export("tuned")
    (tmp_path / "tuned/config.json").rename(tmp_path / "tuned/model.safetensors")
    with pytest.raises(InputError, match=r"holds model\.safetensors"):
        engine.export("tuned")


def test_the_card_is_the_tuned_models_own_and_no_file_claims_quantization(tmp_path, engine):
    for name in ("hf_quant_config.json", "quantize_config.json", "recipe.yaml"):
        (tmp_path / "base" / name).write_text("{}")
    edit_json(tmp_path / "base/config.json", quantization={"quant_method": "fp8"})
    engine.export("tuned")
    files = visible("tuned")
    assert b"license: mit" in files["README.md"]
    assert not any(word in files["README.md"].decode() for word in ("99%", "model-index", str(tmp_path)))
    assert files["BASE_MODEL_CARD.md"] == (tmp_path / "base/README.md").read_bytes()
    assert not [name for name in files if "quant" in name or name == "recipe.yaml"]
    assert "quantization" not in json.loads(files["config.json"])


@pytest.mark.parametrize(("umask", "mode"), [(0o027, 0o640), (0o002, 0o664)])
def test_every_file_follows_the_umask(tmp_path, engine, umask, mode):
    before = os.umask(umask)
    try:
        engine.export("out/tuned")
        engine.save("out/saves")
    finally:
        os.umask(before)
    assert {path.stat().st_mode & 0o777 for path in (tmp_path / "out").rglob("*") if path.is_file()} == {mode}


def test_another_tokenizer_agrees_with_the_model_or_is_refused(engine):
    tokenizer = tokenizer_for(PLAIN)
    tokenizer.save_pretrained("fitting")
    engine.export("tuned", tokenizer="fitting")
    for config in (AutoConfig.from_pretrained("tuned"), GenerationConfig.from_pretrained("tuned")):
        assert (config.eos_token_id, config.pad_token_id) == (tokenizer.eos_token_id, tokenizer.pad_token_id)
    larger = type(tokenizer).from_pretrained("fitting")
    larger.add_special_tokens({"pad_token": "<filler>"})
    larger.save_pretrained("larger")
    with pytest.raises(InputError, match=r"beyond .*<filler>"):
        engine.export("other", tokenizer="larger")


def test_another_tokenizer_leaves_the_end_token_that_a_models_layers_read(tmp_path):
    (tokenizer := tokenizer_for(PLAIN)).save_pretrained(tmp_path / "fitting")
    survey.save(small("qwen4_exp", vocab_size=len(tokenizer), eos_token_id=7), tmp_path / "base")
    with cpu_engine(tmp_path / "base") as engine:
        engine.export(tmp_path / "tuned", tokenizer=str(tmp_path / "fitting"))
    row = torch.tensor([[5, 7, 6, tokenizer.eos_token_id, 4, 9]])
    assert torch.equal(*(survey.load(tmp_path / name)(row).logits for name in ("base", "tuned")))
    assert GenerationConfig.from_pretrained(tmp_path / "tuned").eos_token_id == tokenizer.eos_token_id


def test_offline_an_export_says_which_files_it_lacks(tmp_path, monkeypatch):
    repository = tmp_path / "models--some--one"
    for name, text in {"refs/main": "abc", "snapshots/abc/config.json": "{}", ".no_exist/abc/LICENSE": ""}.items():
        (repository / name).parent.mkdir(parents=True)
        (repository / name).write_text(text)
    monkeypatch.setattr(huggingface_hub.constants, "HF_HUB_CACHE", str(tmp_path))
    monkeypatch.setattr(huggingface_hub.constants, "HF_HUB_OFFLINE", True)
    (folder := tmp_path / "files").mkdir()
    with pytest.warns(Notice, match=r"generation_config\.json, README\.md\. Run once online"):
        model_files._copy("some/one", folder, None)
    assert list(visible(folder)) == ["config.json"]
