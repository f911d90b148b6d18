"""The GPU's share of the update: a stretch of host state is uploaded, updated and downloaded."""

import threading
from collections.abc import Iterator
from contextlib import contextmanager, nullcontext
from queue import SimpleQueue

import torch

from megatrain.kernels.optimizers.arguments import Step
from megatrain.optim.rule import UpdateRule
from megatrain.state.layout import Layout, Role
from megatrain.state.unit_state import UnitState


class Staging:
    """Several threads may call `update` at once. Each takes a buffer and a stream, so their three phases overlap."""

    def __init__(self, buffers: int, size: int, layout: Layout, rule: UpdateRule, device: torch.device) -> None:
        self._layout, self._rule = layout, rule
        self._free: SimpleQueue[tuple[UnitState, torch.cuda.Stream | None]] = SimpleQueue()
        self._launching = threading.Lock()  # Triton compiles a kernel at its first launch
        for _ in range(buffers):
            staged = UnitState.allocate(size, layout, device, resident=True)
            staged.gradient = torch.empty_like(staged.weights)
            # With priority, the short kernel gets in between the forward pass's long ones.
            stream = torch.cuda.Stream(device, priority=-1) if device.type == "cuda" else None
            if stream:  # or the buffer's zeros could land on the first upload
                stream.wait_stream(torch.cuda.current_stream(device))
            self._free.put((staged, stream))

    def update(self, state: UnitState, start: int, stop: int, step: Step) -> None:
        """Does what the rule would do on the host, and returns when the state is back there."""
        with self._buffer() as staged:
            pairs = [
                (
                    array.role,
                    state.arrays[array.name][array.stretch(start, stop)],
                    staged.arrays[array.name][array.stretch(0, stop - start)],
                )
                for array in self._layout.arrays
            ]
            for _, on_host, on_device in pairs:
                on_device.copy_(on_host, non_blocking=True)
            with self._launching:
                self._rule.update(staged, 0, stop - start, step._replace(noise_seed=step.noise_seed + start))
            for role, on_host, on_device in pairs:
                if role is not Role.GRADIENT:
                    on_host.copy_(on_device, non_blocking=True)

    @contextmanager
    def _buffer(self) -> Iterator[UnitState]:
        """Lend a buffer, with its own stream as the current one. The context ends once that stream is idle."""
        staged, stream = self._free.get()
        try:
            with torch.cuda.stream(stream) if stream else nullcontext():
                yield staged
            if stream:
                stream.record_event(torch.cuda.Event(blocking=True)).synchronize()  # sleeps, where a stream would spin
        finally:
            self._free.put((staged, stream))
