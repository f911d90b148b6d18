"""The training state of one unit: the arrays of its layout, on the compute device, on the host or on disk."""

from collections.abc import Collection, Iterator
from functools import partial
from itertools import zip_longest
from typing import Any

import torch
from numpy.typing import NDArray
from torch import Tensor

from megatrain.hardware import numa
from megatrain.hardware.devices import DTYPES
from megatrain.hardware.host_memory import allocate_host, zero_on_nodes
from megatrain.model.units import Unit
from megatrain.state.buffers import UPDATE_CHUNK
from megatrain.state.disk import Disk, DiskArray
from megatrain.state.layout import Array, Layout, Role
from megatrain.state.masters import join_master, split_master
from megatrain.state.shard import Shard

CHUNK = 2**24  # elements converted at once, which bounds the temporary memory
# The same in host memory. Temporaries of this size stay in the cache, and do not get fresh pages from the system.
_HOST_CHUNK = 2**21
# Between a unit's arrays. At offsets that differ by a large power of two, the update's streams evict each other.
_GAP_BYTES = 131 * 256


class UnitState:
    """A unit's arrays. A resident unit keeps them on the compute device, and any other unit is streamed.

    An array is a tensor or a `DiskArray`. `statistics` has a whole-tensor rule's state, by each parameter's offset.
    All arrays but the weights end at `trained_size`. They hold the `shard`, which for a single rank is the whole unit.
    """

    def __init__(self, layout: Layout, arrays: dict[str, Any], resident: bool, frozen_size: int = 0) -> None:
        self.layout = layout
        self.arrays = arrays
        self.resident = resident
        self.frozen_size = frozen_size
        self.trained_size = len(self.weights) - frozen_size
        self.shard = Shard(range(self.trained_size), range(self.trained_size, len(self.weights)))
        self.on_gpu = resident and self.weights.is_cuda
        self.on_disk = any(isinstance(array, DiskArray) for array in arrays.values())
        self.statistics: dict[int, dict[str, Tensor]] = {}
        # Frozen weights have no remainder. Those that the model keeps in fp32 have a copy here, by where it starts.
        self.frozen_in_fp32: dict[int, Tensor] = {}
        self._numpy: dict[str, NDArray[Any]] = {}

    @classmethod
    def allocate(
        cls,
        size: int,
        layout: Layout,
        device: torch.device,
        resident: bool,
        disk: Disk | None = None,
        roles_on_disk: Collection[Role] = (),
        frozen_size: int = 0,
    ) -> "UnitState":
        """Allocate zeros. A resident unit's gradient is left out, since it later reuses the activations' memory."""
        has_gradient = layout.stores_gradient and not resident
        stored = [array for array in layout.arrays if array.role is not Role.GRADIENT or has_gradient]
        sizes = {array: size if array.role is Role.WEIGHTS else size - frozen_size for array in stored}
        arrays: dict[str, Any] = {
            array.name: disk.allocate(sizes[array] // array.group, DTYPES[array.dtype])
            for array in stored
            if disk and sizes[array] and array.role in roles_on_disk
        }
        if stored := [array for array in stored if array.name not in arrays]:
            lengths = [int(array.bytes_per_parameter * sizes[array]) for array in stored]
            spaces = [-(-length // 256) * 256 + _GAP_BYTES for length in lengths]
            if resident:
                memory = torch.zeros(sum(spaces), dtype=torch.uint8, device=device)
            else:
                memory = allocate_host(sum(spaces), device.type == "cuda", partial(_spread, stored, spaces))
            for array, length, part in zip(stored, lengths, memory.split(spaces), strict=True):
                arrays[array.name] = part[:length].view(DTYPES[array.dtype])
        return cls(layout, arrays, resident, frozen_size)

    @property
    def weights(self) -> Any:
        return self.arrays["weights"]

    @property
    def gradient(self) -> Any:
        return self.arrays.get("gradient")

    @gradient.setter
    def gradient(self, gradient: Tensor | None) -> None:
        self.arrays.pop("gradient", None)
        self._numpy = {}
        if gradient is not None:
            self.arrays["gradient"] = gradient

    @property
    def size_bytes(self) -> int:
        return sum(len(array) * array.dtype.itemsize for array in self.arrays.values())

    def decayed_size(self, unit: Unit) -> int:
        """Weight decay applies to this many first elements."""
        return min(max(0, unit.decayed_size - self.shard.trained.start), self.trained_size)

    def as_numpy(self) -> dict[str, NDArray[Any]]:
        """NumPy views, with bf16 as int16. They are cached, since each PyTorch call makes a thread wait for the GIL."""
        if not self._numpy:
            self._numpy = {
                name: (array.view(torch.int16) if array.dtype == torch.bfloat16 else array).numpy()
                for name, array in self.arrays.items()
            }
        return self._numpy

    def set_master(self, master: Tensor, start: int = 0) -> None:
        """Overwrite the weights from `start` on."""
        stored = torch.bfloat16 if self.layout.stochastic_rounding else self.weights.dtype
        for stretch in self._chunks(start, master):
            source = master[stretch.start - start : stretch.stop - start]
            if self._has_remainder(stretch):
                self.weights[stretch], self.arrays["remainder"][stretch] = split_master(source.float())
            else:  # a copy from the GPU that also converts would do so on the host, ten times more slowly
                self.weights[stretch] = source.to(stored)
        for kept, given in self._kept_within(master, start):
            kept.copy_(given)

    def master(
        self,
        start: int = 0,
        stop: int | None = None,
        dtype: torch.dtype = torch.float32,
        device: torch.device | str = "cpu",
    ) -> Tensor:
        """A copy of these weights."""
        stop = len(self.weights) if stop is None else stop
        master = _empty(stop - start, dtype, torch.device(device))
        for stretch in self._chunks(start, master):
            part = master[stretch.start - start : stretch.stop - start]
            if self._has_remainder(stretch) and dtype == torch.float32 and part.is_cuda == self.on_gpu:
                join_master(self.weights[stretch], self.arrays["remainder"][stretch], out=part)
            else:
                part.copy_(self.exact_weights(stretch))
        for kept, wanted in self._kept_within(master, start):
            wanted.copy_(kept)
        return master

    def queued_master(self, start: int, stop: int, device: torch.device) -> Tensor:
        """One parameter's weights in fp32, for arithmetic on the device. The host does not wait for the copies."""
        if start == stop:
            return torch.empty(0, dtype=torch.float32, device=device)
        if start in self.frozen_in_fp32:
            return self.frozen_in_fp32[start].to(device, non_blocking=True)
        stretch = slice(start, stop)
        weights = self.weights[stretch].to(device, non_blocking=True)
        if not self._has_remainder(stretch):
            return weights.float()
        return join_master(weights, self.arrays["remainder"][stretch].to(device, non_blocking=True))

    def exact_weights(self, stretch: slice) -> Tensor:
        """The weights, on their own device: an fp32 copy if they have remainders, and otherwise the stored array."""
        weights = self.weights[stretch]
        return join_master(weights, self.arrays["remainder"][stretch]) if self._has_remainder(stretch) else weights

    def _kept_within(self, values: Tensor, start: int) -> Iterator[tuple[Tensor, Tensor]]:
        """Where these weights overlap `frozen_in_fp32`: each overlap as a view of the copy and as one of `values`."""
        for kept_start, kept in self.frozen_in_fp32.items():
            first, end = max(start, kept_start), min(start + len(values), kept_start + len(kept))
            if first < end:
                yield kept[first - kept_start : end - kept_start], values[first - start : end - start]

    def _has_remainder(self, stretch: slice) -> bool:
        return "remainder" in self.arrays and stretch.start < self.trained_size

    def _chunks(self, start: int, master: Tensor) -> Iterator[slice]:
        """For converting to or from `master`: slices that each hold only trained weights, or only frozen ones."""
        stop = start + len(master)
        most = CHUNK if self.on_gpu or self.on_disk or master.is_cuda else min(CHUNK, _HOST_CHUNK)
        yield from chunks(start, min(stop, self.trained_size), most)
        yield from chunks(max(start, self.trained_size), stop, most)


def _empty(size: int, dtype: torch.dtype, device: torch.device) -> Tensor:
    """A large array on the host gets huge pages, since taking small ones is slower than a disk."""
    if device.type == "cpu" and size >= _HOST_CHUNK:
        return allocate_host(size * dtype.itemsize, pinned=False, zero=lambda _: None).view(dtype)
    return torch.empty(size, dtype=dtype, device=device)


def _spread(arrays: list[Array], spaces: list[int], memory: Tensor) -> None:
    """Zero the arrays, so that all state of each part of the update lies on one NUMA node."""
    if not (nodes := numa.cores_by_node()):
        memory.zero_()
        return
    by_array = [
        space.split(int(array.bytes_per_parameter * UPDATE_CHUNK))
        for array, space in zip(arrays, memory.split(spaces), strict=True)
    ]
    zero_on_nodes(list(zip_longest(*by_array, fillvalue=memory[:0])), nodes)


def chunks(start: int, stop: int, most: int | None = None) -> Iterator[slice]:
    most = most or CHUNK
    return (slice(first, min(first + most, stop)) for first in range(start, stop, most))


States = dict[Unit, UnitState]  # of a model, in forward order


def largest_gradient(states: States) -> int:
    """The size of the largest gradient among the streamed units, in elements."""
    return max((state.trained_size for state in states.values() if not state.resident), default=0)


def within(array: Any, stretch: range) -> Any:
    """A view of those elements of the stretch that the array has. On disk, they must be all of them."""
    return array if stretch.start == 0 and stretch.stop >= len(array) else array[stretch.start : stretch.stop]


def weights_dtype(states: States) -> torch.dtype:
    return next(iter(states.values())).weights.dtype
