"""Runs the update in the background, in forward order, so that the next forward pass can start behind it.

Of a table that is only looked up, a forward pass needs just its batch's rows. Those go first, and the others last.
"""

import math
from collections.abc import Callable, Iterator
from functools import partial
from typing import Any, NamedTuple

import numpy as np
import torch

from megatrain.engine import adamw_cpu
from megatrain.engine.adamw_cpu import Coefficients, Rows
from megatrain.engine.footprint import STAGING_BUFFERS, UPDATE_CHUNK
from megatrain.engine.seeds import seed_at
from megatrain.engine.staging import Staging, update_in_place
from megatrain.engine.state import UnitState
from megatrain.engine.timeline import Timeline
from megatrain.engine.units import Table, Unit
from megatrain.engine.workers import Job, Workers
from megatrain.lanes import GPU_UPDATE, UPDATE
from megatrain.settings import BETAS, Settings

CHUNK = UPDATE_CHUNK
_FIRST, _IN_ORDER, _LAST = range(3)


class _Deferred(NamedTuple):
    """A job for those rows of a stretch of a table that no batch has asked for."""

    job: Job
    stretch: slice
    rows: Rows
    update: Callable[[Rows], None]


class Optimizer:
    """AdamW with global-norm clipping. `states` must be in forward order. A `helper` device shares the CPU's work."""

    def __init__(
        self,
        states: dict[Unit, UnitState],
        settings: Settings,
        threads: int,
        timeline: Timeline | None = None,
        helper: torch.device | None = None,
    ) -> None:
        self.steps = 0
        self._states = states
        self._settings = settings
        self._timeline = timeline
        self._jobs: dict[Unit, list[Job]] = {unit: [] for unit in states}
        self._deferred: dict[Unit, list[_Deferred]] = {unit: [] for unit in states}
        self._staging = Staging(STAGING_BUFFERS, CHUNK, next(iter(states.values())), helper) if helper else None
        self._workers = Workers(threads, STAGING_BUFFERS if helper else 0)

    def start(self, lr: float, grad_norm: float) -> None:
        """Begin an update. Every gradient must have arrived, and no upload may be in flight."""
        self.steps += 1
        clip = self._settings.clip
        coefficients = Coefficients(
            gradient_scale=min(1.0, clip / (grad_norm + 1e-6)) if clip else 1.0,  # as torch's clip_grad_norm_
            step_size=lr / (1 - BETAS[0] ** self.steps),
            variance_scale=1 / math.sqrt(1 - BETAS[1] ** self.steps),
            shrink=1 - lr * self._settings.weight_decay,
        )
        tables = []
        for index, (unit, state) in enumerate(self._states.items()):
            noise_seed = seed_at(self._settings.seed, self.steps, index)
            if state.weights.is_cuda:
                for span in _spans(unit, coefficients, unit.size):
                    update_in_place(state, *span, noise_seed)
            else:
                spans = _spans(unit, coefficients, CHUNK, without=unit.table)
                self._jobs[unit] = [self._submit(state, *span, noise_seed) for span in spans]
                tables += [(unit, unit.table, noise_seed)] if unit.table else []
        for unit, table, noise_seed in tables:
            self._deferred[unit] = list(self._defer(self._states[unit], table, coefficients, noise_seed))
        for unit, state in self._states.items():
            if state.resident:
                self.wait(unit)  # only a run without a GPU has jobs for resident units
                state.gradient = None

    def hurry(self, unit: Unit, looked_up: Rows) -> None:
        """Update these rows of the unit's table before anything else."""
        later = []
        for part in self._deferred[unit]:
            wanted = part.rows & looked_up[part.stretch]
            if not wanted.any():
                later.append(part)
            elif part.job.cancel():
                self._jobs[unit].append(self._workers.submit(_FIRST, partial(part.update, wanted)))
                others = part.rows & ~wanted
                later.append(part._replace(job=self._workers.submit(_LAST, partial(part.update, others)), rows=others))
            else:
                self._jobs[unit].append(part.job)
        self._deferred[unit] = later

    def is_done(self, unit: Unit) -> bool:
        """Whether all is updated but the rows of a table that were not hurried."""
        return all(job.done() for job in self._jobs[unit])

    def wait(self, unit: Unit, whole: bool = True) -> float:
        """Block until the unit is updated, or only until it `is_done`. Returns the time at which that came true.

        A worker's error is raised here, and again at every later call.
        """
        ended = self._finish(unit.name, self._jobs[unit])
        self._jobs[unit] = []
        if whole:
            ended = max(ended, self._finish(f"{unit.name}, other rows", [part.job for part in self._deferred[unit]]))
            self._deferred[unit] = []
        return ended

    def flush(self) -> None:
        for unit in self._states:
            self.wait(unit)

    def close(self) -> None:
        self._workers.close()

    def _submit(self, *stretch: Any) -> Job:
        as_helper = partial(self._staging.update, *stretch) if self._staging else None
        return self._workers.submit(_IN_ORDER, partial(adamw_cpu.update, *stretch), as_helper)

    def _defer(
        self, state: UnitState, table: Table, coefficients: Coefficients, noise_seed: int
    ) -> Iterator[_Deferred]:
        count = max(1, CHUNK // table.width)
        for first in range(0, table.rows, count):
            end = min(first + count, table.rows)
            update = partial(adamw_cpu.update, state, first * table.width, end * table.width, coefficients, noise_seed)
            rows = np.ones(end - first, dtype=bool)
            yield _Deferred(self._workers.submit(_LAST, partial(update, rows)), slice(first, end), rows, update)

    def _finish(self, name: str, jobs: list[Job]) -> float:
        done = [job.result() for job in jobs]
        for lane, by_helper in ((UPDATE, False), (GPU_UPDATE, True)):
            if self._timeline and (share := [each for each in done if each.by_helper == by_helper]):
                label = f"{name}: {len(share)} of {len(done)} parts"
                self._timeline.add(lane, label, min(each.start for each in share), max(each.end for each in share))
        return max((each.end for each in done), default=-math.inf)


def _spans(
    unit: Unit, coefficients: Coefficients, most: int, without: Table | None = None
) -> Iterator[tuple[int, int, Coefficients]]:
    decayed = (without.rows * without.width if without else 0, unit.decayed_size, coefficients)
    for first, end, factors in (decayed, (unit.decayed_size, unit.size, coefficients._replace(shrink=1.0))):
        for start in range(first, end, most):
            yield start, min(start + most, end), factors
