"""The arrays that hold a unit's state. Allocation, the update, the plan and checkpoints all read this description."""

from dataclasses import dataclass
from enum import Enum, auto
from functools import cached_property

ITEM_BYTES = {"fp32": 4, "bf16": 2, "int16": 2, "uint8": 1}


class Role(Enum):
    WEIGHTS = auto()  # what the passes compute with
    REMAINDER = auto()  # the low 16 bits of the fp32 masters, which bf16 weights lack
    OPTIMIZER = auto()  # the update rule's state, such as Adam's moments
    GRADIENT = auto()


UPDATE_ONLY = (Role.REMAINDER, Role.OPTIMIZER)  # no pass reads them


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
        """The elements that belong to parameters `start` to `stop`. A group must begin at `start`."""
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
        """The type that the passes compute in."""
        return self.with_role(Role.WEIGHTS)[0].dtype

    @cached_property
    def group(self) -> int:
        """An update must start at a multiple of this many parameters."""
        return max(array.group for array in self.arrays)

    @cached_property
    def update_only_bytes(self) -> float:
        """The bytes per parameter that only the update reads."""
        return self.bytes_of(*UPDATE_ONLY)

    @cached_property
    def state_bytes(self) -> float:
        """The bytes per parameter of all arrays but the gradient."""
        return self.bytes_of(Role.WEIGHTS) + self.update_only_bytes

    @cached_property
    def host_bytes(self) -> float:
        """The bytes per parameter that a streamed unit takes on the host."""
        return self.state_bytes + (self.bytes_of(Role.GRADIENT) if self.stores_gradient else 0)

    @property
    def checkpoint_bytes(self) -> float:
        """The bytes per parameter in a checkpoint."""
        return ITEM_BYTES["bf16" if self.stochastic_rounding else "fp32"] + self.bytes_of(Role.OPTIMIZER)

    def bytes_of(self, *roles: Role) -> float:
        return sum(array.bytes_per_parameter for array in self.with_role(*roles))
