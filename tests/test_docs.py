"""Runs every command and example of the README and the docs.

A command is parsed and checked as it is written. Each of its jobs then shrinks to a tiny model and a few short rows.
Folders with the names of hub models stand in for them, and a file or a model that an earlier command wrote is used as
it is. Plain PyTorch stands in for the baselines that have a library, which tests/baselines runs. Ranks and fp8 are left
to their own tests too.
"""

import re
import runpy
import shlex
import tomllib
from contextlib import chdir
from dataclasses import replace
from pathlib import Path

import pytest
import torch
from transformers import AutoModelForCausalLM, Idefics3ImageProcessorPil

import megatrain
from megatrain import Batch
from megatrain.cli import main as cli
from megatrain.config.schema import AGENT_OPENING_TOKENS, OPTIONS, SystemConfig
from tests.command import ROOT, command_in_process, composed, read_records, write_rows
from tests.data.loading import tokenizer_for
from tests.pictures import drawn, saved_model_with_processor
from tests.reference import assert_same_gradients, cpu_engine, saved_model, uneven_batch
from tests.training.test_dpo import TEMPLATE

PAGES = {path.name: path.read_text() for path in [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))]}
MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
SEEING_FAMILIES = {"Qwen/Qwen3-VL-8B-Instruct": "qwen3_vl", "HuggingFaceTB/SmolVLM-256M-Instruct": "idefics3"}
# What test_install.py and .ci/run do.
SETTING_UP = ("pip install", "python -m pytest")


def blocks(page, language):
    return re.findall(rf"```{language}\n(.*?)```", PAGES[page], re.DOTALL)


def commands(page):
    lines = (line for block in blocks(page, "sh") for line in block.replace("\\\n", " ").splitlines())
    parts = (part.strip() for line in lines for part in re.sub(r"(^| )#.*", "", line).split("&&"))
    in_sentences = re.findall(r"`(python run\.py [^`]+)`", PAGES[page])
    return [shlex.split(part) for part in (*parts, *in_sentences) if part and not part.startswith(SETTING_UP)]


def test_every_key_and_public_name_is_documented():
    code = " ".join(re.findall(r"`[^`\n]+`", "".join(PAGES.values())))
    assert [name for name in (*OPTIONS, *megatrain.__all__) if not re.search(rf"\b{re.escape(name)}\b", code)] == []


def test_every_extra_that_the_docs_install_exists():
    extras = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]["optional-dependencies"]
    named = re.findall(r"pip install (?:-e )?.\.\[([\w,]+)\]", "".join(PAGES.values()))
    assert "dev" in named
    assert set(",".join(named).split(",")) <= set(extras)


def test_the_readme_is_short_and_leads_to_every_page():
    assert len(PAGES["README.md"].split()) < 1000
    assert [page for page in PAGES if page != "README.md" and f"(docs/{page})" not in PAGES["README.md"]] == []


def prose(path):
    return re.sub(r"```.*?```", "", path.read_text(), flags=re.DOTALL)


def anchors(path):
    headings = re.findall(r"^#+ (.+)", prose(path), re.MULTILINE)
    return {re.sub(r"[^\w -]", "", heading.lower()).replace(" ", "-") for heading in headings}


def test_every_link_leads_somewhere():
    broken = []
    for path in [ROOT / "README.md", ROOT / "CHANGELOG.md", *ROOT.glob("docs/*.md")]:
        for link in re.findall(r"\]\((?!https://)([^)]+)\)", prose(path)):
            file, _, anchor = link.partition("#")
            target = path.parent / file if file else path
            if not target.exists() or (anchor and anchor not in anchors(target)):
                broken.append(f"{path.name}: {link}")
    assert broken == []


@pytest.fixture
def folder(tmp_path, monkeypatch):
    monkeypatch.setenv("HF_HUB_OFFLINE", "1")
    tokenizer = tokenizer_for(TEMPLATE)
    names = {MODEL, *re.findall(r"\bQwen/[\w.-]+", "".join(PAGES.values())), "Qwen/Qwen3-8B"}
    for name in names - set(SEEING_FAMILIES):
        depth = 6 if name.endswith("32B") else 5  # a teacher must differ from its student
        saved_model(tmp_path / name, vocab_size=len(tokenizer), max_position_embeddings=4096, num_hidden_layers=depth)
        tokenizer.save_pretrained(tmp_path / name)
    (tmp_path / "gsm8k").mkdir()
    for name in ("train", "test", "gsm8k/train", "gsm8k/test"):
        write_rows(
            tmp_path / f"{name}.jsonl", [{"question": f"{n} + 1?", "answer": f"#### {n + 1}"} for n in range(200)]
        )
    write_rows(tmp_path / "pairs.jsonl", [{"prompt": f"{n}?", "chosen": "Yes.", "rejected": "No."} for n in range(40)])
    return tmp_path


def add_pictures(folder, page):
    """Stand-ins for the page's models that see, and its own rows to train on."""
    for name, family in SEEING_FAMILIES.items():
        if name in PAGES[page]:
            saved_model_with_processor(folder / name, family)
    (folder / "train.jsonl").write_text("".join(blocks(page, "json")))
    drawn(0).save(folder / "cat.jpg")


def present_or(path, stand_in):
    return path if isinstance(path, str) and Path(path).exists() else path and stand_in


def shrunk(config, tiny):
    model, data, train = config.model, config.data, config.train
    rows = "pairs.jsonl" if train.loss == "dpo" else "train.jsonl"
    teacher = present_or(train.teacher, MODEL if model.path else "tiny")
    path, eval_path = present_or(data.path, rows), present_or(data.eval_path, rows)
    real_model = replace(model, path=present_or(model.path, MODEL), layers=None)
    seq_len = 64 + AGENT_OPENING_TOKENS * (data.lengths == "agent")
    if model.path in SEEING_FAMILIES:
        seq_len = train.seq_len  # a cut would leave out the image, and the reply after it
    is_engine = config.system.name == "megatrain"
    return replace(
        config,
        system=replace(config.system, fp8=False) if is_engine else SystemConfig("native"),
        model=real_model if model.path else replace(tiny, fold=model.fold),
        data=replace(data, path=path, eval_path=eval_path, eval_rows=eval_path and 8, subset=None, tokenizer=None),
        train=replace(
            train, steps=2, epochs=None, batch_size=2, seq_len=seq_len, micro_batch_size=None, seed=0, teacher=teacher
        ),
        memory=type(config.memory)(),
        parallel=type(config.parallel)(),
        measure=replace(config.measure, answer_tokens=2, warmup_tokens=None),
        generation=replace(config.generation, max_tokens=2),
        skip_done=True,
    )


@pytest.mark.slow
@pytest.mark.parametrize("page", [page for page in PAGES if commands(page)])
def test_every_command_runs(folder, monkeypatch, page):
    supervise, tiny = cli.supervise, composed().model
    monkeypatch.setattr(cli, "supervise", lambda config, in_sweep: supervise(shrunk(config, tiny), in_sweep))
    monkeypatch.setattr("megatrain.cli.sweep_preview._is_small", lambda _: True)
    for text in blocks(page, "yaml") + [block for block in blocks(page, "python") if block not in scripts(page)]:
        (folder / text.splitlines()[0].removeprefix("# ")).write_text(text)
    if page == "images.md":
        add_pictures(folder, page)
    for words in commands(page):
        if words[2:3] == ["score"] and getattr(Idefics3ImageProcessorPil, "is_dummy", False):
            continue  # transformers 5.17 loads that processor only with torchvision
        if words[1].startswith("examples/"):
            monkeypatch.setattr("sys.argv", words[1:])
            with chdir(folder):
                runpy.run_path(ROOT / words[1], run_name="__main__")
            continue
        arguments = words[words.index("run.py") + 1 :]
        if arguments == ["experiment=paper"] and page != "README.md":  # it is long, and the README's run covers it
            assert words in commands("README.md")
            continue
        if words[0] == "torchrun" or "hydra/launcher=slurm" in arguments:  # tests/hardware/parallel starts such runs
            composed(*(word for word in arguments if word != "-m"))
            continue
        records = map(str, folder.glob("results/records/*.json"))
        arguments = [next(records) if "RECORD" in word else word for word in arguments]
        printed = command_in_process(folder, *arguments, exit_code=0 if "--help" in arguments else None)
        assert printed, words
        failed = [record["error"] for record in read_records(folder) if record["status"] not in ("ok", "unsupported")]
        assert not failed, words


def scripts(page):
    """A block that opens with a file's name is an objective, which tests/training/test_objectives.py runs."""
    return [block for block in blocks(page, "python") if not re.match(r"# \w+\.py\n", block)]


@pytest.mark.parametrize("page", [page for page in PAGES if scripts(page)])
def test_every_example_runs_and_its_loss_falls(folder, capsys, page):
    for example in scripts(page):
        with chdir(folder):
            exec(example, {})
        losses = [float(line) for line in capsys.readouterr().out.splitlines()]
        assert losses[-1] < losses[0]


def test_the_example_of_a_users_own_loss_has_autograds_gradients(folder):
    example = {}
    with chdir(folder):
        exec(next(block for block in blocks("library.md", "python") if "ranking_loss" in block), example)
    model, batch = AutoModelForCausalLM.from_pretrained(folder / MODEL), uneven_batch(0, rows=4)
    rows = []
    for input_ids, labels in zip(batch.input_ids, map(torch.tensor, batch.labels), strict=True):
        losses = torch.nn.functional.cross_entropy(
            model(torch.tensor(input_ids)[None]).logits[0, :-1], labels[1:], reduction="none"
        )
        rows.append(-losses[labels[1:] != -100])
    expected = example["ranking_loss"](range(4), rows)
    expected.backward()
    with cpu_engine(folder / MODEL, micro_batch_size=1) as engine:
        grouped = Batch(batch.input_ids, batch.labels, groups=[0, 0, 1, 1])
        loss = engine.backward(grouped, loss=example["ranking_loss"]).loss
        assert loss == pytest.approx(expected.item(), rel=2e-6)
        assert_same_gradients(dict(engine.named_gradients()), {name: p.grad for name, p in model.named_parameters()})
