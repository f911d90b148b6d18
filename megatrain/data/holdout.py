"""Chooses the rows that `data.holdout` evaluates."""

from fractions import Fraction

import numpy as np
from numpy.typing import NDArray

from megatrain.batch import Tokens


def held_out(examples: Tokens, digests: Tokens, count: int, share: float) -> tuple[NDArray[np.bool_], Tokens]:
    """Whether each row is held out, and the numbers of the examples that are held out whole.

    `examples` and `digests` have a number for each row, and `count` includes the examples that made no row. The share
    is spread evenly over the examples. One that only repeats earlier rows is not counted, and a row that comes again
    goes where it first went, so no evaluated row is ever trained on.
    """
    _, firsts, places = np.unique(digests, return_index=True, return_inverse=True)
    is_counted = np.ones(count, dtype=bool)
    is_counted[examples] = False
    is_counted[examples[firsts]] = True
    part, whole = Fraction(str(share)).limit_denominator(10**9).as_integer_ratio()
    is_taken = is_counted & (is_counted.cumsum() * part % whole < part)
    rows = is_taken[examples[firsts]][places]
    return rows, np.setdiff1d(np.union1d(np.flatnonzero(is_taken), examples[rows]), examples[~rows])
