"""Updates a stretch of host state on the compute device: upload, kernel, download."""

import threading
from collections.abc import Iterator
from contextlib import contextmanager, nullcontext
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
        # With priority, the short kernel gets in between the forward pass's long ones.
        self._streams = [
            torch.cuda.Stream(device, priority=-1) if device.type == "cuda" else None for _ in range(buffers)
        ]
        for stream in self._streams:
            staged = UnitState(size, like.weights.dtype, device, resident=True, rounded=like.rounded)
            staged.gradient = torch.empty_like(staged.weights)
            self._free.put((staged, stream))

    def update(self, state: UnitState, start: int, stop: int, coefficients: Coefficients, noise_seed: int) -> None:
        """Does what `adamw_cpu.update` does, and returns when the state is back on the host."""
        with self._turn() as staged:
            pairs = [
                (home[start:stop], away[: stop - start])
                for home, away in zip(_arrays(state), _arrays(staged), strict=True)
            ]
            for home, away in pairs:
                away.copy_(home, non_blocking=True)
            with self._launching:
                update_in_place(staged, 0, stop - start, coefficients, noise_seed + start)
            for home, away in pairs[1:]:
                home.copy_(away, non_blocking=True)

    def send_home(self, state: UnitState, lent: UnitState, start: int, stop: int) -> None:
        """Overwrite a stretch of host state with its updated copy."""
        with self._turn():
            for home, away in zip(_changed(state), _changed(lent), strict=True):
                home[start:stop].copy_(away[start:stop], non_blocking=True)

    def follow(self) -> None:
        """Hold later parts back until the work queued on the current stream is done."""
        for stream in filter(None, self._streams):
            stream.wait_stream(torch.cuda.current_stream(stream.device))

    @contextmanager
    def _turn(self) -> Iterator[UnitState]:
        """A buffer, under its own stream. Ends when that stream is idle."""
        staged, stream = self._free.get()
        try:
            with torch.cuda.stream(stream) if stream else nullcontext():
                yield staged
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
    assert state.gradient is not None
    return [state.gradient, *_changed(state)]


def _changed(state: UnitState) -> list[Tensor]:
    return [state.weights, *state.update_arrays()]
