"""The arrays that hold a unit's state. Allocation, the update, the plan and checkpoints all read this description."""

from dataclasses import dataclass
from enum import Enum, auto
from functools import cached_property

ITEM_BYTES = {"fp32": 4, "bf16": 2, "int16": 2, "uint8": 1}


class Role(Enum):
    WEIGHTS = auto()  # what the passes compute with
    REMAINDER = auto()  # what bf16 weights lack of their fp32 masters
    OPTIMIZER = auto()  # the update rule's own
    GRADIENT = auto()


UPDATE_ONLY = (Role.REMAINDER, Role.OPTIMIZER)  # no pass reads them, so they are the first to go to disk
STREAMED = (Role.WEIGHTS, Role.GRADIENT)


@dataclass(frozen=True)
class Array:
    name: str
    dtype: str
    role: Role
    group: int = 1  # parameters that share one of its elements

    @property
    def bytes_per_parameter(self) -> float:
        return ITEM_BYTES[self.dtype] / self.group

    def stretch(self, start: int, stop: int) -> slice:
        """Its elements for the parameters from `start`, which begins a group, to `stop`."""
        return slice(start // self.group, -(-stop // self.group))


@dataclass(frozen=True)
class Layout:
    arrays: tuple[Array, ...]
    stochastic_rounding: bool = False  # the weights take only bf16 values, whichever type holds them
    stores_gradient: bool = True  # else a gradient exists only until its unit's update
    whole_tensors: bool = False  # the rule updates a tensor at a time on the compute device, which holds its statistics

    def with_role(self, *roles: Role) -> list[Array]:
        return [array for array in self.arrays if array.role in roles]

    @cached_property
    def dtype(self) -> str:
        """Of the arithmetic."""
        return self.with_role(Role.WEIGHTS)[0].dtype

    @cached_property
    def group(self) -> int:
        """An update starts at a multiple of this."""
        return max(array.group for array in self.arrays)

    @cached_property
    def update_only_bytes(self) -> float:
        """For a parameter, as are the next three."""
        return self.bytes_of(*UPDATE_ONLY)

    @cached_property
    def state_bytes(self) -> float:
        return self.bytes_of(Role.WEIGHTS) + self.update_only_bytes

    @cached_property
    def host_bytes(self) -> float:
        return self.state_bytes + self.stores_gradient * self.bytes_of(Role.GRADIENT)

    @property
    def checkpoint_bytes(self) -> float:
        return ITEM_BYTES["bf16" if self.stochastic_rounding else "fp32"] + self.bytes_of(Role.OPTIMIZER)

    def bytes_of(self, *roles: Role) -> float:
        return sum(array.bytes_per_parameter for array in self.with_role(*roles))
