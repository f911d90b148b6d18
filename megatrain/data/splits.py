"""Which stored rows are trained on, and which are evaluated."""

import itertools
from collections.abc import Sequence
from fractions import Fraction

from megatrain.config import DataConfig
from megatrain.data.files import Placed, read_rows
from megatrain.errors import InputError


def training_rows(data: DataConfig, layouts: Sequence[Sequence[str]]) -> Placed:
    return _side(data, layouts, held_out=False)


def evaluation_rows(data: DataConfig, layouts: Sequence[Sequence[str]]) -> Placed:
    if data.eval_path:
        rows = read_rows(data.eval_path, layouts, ("validation", "test"), data.subset)
    else:
        rows = _side(data, layouts, held_out=True)
    return itertools.islice(rows, data.eval_rows)


def _side(data: DataConfig, layouts: Sequence[Sequence[str]], held_out: bool) -> Placed:
    """Held-out rows are spread evenly, so the share is exact without counting the rows first."""
    assert data.path is not None
    part, whole = Fraction(str(data.holdout or 0)).as_integer_ratio()
    count = 0
    for count, row in enumerate(read_rows(data.path, layouts, subset=data.subset), start=1):
        if (count * part % whole < part) == held_out:
            yield row
    if held_out and 0 < count * part < whole:
        raise InputError(f"data.holdout={data.holdout:g} holds out none of the {count:,} rows of {data.path}.")
