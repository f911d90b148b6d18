"""Rows as a run would load them, and small tokenizers to write them with."""

import re
import tempfile
from importlib.util import find_spec
from pathlib import Path

import pytest

from megatrain.config.schema import DataConfig
from megatrain.data.encoding import Encoder
from megatrain.data.findings import Findings
from megatrain.data.parallel_encoding import Encoding
from megatrain.data.splits import Splits
from megatrain.data.tokenizer import load_tokenizer

END = 256  # of the byte tokenizer

_SPECIAL = re.compile(r"<[|｜][\w▁]+[|｜]?>|<\w+\|>|<(?:start|end)_of_\w+>|\[/?[A-Z_]+\]|</s>|</assistant>")  # noqa: RUF001


def real_templates():
    """The files that TRL ships, by name."""
    if (trl := find_spec("trl")) is None:
        pytest.skip("needs trl, from the dev extra", allow_module_level=True)
    return {file.stem: file for file in sorted(Path(trl.origin).parent.glob("chat_templates/*.jinja"))}


def tokenizer_for(template, eos="</s>"):
    """Bytes, and a special token for each mark that the template holds."""
    tokenizer = load_tokenizer(None, template)
    marks = sorted(set(_SPECIAL.findall(template)))
    tokenizer.add_special_tokens({"bos_token": "<s>", "eos_token": eos, "extra_special_tokens": marks})
    return tokenizer


def encoder_for(template, eos="</s>", **data):
    tokenizer = tokenizer_for(template, eos)
    return Encoder(DataConfig(**data), lambda: tokenizer)


def shown(encoder, row, findings=None, seq_len=100_000):
    """Each row that `row` makes, with its targets between [[ and ]]."""
    texts = []
    for encoded in encoder.encode(row, seq_len, findings or Findings()):
        text, inside = "", False
        for token, label in zip(encoded.input_ids.tolist(), encoded.labels.tolist(), strict=True):
            assert label in (token, -100)
            text += ("]]" if inside else "[[") * (inside != (label == token)) + encoder.tokenizer.decode([token])
            inside = label == token
        texts.append(text + "]]" * inside)
    return texts


def open_splits(path, seq_len=100, tokenizer=None, lines=None, cache=None, pairs=False, **data):
    """What the user is told goes to `lines`."""
    path = [str(each) for each in path] if isinstance(path, list) else str(path)
    encoder = Encoder(DataConfig(path=path, **data), lambda: tokenizer or load_tokenizer(None), pairs=pairs)
    lines = [] if lines is None else lines
    return Splits(Encoding(encoder, seq_len, 50_000), cache, lambda **told: lines.extend(told.values()))


def load(path, cache=None, **options):
    with tempfile.TemporaryDirectory() as folder:
        return open_splits(path, cache=cache or Path(folder), **options).training()


def contents(rows):
    batch = rows.take(range(len(rows)))
    return [(ids.tolist(), labels.tolist()) for ids, labels in zip(batch.input_ids, batch.labels, strict=True)]
