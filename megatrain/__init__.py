"""Train a language model far larger than the GPU, with its state in host memory."""

from typing import TYPE_CHECKING, Any

from megatrain.batch import Batch
from megatrain.errors import DoesNotFit, InputError, MegaTrainError, Notice, SettingWarning, SpeedWarning, Unsupported
from megatrain.planning.plan import Plan
from megatrain.settings import Settings
from megatrain.system import StepResult

if TYPE_CHECKING:
    from megatrain.data.row_encoder import RowEncoder
    from megatrain.engine import Engine

__all__ = [
    "Batch",
    "DoesNotFit",
    "Engine",
    "InputError",
    "MegaTrainError",
    "Notice",
    "Plan",
    "RowEncoder",
    "SettingWarning",
    "Settings",
    "SpeedWarning",
    "StepResult",
    "Unsupported",
]


def __getattr__(name: str) -> Any:
    # PyTorch takes seconds to import, and the process that supervises a run never needs it.
    if name == "Engine":
        from megatrain.engine import Engine

        return Engine
    if name == "RowEncoder":
        from megatrain.data.row_encoder import RowEncoder

        return RowEncoder
    raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
