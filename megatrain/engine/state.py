"""The training state of one unit: master weights, Adam's moments and the gradient.

Under bf16 an fp32 master is stored as its rounded bf16 value and a signed 16-bit remainder. That loses nothing, and
the half that the GPU needs is ready to upload.
"""

import copy
from typing import Any

import torch
from numpy.typing import NDArray
from torch import Tensor

from megatrain.engine.host_memory import allocate_host

CHUNK = 2**24  # elements converted at once, which bounds the temporary memory
# Between a unit's arrays. At offsets that differ by a large power of two, the update's streams evict each other.
_GAP_BYTES = 131 * 256


def split_master(master: Tensor) -> tuple[Tensor, Tensor]:
    """Ties round away from zero. Rounding them to even could not be undone from a 16-bit remainder."""
    # Adding to some NaN patterns would carry into the sign and make a zero.
    bits = torch.where(master.isnan(), torch.nan, master).view(torch.int32)
    return ((bits + 0x8000) >> 16).to(torch.int16).view(torch.bfloat16), bits.to(torch.int16)


def join_master(weights: Tensor, remainder: Tensor) -> Tensor:
    return ((weights.view(torch.int16).to(torch.int32) << 16) + remainder).view(torch.float32)


class UnitState:
    """A resident unit lives on the compute device. Any other lives on the host, and is streamed.

    A `rounded` unit has no master: its weights take only bf16 values, whichever `dtype` holds them.
    """

    def __init__(
        self, size: int, dtype: torch.dtype, device: torch.device, resident: bool, rounded: bool = False
    ) -> None:
        self.resident = resident
        self.rounded = rounded
        is_split = dtype == torch.bfloat16 and not rounded
        kinds = {"mean": torch.float32, "variance": torch.float32, "weights": dtype}
        kinds |= {"remainder": torch.int16} if is_split else {}
        # A resident gradient exists only from its backward pass to its update, in memory that activations have left.
        kinds |= {} if resident else {"gradient": dtype}
        lengths = [kind.itemsize * size + _GAP_BYTES for kind in kinds.values()]
        if resident:
            memory = torch.zeros(sum(lengths), dtype=torch.uint8, device=device)
        else:
            memory = allocate_host(sum(lengths), pinned=device.type == "cuda")
        parts = zip(kinds.items(), memory.split(lengths), strict=True)
        arrays = {name: part[:-_GAP_BYTES].view(kind) for (name, kind), part in parts}
        self.mean, self.variance, self.weights = arrays["mean"], arrays["variance"], arrays["weights"]
        self.remainder, self.gradient = arrays.get("remainder"), arrays.get("gradient")
        self._numpy = None if resident else (self.gradient, self._make_numpy())

    def empty_copy(self, device: torch.device) -> "UnitState":
        """Resident, and not yet filled. Its arrays are allocated one by one, to fit the gaps that activations leave."""
        twin = copy.copy(self)
        for name, array in vars(self).items():
            if isinstance(array, Tensor):
                setattr(twin, name, torch.empty_like(array, device=device))
        twin.resident, twin._numpy = True, None
        return twin

    def update_arrays(self) -> list[Tensor]:
        """Those that only the update reads."""
        return [array for array in (self.remainder, self.mean, self.variance) if array is not None]

    def as_numpy(self) -> list[NDArray[Any]]:
        """Weights, remainder (or else the weights again), gradient, mean and variance, with bf16 seen as int16.

        They are kept while the gradient is the same tensor, since each PyTorch call makes a thread queue for the GIL.
        """
        return self._numpy[1] if self._numpy and self._numpy[0] is self.gradient else self._make_numpy()

    def set_master(self, master: Tensor) -> None:
        if self.remainder is None:
            for source, weights in zip(master.split(CHUNK), self.weights.split(CHUNK), strict=True):
                weights.copy_(source.bfloat16() if self.rounded else source)
            return
        parts = (tensor.split(CHUNK) for tensor in (master, self.weights, self.remainder))
        for source, weights, remainder in zip(*parts, strict=True):
            high, low = split_master(source)
            weights.copy_(high)
            remainder.copy_(low)

    def master(self) -> Tensor:
        """A copy of the fp32 weights on the CPU."""
        master = torch.empty(len(self.weights), dtype=torch.float32)
        if self.remainder is None:
            return master.copy_(self.weights)
        parts = (tensor.split(CHUNK) for tensor in (master, self.weights, self.remainder))
        for target, weights, remainder in zip(*parts, strict=True):
            target.copy_(join_master(weights, remainder))
        return master

    def _make_numpy(self) -> list[NDArray[Any]]:
        assert self.gradient is not None
        remainder = self.weights if self.remainder is None else self.remainder
        arrays = (self.weights, remainder, self.gradient, self.mean, self.variance)
        return [(array.view(torch.int16) if array.dtype == torch.bfloat16 else array).numpy() for array in arrays]
