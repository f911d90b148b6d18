"""Runs the update in the background, in forward order, so that the next forward pass can start behind it.

Of a table that is only looked up, a forward pass needs just its batch's rows. Those go first, and the others last.
"""

import math
import threading
from collections.abc import Callable, Mapping
from functools import partial
from typing import NamedTuple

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
from megatrain.engine.workers import Task, Workers
from megatrain.lanes import GPU_UPDATE, UPDATE
from megatrain.settings import BETAS, Settings

CHUNK = UPDATE_CHUNK
_FIRST, _IN_ORDER, _LAST = range(3)

_Kernel = Callable[[UnitState, int, int, Coefficients, int], None]


class _UnitUpdate(NamedTuple):
    """A unit's update without its table."""

    state: UnitState
    coefficients: Coefficients
    noise_seed: int
    decayed: range  # where the parts start
    others: range

    @property
    def parts(self) -> int:
        return len(self.decayed) + len(self.others)

    def apply(self, kernel: _Kernel, part: int) -> None:
        starts, coefficients = self.decayed, self.coefficients
        if part >= len(starts):
            starts, coefficients, part = self.others, coefficients._replace(shrink=1.0), part - len(starts)
        kernel(self.state, starts[part], min(starts[part] + starts.step, starts.stop), coefficients, self.noise_seed)


class _TableUpdate:
    """Each row is updated once, by the first task that wants it."""

    def __init__(self, table: Table, update: _UnitUpdate) -> None:
        self._width, self._update = table.width, update
        self._due = np.ones(table.rows, dtype=bool)
        self._starts = range(0, table.rows, max(1, CHUNK // table.width))
        self._locks = [threading.Lock() for _ in self._starts]

    def task(self, rank: int, wanted: Rows | None = None) -> Task:
        return Task(rank, len(self._starts), partial(self._apply, self._due if wanted is None else wanted))

    def _apply(self, wanted: Rows, part: int) -> None:
        first, update = self._starts[part], self._update
        stretch = slice(first, first + self._starts.step)
        with self._locks[part]:  # or a task could end while another is still updating the rows that it wants
            rows = self._due[stretch] & wanted[stretch]
            if rows.any():
                start, stop = first * self._width, (first + len(rows)) * self._width
                adamw_cpu.update(update.state, start, stop, update.coefficients, update.noise_seed, rows)
                self._due[stretch] &= ~rows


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
        self._tasks: dict[Unit, list[Task]] = {unit: [] for unit in states}
        self._tables: dict[Unit, tuple[_TableUpdate, Task]] = {}  # with the task for the rows that are left
        self._returns: dict[Unit, Task] = {}  # each sends a lent unit's state home
        self._staging = Staging(STAGING_BUFFERS, CHUNK, next(iter(states.values())), helper) if helper else None
        self._workers = Workers(threads, STAGING_BUFFERS if helper else 0)

    def start(self, lr: float, grad_norm: float, lent: Mapping[Unit, UnitState] | None = None) -> None:
        """Begin an update. Every gradient must have arrived, and no upload may be in flight.

        A `lent` unit is updated in its copy, which the helpers send home. It must stay in `lent` until they have.
        """
        self.steps += 1
        clip = self._settings.clip
        coefficients = Coefficients(
            gradient_scale=min(1.0, clip / (grad_norm + 1e-6)) if clip else 1.0,  # as torch's clip_grad_norm_
            step_size=lr / (1 - BETAS[0] ** self.steps),
            variance_scale=1 / math.sqrt(1 - BETAS[1] ** self.steps),
            shrink=1 - lr * self._settings.weight_decay,
        )
        states, tasks, on_gpu = {**self._states, **(lent or {})}, [], []
        for index, (unit, state) in enumerate(states.items()):
            table, most = (None, unit.size) if state.weights.is_cuda else (unit.table, CHUNK)
            decayed = range(table.rows * table.width if table else 0, unit.decayed_size, most)
            noise_seed = seed_at(self._settings.seed, self.steps, index)
            update = _UnitUpdate(state, coefficients, noise_seed, decayed, range(unit.decayed_size, unit.size, most))
            if state.weights.is_cuda:
                on_gpu.append(update)
            else:
                tasks += self._tasks_for(unit, update)
        self._workers.submit(*tasks)
        for update in on_gpu:
            for part in range(update.parts):
                update.apply(update_in_place, part)
        for unit, state in states.items():
            if state.resident:
                self.wait(unit)  # only a run without a GPU has tasks for resident units
                state.gradient = None
        if lent:
            self._send_home(lent)

    def hurry(self, unit: Unit, looked_up: Rows) -> None:
        """Update these rows of the unit's table before anything else."""
        if unit in self._tables:
            self._tasks[unit].append(self._tables[unit][0].task(_FIRST, looked_up))
            self._workers.submit(self._tasks[unit][-1])

    def is_done(self, unit: Unit) -> bool:
        """Whether all is updated but the rows of a table that were not hurried. A lent unit need not be home."""
        return all(task.done.is_set() for task in self._tasks[unit])

    def wait(self, unit: Unit, whole: bool = True) -> float:
        """Block until the unit is updated, or only until it `is_done`. Returns the time at which that came true.

        A worker's error is raised here, and again at every later call.
        """
        ends = [self._finish(unit.name, task) for task in self._tasks[unit]]
        self._tasks[unit] = []
        if whole and unit in self._tables:
            ends.append(self._finish(f"{unit.name}, other rows", self._tables[unit][1]))
            del self._tables[unit]
        if whole and unit in self._returns:
            ends.append(self._finish(f"{unit.name}, going home", self._returns[unit]))
            del self._returns[unit]
        return max(ends, default=-math.inf)

    def flush(self) -> None:
        for unit in self._states:
            self.wait(unit)

    def close(self) -> None:
        self._workers.close()

    def _tasks_for(self, unit: Unit, update: _UnitUpdate) -> list[Task]:
        as_helper = partial(update.apply, self._staging.update) if self._staging else None
        task = Task(_IN_ORDER, update.parts, partial(update.apply, adamw_cpu.update), as_helper)
        self._tasks[unit] = [task] if task.parts else []
        if not unit.table:
            return self._tasks[unit]
        table = _TableUpdate(unit.table, update)
        self._tables[unit] = (table, table.task(_LAST))
        return [*self._tasks[unit], self._tables[unit][1]]

    def _send_home(self, lent: Mapping[Unit, UnitState]) -> None:
        staging = self._staging
        assert staging is not None

        def send(unit: Unit, part: int) -> None:
            # The copy is looked up each time. A thread that held it could keep its memory past the end of the loan.
            staging.send_home(self._states[unit], lent[unit], part * CHUNK, (part + 1) * CHUNK)

        staging.follow()  # or the state would leave before its update
        self._returns = {
            unit: Task(_FIRST, -(-unit.size // CHUNK), None, partial(send, unit))
            for unit in self._states
            if unit in lent
        }
        self._workers.submit(*self._returns.values())

    def _finish(self, name: str, task: Task) -> float:
        self._workers.wait(task)
        for lane, share in zip((UPDATE, GPU_UPDATE), task.shares, strict=True):
            if self._timeline and share.parts:
                self._timeline.add(lane, f"{name}: {share.parts} of {task.parts} parts", share.start, share.end)
        return max(share.end for share in task.shares)
