"""The command line's encoding of rows, for a training script."""

import os
import warnings
from collections.abc import Iterable, Mapping
from typing import Any

from transformers import PreTrainedTokenizerBase

from megatrain.batch import Batch
from megatrain.config.schema import DataConfig
from megatrain.data.encoding import Encoder
from megatrain.data.files import named_fields
from megatrain.data.findings import Findings
from megatrain.data.parallel_encoding import Encoding
from megatrain.data.rows import unpack
from megatrain.data.tokenizer import load_tokenizer
from megatrain.errors import InputError, listed
from megatrain.settings import check_setting


class RowEncoder:
    """Turns rows of any layout into a batch. `tokenizer` is one of transformers', or its folder or hub name.

    With `pairs`, each row is a preference pair, and gives its chosen and then its rejected side.
    """

    def __init__(
        self, tokenizer: PreTrainedTokenizerBase | str | os.PathLike[str], seq_len: int, *, pairs: bool = False
    ) -> None:
        check_setting("seq_len", seq_len, "seq_len")
        self.tokenizer = load_tokenizer(os.fspath(tokenizer)) if isinstance(tokenizer, str | os.PathLike) else tokenizer
        self._encoding = Encoding(Encoder(DataConfig(), lambda: self.tokenizer, pairs=pairs), seq_len, 2**31 - 1)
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
        stored, _, summary = self._encoding.encode(placed)
        if unused := [what for what in summary.findings.unused if what not in self._findings.unused]:
            warnings.warn(f"Not used: {listed(unused, 30)}.", stacklevel=2)
        if summary.cut or summary.dropped:
            said = f"{summary.cut:,} rows were cut, and {summary.dropped:,} have no target or teach nothing."
            warnings.warn(f"{said} That leaves out {summary.lost_tokens:,} tokens.", stacklevel=2)
        self._findings.add(summary.findings)
        batch = Batch(*unpack(stored))
        batch.size = min(batch.size, len(placed) * summary.sides)
        return batch
