"""An export's model card. The source's card describes the source, so it gets another name."""

import re
from contextlib import suppress
from pathlib import Path
from typing import Any

import yaml

from megatrain.model.hub import is_local, name_and_revision

_CARD, _BASE_CARD = "README.md", "BASE_MODEL_CARD.md"


def write_card(folder: Path, source: str | None) -> None:
    """`folder` holds the source's side files. A card is shared, so it names a local source without its path."""
    fields: dict[str, Any] = {"library_name": "transformers"}
    text = "Trained from random weights with MegaTrain."
    if source:
        text = f"Fine-tuned from `{Path(source).name if is_local(source) else source}` with MegaTrain."
        fields |= {} if is_local(source) else {"base_model": name_and_revision(source)[0]}
    if base := next((path for path in folder.iterdir() if path.name.lower() == _CARD.lower()), None):
        fields |= _licence(base.read_text(encoding="utf-8-sig", errors="replace"))
        base.replace(folder / _BASE_CARD)
        text += f" The card of that model is [{_BASE_CARD}]({_BASE_CARD}), and its results are not this model's."
    (folder / _CARD).write_text(f"---\n{yaml.safe_dump(fields)}---\n\n{text}\n", encoding="utf-8")


def _licence(card: str) -> dict[str, Any]:
    if header := re.match(r"\s*---\s*\n(.*?)\n---", card, re.DOTALL):
        with suppress(yaml.YAMLError, AttributeError, ValueError):  # a header that is no mapping states no licence
            return {key: value for key, value in yaml.safe_load(header[1]).items() if str(key).startswith("license")}
    return {}
