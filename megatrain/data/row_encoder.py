"""The command line's encoding of rows, for a training script."""

import os
import warnings
from collections.abc import Iterable, Mapping
from functools import partial
from typing import Any

from transformers import PreTrainedTokenizerBase, ProcessorMixin

from megatrain.batch import Batch
from megatrain.config.schema import DataConfig
from megatrain.data.encoding import Encoder
from megatrain.data.files import named_fields
from megatrain.data.findings import Findings
from megatrain.data.image_tokens import NeedsProcessor, Vision
from megatrain.data.parallel_encoding import Encoding
from megatrain.data.processor import Processor
from megatrain.data.rows import loadable, unpack
from megatrain.data.tokenizer import load_tokenizer
from megatrain.errors import InputError, listed
from megatrain.model.skeleton import load_config
from megatrain.settings import check_setting

_ONLY_A_TOKENIZER = "For images, RowEncoder needs the model's folder, hub name or processor, and not its tokenizer."


class RowEncoder:
    """Turns rows of any layout into a batch. `tokenizer` is one of transformers', or its folder or hub name.

    With `pairs`, each row is a preference pair, and gives its chosen and then its rejected side.
    For rows with images, give the model's folder or hub name, or its processor. Their paths are relative to the
    working folder.
    """

    def __init__(
        self,
        tokenizer: PreTrainedTokenizerBase | ProcessorMixin | str | os.PathLike[str],
        seq_len: int,
        *,
        pairs: bool = False,
    ) -> None:
        check_setting("seq_len", seq_len, "seq_len")
        if isinstance(tokenizer, str | os.PathLike):
            name = os.fspath(tokenizer)
            self.tokenizer, vision = load_tokenizer(name), Vision(partial(load_config, name), name, name)
        elif isinstance(tokenizer, ProcessorMixin):
            self.tokenizer, vision = tokenizer.tokenizer, Vision()
        else:
            self.tokenizer, vision = tokenizer, Vision(refusal=_ONLY_A_TOKENIZER)
        self._encoder = Encoder(DataConfig(), lambda: self.tokenizer, pairs=pairs, vision=vision)
        if isinstance(tokenizer, ProcessorMixin):
            self._encoder.use_processor(Processor(tokenizer), tokenizer.chat_template)
        self._encoding = Encoding(self._encoder, seq_len, 2**31 - 1)
        self._findings = Findings()

    @property
    def stop_tokens(self) -> list[int]:
        """Those that ended a reply so far. `Engine.export` takes them."""
        return list(self._findings.stop_tokens)

    def __call__(self, rows: Iterable[Mapping[str, Any]]) -> Batch:
        """It warns of rows that were cut or dropped, and once of each column that is not used."""
        placed = []
        for number, row in enumerate(rows, start=1):
            if not isinstance(row, Mapping):
                raise InputError(f"Row {number} must be a dictionary of columns, and not a {type(row).__name__}.")
            placed.append((f"Row {number}", named_fields(dict(row), f"Row {number}: two columns")))
        try:
            stored, _, summary, images = self._encoding.encode(placed)
        except NeedsProcessor:
            self._encoder.use_processor()
            stored, _, summary, images = self._encoding.encode(placed)
        if unused := [what for what in summary.findings.unused if what not in self._findings.unused]:
            warnings.warn(f"Not used: {listed(unused, 30)}.", stacklevel=2)
        if summary.cut or summary.dropped:
            said = f"{summary.cut:,} rows were cut, and {summary.dropped:,} have no target or teach nothing."
            warnings.warn(f"{said} That leaves out {summary.lost_tokens:,} tokens.", stacklevel=2)
        self._findings.add(summary.findings)
        batch = Batch(*unpack(stored), images=loadable(images, self._encoder.processor))
        batch.size = min(batch.size, len(placed) * summary.sides)
        return batch
