"""Updates a stretch of state that lies partly on disk: read, update, write."""

from collections.abc import Sequence
from queue import SimpleQueue

from torch import Tensor

from megatrain.hardware.disks import whole_blocks
from megatrain.hardware.host_memory import allocate_host
from megatrain.kernels.optimizers.arguments import Step
from megatrain.optim.rule import UpdateRule
from megatrain.state.buffers import DISK_THREADS, GRADIENT_READERS
from megatrain.state.disk import DiskArray
from megatrain.state.layout import Role
from megatrain.state.unit_state import UnitState


class DiskStaging:
    """Several threads may call `update` at once on buffers of their own, so reads, arithmetic and writes overlap.

    Where it `only_reads_gradients`, the arithmetic takes longer than the disk, and needs every core.
    """

    def __init__(self, states: Sequence[UnitState], chunk: int, rule: UpdateRule) -> None:
        self._layout, self._rule = states[0].layout, rule
        size = min(chunk, max(state.trained_size for state in states))
        arrays = [
            array
            for array in self._layout.arrays
            if any(isinstance(state.arrays.get(array.name), DiskArray) for state in states)
        ]
        self.only_reads_gradients = all(array.role is Role.GRADIENT for array in arrays)
        self._free: SimpleQueue[dict[str, Tensor]] = SimpleQueue()
        for _ in range(GRADIENT_READERS if self.only_reads_gradients else DISK_THREADS):
            sizes = {array.name: whole_blocks(int(array.bytes_per_parameter * size)) for array in arrays}
            self._free.put({name: allocate_host(size_bytes, pinned=False) for name, size_bytes in sizes.items()})

    def update(self, state: UnitState, start: int, stop: int, step: Step, decayed_size: int) -> None:
        """Update a stretch, with weight decay up to `decayed_size`. Splitting it there would share a disk block."""
        buffers = self._free.get()
        try:
            window, changed = {}, []
            for array in self._layout.arrays:
                stored, stretch = state.arrays[array.name], array.stretch(start, stop)
                is_on_disk = isinstance(stored, DiskArray)
                window[array.name] = stored.read(stretch, buffers[array.name]) if is_on_disk else stored[stretch]
                if is_on_disk and array.role is not Role.GRADIENT:
                    changed.append((stored, stretch, buffers[array.name]))
            staged, step = (
                UnitState(self._layout, window, resident=False),
                step._replace(noise_seed=step.noise_seed + start),
            )
            border = min(max(decayed_size, start), stop) - start
            for first, last, decay in ((0, border, step.weight_decay), (border, stop - start, 0.0)):
                if first < last:
                    self._rule.update(staged, first, last, step._replace(weight_decay=decay))
            for stored, stretch, buffer in changed:
                stored.write(stretch, buffer)
        finally:
            self._free.put(buffers)
