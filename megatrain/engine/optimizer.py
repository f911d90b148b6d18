"""Runs the update in the background, in forward order, so that the next forward pass can start behind it."""

import math
from collections.abc import Iterator
from concurrent.futures import Future, ThreadPoolExecutor

import torch

from megatrain.engine import adamw_cpu
from megatrain.engine.adamw_cpu import Coefficients
from megatrain.engine.seeds import seed_at
from megatrain.engine.state import UnitState
from megatrain.engine.units import Unit
from megatrain.settings import BETAS, Settings

CHUNK = 2**22  # elements in one task: long against the hand-over, and short enough that all threads share a layer


class Optimizer:
    """AdamW with global-norm clipping. `states` must be in forward order."""

    def __init__(self, states: dict[Unit, UnitState], settings: Settings, threads: int) -> None:
        self.steps = 0
        self._states = states
        self._settings = settings
        self._tasks: dict[Unit, list[Future[None]]] = {unit: [] for unit in states}
        # Moments of rarely used rows decay into denormal numbers, which slow the kernel tenfold.
        self._pool = ThreadPoolExecutor(threads, "adamw", initializer=torch.set_flush_denormal, initargs=(True,))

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
        for index, (unit, state) in enumerate(self._states.items()):
            noise_seed = seed_at(self._settings.seed, self.steps, index)
            if state.weights.is_cuda:
                from megatrain.engine import adamw_gpu  # Triton comes only with CUDA builds of PyTorch

                for span in _spans(unit, coefficients, unit.size):
                    adamw_gpu.update(state, *span, noise_seed)
            else:
                spans = _spans(unit, coefficients, CHUNK)
                self._tasks[unit] = [self._pool.submit(adamw_cpu.update, state, *span, noise_seed) for span in spans]
        for unit, state in self._states.items():
            if state.resident:
                self.wait(unit)  # only a run without a GPU has tasks for resident units
                state.gradient = None

    def is_done(self, unit: Unit) -> bool:
        return all(task.done() for task in self._tasks[unit])

    def wait(self, unit: Unit) -> None:
        """Block until the unit is updated. A worker's error is raised here, and again at every later call."""
        for task in self._tasks[unit]:
            task.result()
        self._tasks[unit] = []

    def flush(self) -> None:
        for unit in self._states:
            self.wait(unit)

    def close(self) -> None:
        self._pool.shutdown(cancel_futures=True)


def _spans(unit: Unit, coefficients: Coefficients, most: int) -> Iterator[tuple[int, int, Coefficients]]:
    parts = ((0, unit.decayed_size, coefficients), (unit.decayed_size, unit.size, coefficients._replace(shrink=1.0)))
    for first, end, factors in parts:
        for start in range(first, end, most):
            yield start, min(start + most, end), factors
