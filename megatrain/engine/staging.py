"""Updates a stretch of host state on the compute device: upload, kernel, download."""

import threading
from contextlib import nullcontext
from queue import SimpleQueue

import torch
from torch import Tensor

from megatrain.engine import adamw_cpu
from megatrain.engine.adamw_cpu import Coefficients
from megatrain.engine.state import UnitState


class Staging:
    """Several threads may call `update` at once. Each takes a buffer and a stream, so their three phases overlap."""

    def __init__(self, buffers: int, size: int, like: UnitState, device: torch.device) -> None:
        self._free: SimpleQueue[tuple[UnitState, torch.cuda.Stream | None]] = SimpleQueue()
        self._launching = threading.Lock()  # Triton compiles a kernel at its first launch
        for _ in range(buffers):
            staged = UnitState(size, like.weights.dtype, device, resident=True, rounded=like.rounded)
            staged.gradient = torch.empty_like(staged.weights)
            # With priority, the short kernel gets in between the forward pass's long ones.
            self._free.put((staged, torch.cuda.Stream(device, priority=-1) if device.type == "cuda" else None))

    def update(self, state: UnitState, start: int, stop: int, coefficients: Coefficients, noise_seed: int) -> None:
        """Does what `adamw_cpu.update` does, and returns when the state is back on the host."""
        staged, stream = self._free.get()
        try:
            pairs = [
                (home[start:stop], away[: stop - start])
                for home, away in zip(_arrays(state), _arrays(staged), strict=True)
            ]
            with torch.cuda.stream(stream) if stream else nullcontext():
                for home, away in pairs:
                    away.copy_(home, non_blocking=True)
                with self._launching:
                    update_in_place(staged, 0, stop - start, coefficients, noise_seed + start)
                for home, away in pairs[1:]:
                    home.copy_(away, non_blocking=True)
            if stream:
                stream.record_event(torch.cuda.Event(blocking=True)).synchronize()  # sleeps, where a stream would spin
        finally:
            self._free.put((staged, stream))


def update_in_place(state: UnitState, start: int, stop: int, coefficients: Coefficients, noise_seed: int) -> None:
    """With the kernel of the device that holds `state`."""
    if state.weights.is_cuda:
        from megatrain.engine import adamw_gpu  # Triton comes only with CUDA builds of PyTorch

        adamw_gpu.update(state, start, stop, coefficients, noise_seed)
    else:
        adamw_cpu.update(state, start, stop, coefficients, noise_seed)


def _arrays(state: UnitState) -> list[Tensor]:
    """The gradient, and then those that an update changes."""
    arrays = (state.gradient, state.weights, state.remainder, state.mean, state.variance)
    return [array for array in arrays if array is not None]
