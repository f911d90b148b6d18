"""What the optimizers' kernels are given: a unit's flat arrays, and the numbers of one step."""

from typing import Any, NamedTuple, Protocol

import numpy as np
from numpy.typing import NDArray
from torch import Tensor

Rows = NDArray[np.bool_]  # (rows,): true for each row to update


class Step(NamedTuple):
    """The numbers of one update that are the same for a whole stretch of parameters."""

    number: int  # counted from 1
    lr: float
    weight_decay: float
    gradient_scale: float  # from clipping
    noise_seed: int  # for stochastic rounding, which depends only on this seed and on a parameter's index


class WeightFormat(Protocol):
    @property
    def dtype(self) -> str:
        """The type of the weights and gradients: "fp32" or "bf16"."""

    @property
    def stochastic_rounding(self) -> bool:
        """Whether updated weights are rounded to bf16 at random, and have no fp32 master."""


class FlatState(Protocol):
    """The part of `UnitState` that a kernel uses. Every array has one dimension."""

    @property
    def layout(self) -> WeightFormat: ...

    @property
    def arrays(self) -> dict[str, Any]: ...

    @property
    def weights(self) -> Any: ...

    @property
    def gradient(self) -> Any: ...

    def as_numpy(self) -> dict[str, NDArray[Any]]: ...

    def exact_weights(self, stretch: slice) -> Tensor: ...

    def set_master(self, master: Tensor, start: int = 0) -> None: ...
