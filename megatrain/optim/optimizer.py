"""Runs the update in the background, in forward order, so that the next forward pass can start behind it.

Of a table that is only looked up, a forward pass needs just its batch's rows. Those go first, and the others last.
"""

import math
import threading
from collections.abc import Callable
from contextlib import AbstractContextManager, suppress
from functools import partial
from itertools import chain
from typing import NamedTuple, Protocol

import numpy as np
import torch

from megatrain.hardware import numa
from megatrain.hardware.lanes import GPU_UPDATE, UPDATE
from megatrain.hardware.timeline import Timeline
from megatrain.kernels.optimizers.arguments import Rows, Step
from megatrain.model.seeds import seed_at
from megatrain.model.units import Table, Unit
from megatrain.optim.disk_staging import DiskStaging
from megatrain.optim.rule import UpdateRule
from megatrain.optim.staging import Staging
from megatrain.optim.workers import Task, Work, Workers
from megatrain.settings import Settings
from megatrain.state.buffers import DISK_CHUNK, DISK_THREADS, STAGING_BUFFERS, UPDATE_CHUNK
from megatrain.state.unit_state import States, UnitState

CHUNK = UPDATE_CHUNK
_FIRST, _IN_ORDER, _LAST = range(3)

_Kernel = Callable[[UnitState, int, int, Step], None]


class Arrival(Protocol):
    def synchronize(self) -> None:
        """Block until a gradient is in host memory."""


class _UnitUpdate(NamedTuple):
    """The update of a unit's parameters, apart from its embedding table."""

    state: UnitState
    step: Step
    decayed: range  # the first index of each part that has weight decay
    others: range  # the same for the parts without it

    @property
    def parts(self) -> int:
        return len(self.decayed) + len(self.others)

    def apply(self, kernel: _Kernel, part: int) -> None:
        starts, step = self.decayed, self.step
        if part >= len(starts):
            starts, step, part = self.others, step._replace(weight_decay=0.0), part - len(starts)
        kernel(self.state, starts[part], min(starts[part] + starts.step, starts.stop), step)


class _TableUpdate:
    """The update of an embedding table. Each row is updated once, by the first task that wants it."""

    def __init__(self, table: Table, update: _UnitUpdate, rule: UpdateRule, arrived: Arrival | None) -> None:
        self._arrived = arrived
        self._width, self._update, self._rule = table.width, update, rule
        self._due = np.ones(table.rows, dtype=bool)
        self._starts = range(0, table.rows, max(1, CHUNK // table.width))
        self._locks = [threading.Lock() for _ in self._starts]

    def task(self, priority: int, wanted: Rows | None = None) -> Task:
        work = partial(self._apply, self._due if wanted is None else wanted)
        return Task(priority, len(self._starts), _after(self._arrived, work))

    def _apply(self, wanted: Rows, part: int) -> None:
        first, update = self._starts[part], self._update
        stretch = slice(first, first + self._starts.step)
        with self._locks[part]:  # or a task could end while another is still updating the rows that it wants
            rows = self._due[stretch] & wanted[stretch]
            if rows.any():
                start, stop = first * self._width, (first + len(rows)) * self._width
                self._rule.update(update.state, start, stop, update.step, rows)
                self._due[stretch] &= ~rows


class Optimizer:
    """Applies a rule, after clipping by the global norm. The device `sharing` takes a share of the CPU's work.

    `device` is the one from which gradients arrive.
    """

    def __init__(
        self,
        states: States,
        rule: UpdateRule,
        settings: Settings,
        threads: int,
        timeline: Timeline | None = None,
        sharing: torch.device | None = None,
        device: torch.device | None = None,
    ) -> None:
        self.steps = 0
        self._states = states
        self._rule = rule
        self._settings = settings
        self._timeline = timeline
        self._tasks: dict[Unit, list[Task]] = {unit: [] for unit in states}
        self._tables: dict[Unit, tuple[_TableUpdate, Task]] = {}  # with the task for the rows that are left
        layout = next(iter(states.values())).layout
        self._staging = Staging(STAGING_BUFFERS, CHUNK, layout, rule, sharing) if sharing else None
        on_disk = [state for state in states.values() if state.on_disk and state.trained_size]
        self._disk_staging = DiskStaging(on_disk, DISK_CHUNK, rule) if on_disk and not rule.whole_tensors else None
        gpu_threads, disk_threads = STAGING_BUFFERS if sharing else 0, DISK_THREADS if self._disk_staging else 0
        self._workers = Workers(threads, gpu_threads, disk_threads, numa.cores_by_node(), device or sharing)
        self._steps: dict[Unit, Step] = {}

    def start(self, lr: float, grad_norm: float) -> None:
        """Begin to update every unit. Every gradient must have arrived, and no upload may be in flight."""
        self.begin(lr, grad_norm)
        self.launch([unit for unit in self._states if unit.trained])

    def begin(self, lr: float, grad_norm: float) -> None:
        """Count a step, and fix its numbers."""
        self.steps += 1
        settings = self._settings
        scale = min(1.0, settings.clip / (grad_norm + 1e-6)) if settings.clip else 1.0  # as torch's clip_grad_norm_
        self._steps = {
            unit: Step(
                self.steps,
                lr,
                settings.weight_decay,
                scale,
                seed_at(settings.seed, self.steps, index) + state.shard.trained.start,
            )
            for index, (unit, state) in enumerate(self._states.items())
        }

    def launch(self, units: list[Unit], arrived: Arrival | None = None) -> None:
        """Update these units in the step that has begun, once their gradients have `arrived`."""
        tasks, on_gpu = [], []
        for unit in units:
            state = self._states[unit]
            table, size = self._table(unit), state.trained_size
            most = size if state.on_gpu else CHUNK
            decayed = range(table.rows * table.width if table else 0, state.decayed_size(unit), most)
            update = _UnitUpdate(state, self._steps[unit], decayed, range(decayed.stop, size, most))
            if state.on_gpu:
                on_gpu.append(update)
            else:
                tasks += self._tasks_for(unit, update, arrived)
        self._workers.submit(*tasks)
        for update in on_gpu:
            for part in range(update.parts):
                update.apply(self._rule.update, part)
        for unit in units:
            if self._states[unit].resident:
                self.wait(unit)  # only a run without a GPU has tasks for resident units
                self._states[unit].gradient = None

    def apply_to_tensors(self, unit: Unit, state: UnitState) -> None:
        """For a rule that needs whole tensors: update `state`, the unit's arrays on the compute device, at once."""
        step = self._steps[unit]
        for entry, offset in zip(unit.trained, unit.offsets, strict=False):
            own = step if entry.decays else step._replace(weight_decay=0.0)
            self._rule.update(state, offset, offset + entry.placeholder.numel(), own)

    def prioritize(self, unit: Unit, looked_up: Rows) -> None:
        """Update these rows of the unit's table before anything else."""
        if unit in self._tables:
            self._tasks[unit].append(self._tables[unit][0].task(_FIRST, looked_up))
            self._workers.submit(self._tasks[unit][-1])

    def is_done(self, unit: Unit) -> bool:
        """Whether the unit is updated. Rows of its table that were not prioritized may still be waiting."""
        return all(task.done.is_set() for task in self._tasks[unit])

    def wait(self, unit: Unit, whole: bool = True) -> float:
        """Block until the unit is updated, or only until it `is_done`. Returns the time at which that came true.

        A worker's error is raised here, and again at every later call until `abandon`.
        """
        ends = [self._finish(unit.name, task) for task in self._tasks[unit]]
        self._tasks[unit] = []
        if whole and unit in self._tables:
            ends.append(self._finish(f"{unit.name}, other rows", self._tables[unit][1]))
            del self._tables[unit]
        return max(ends, default=-math.inf)

    def queueing(self) -> AbstractContextManager[None]:
        """Wrap a pass through the model in this. The GPU then takes its share only while the pass waits for it."""
        return self._workers.queueing()

    def flush(self) -> None:
        for unit in self._states:
            self.wait(unit)

    def abandon(self) -> None:
        """Let the running updates end, and forget their errors. The caller must then replace the whole state."""
        for task in chain(*self._tasks.values(), (rest for _, rest in self._tables.values())):
            with suppress(Exception):
                self._workers.wait(task)
        self._tasks = {unit: [] for unit in self._states}
        self._tables.clear()

    def close(self) -> None:
        self._workers.close()

    def _table(self, unit: Unit) -> Table | None:
        """The unit's embedding table, if its rows can be updated separately."""
        state = self._states[unit]
        is_divisible = unit.table and not (state.on_gpu or state.on_disk or unit.table.width % state.layout.group)
        return unit.table if is_divisible and not self._settings.ranks else None

    def _tasks_for(self, unit: Unit, update: _UnitUpdate, arrived: Arrival | None) -> list[Task]:
        if self._disk_staging and update.state.on_disk:
            on_disk = _after(arrived, partial(self._update_on_disk, self._disk_staging, unit, update.step))
            on_cpu = on_disk if self._disk_staging.only_reads_gradients else None
            self._tasks[unit] = [Task(_IN_ORDER, -(-update.state.trained_size // DISK_CHUNK), on_cpu, None, on_disk)]
            return self._tasks[unit]
        on_gpu = _after(arrived, partial(update.apply, self._staging.update)) if self._staging else None
        task = Task(_IN_ORDER, update.parts, _after(arrived, partial(update.apply, self._rule.update)), on_gpu)
        self._tasks[unit] = [task] if task.parts else []
        if not (shape := self._table(unit)):
            return self._tasks[unit]
        table = _TableUpdate(shape, update, self._rule, arrived)
        self._tables[unit] = (table, table.task(_LAST))
        return [*self._tasks[unit], self._tables[unit][1]]

    def _update_on_disk(self, staging: DiskStaging, unit: Unit, step: Step, part: int) -> None:
        state, start = self._states[unit], part * DISK_CHUNK
        staging.update(state, start, min(start + DISK_CHUNK, state.trained_size), step, state.decayed_size(unit))

    def _finish(self, name: str, task: Task) -> float:
        self._workers.wait(task)
        for lane, share in zip((UPDATE, GPU_UPDATE, UPDATE), task.shares, strict=True):
            if self._timeline and share.parts:
                self._timeline.add(lane, f"{name}: {share.parts} of {task.parts} parts", share.start, share.end)
        return max(share.end for share in task.shares)


def _after(arrived: Arrival | None, work: Work) -> Work:
    def waiting(part: int) -> None:
        assert arrived is not None
        arrived.synchronize()  # or the update would read a gradient that is still on its way
        work(part)

    return waiting if arrived else work
