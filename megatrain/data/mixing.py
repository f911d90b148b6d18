"""Draws rows from several sources by share, for `data.weights`."""

import math
from collections.abc import Sequence
from fractions import Fraction
from typing import NamedTuple

import numpy as np

from megatrain.batch import Tokens
from megatrain.data.rows import Rows, Taken
from megatrain.data.sources import bundle_starts, rows_of_bundles, step_starts
from megatrain.errors import InputError

_MOST_DRAWN = 10**8  # rows. Putting them in order takes about 60 bytes each


class Drawn(NamedTuple):
    """What one source gives to a whole run."""

    rows: int
    tokens: int
    epochs: float


def shares_of(weights: Sequence[float]) -> list[Fraction]:
    """They are exact, so weights in the same proportion give the same order."""
    exact = [Fraction(str(weight)) for weight in weights]
    return [weight / sum(exact) for weight in exact]


class Mixture:
    """Each source goes through its own epochs, and the next rows come from the one that is furthest behind its share.

    The order does not depend on the run's length, which is `steps` or else `epochs`. An epoch lasts until every
    source has been read once. No stretch of the order comes again, so `steps_per_epoch` counts the whole run.
    """

    def __init__(
        self,
        rows: Rows,
        weights: Sequence[float],
        batch_size: int,
        shuffle: bool,
        seed: int,
        steps: int | None = None,
        epochs: float = 1,
    ) -> None:
        self.is_uneven = bool(np.ptp(rows.lengths()))
        self._rows, self._shuffle, self._seed, self._sources = rows, shuffle, seed, rows.sources()
        batch_size, shares = min(batch_size, len(rows)), shares_of(weights)
        self._counts = np.bincount(self._sources, minlength=len(shares)).tolist()
        epoch_rows = max(count / share for count, share in zip(self._counts, shares, strict=True))
        wanted = steps * batch_size if steps else math.ceil(Fraction(str(epochs)) * epoch_rows)
        if wanted > _MOST_DRAWN:
            raise InputError(f"With these data.weights the run would draw {wanted:,} rows. Give fewer train.steps.")

        firsts, sizes = bundle_starts(rows.examples, batch_size)
        # The order reaches well past the run's end, so that its last step is the same as in a longer run.
        reach = wanted + (len(shares) + 2) * batch_size
        bundles, times = [], []
        for source, share in enumerate(shares):
            own = np.flatnonzero(self._sources[firsts] == source)
            drawn = self._in_order(own, source, math.ceil(reach * share / self._counts[source]))
            middles = (sizes[drawn].cumsum() - sizes[drawn] / 2) / float(share)  # in rows of the mixture
            bundles.append(drawn[middles <= reach])
            times.append(middles[middles <= reach])
        order = np.concatenate(times).argsort(kind="stable")
        merged = np.concatenate(bundles)[order]
        starts = step_starts(sizes[merged], batch_size)
        if not steps:
            due = sizes[merged][np.concatenate(times)[order] <= wanted].sum()
            steps = max(1, int(np.searchsorted(starts, due)))
        self.steps_per_epoch, self._starts = steps, starts[: steps + 1]
        self._order = rows_of_bundles(firsts[merged], sizes[merged])[: self._starts[-1]]

    def batch(self, step: int) -> Taken:
        return self._rows.take(self._order[self._starts[step] : self._starts[step + 1]])

    def step_tokens(self, steps: int) -> Tokens:
        return np.add.reduceat(self._rows.lengths()[self._order], self._starts[:-1])[:steps]

    def most_tokens(self, steps: int) -> int:
        return int(self.step_tokens(steps).max())

    def drawn(self) -> list[Drawn]:
        times, lengths = np.bincount(self._order, minlength=len(self._rows)), self._rows.lengths()
        chosen = (self._sources == source for source in range(len(self._counts)))
        return [Drawn(int(times[own].sum()), int(times[own] @ lengths[own]), times[own].mean()) for own in chosen]

    def _in_order(self, bundles: Tokens, source: int, epochs: int) -> Tokens:
        repeated = np.tile(bundles, (epochs, 1))
        if self._shuffle:
            np.random.default_rng([self._seed, source, 3]).permuted(repeated, axis=1, out=repeated)
        return repeated.reshape(-1)
