"""Puts a run's new tokens into the tokenizer of its export, and leaves the files in the form that they have."""

import json
from pathlib import Path
from typing import Any

from transformers import AutoTokenizer

from megatrain.errors import InputError
from megatrain.model.vocabulary import NewToken


def write_added_tokens(folder: Path, tokens: list[NewToken]) -> None:
    """`folder` holds the export's other files already."""
    tokenizer = AutoTokenizer.from_pretrained(folder, trust_remote_code=False)
    tokenizer.add_tokens([token.text for token in tokens], special_tokens=True)
    added = {row: token.__getstate__() for row, token in sorted(tokenizer.added_tokens_decoder.items())}
    _update(folder / "tokenizer_config.json", {"added_tokens_decoder": added})
    if (path := folder / "tokenizer.json").exists():
        _update(path, {"added_tokens": [{"id": row, **fields} for row, fields in added.items()]})
    if (path := folder / "added_tokens.json").exists():
        _update(path, {token.text: token.row for token in tokens if not token.is_known})

    written = AutoTokenizer.from_pretrained(folder, trust_remote_code=False)
    for text, row, *_ in tokens:
        if row not in written.encode(text, add_special_tokens=False):
            raise InputError(f"The export's tokenizer would not give {text!r} the id {row:,}, with which it trains.")


def _update(path: Path, changes: dict[str, Any]) -> None:
    fields = json.loads(path.read_bytes()) if path.exists() else {}
    path.write_text(json.dumps(fields | changes, indent=2, ensure_ascii=False) + "\n", encoding="utf-8")
