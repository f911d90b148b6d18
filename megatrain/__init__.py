"""Train a language model far larger than the GPU, with its state in host memory."""

import importlib
from typing import TYPE_CHECKING, Any

from megatrain.batch import Batch, Image
from megatrain.errors import DoesNotFit, InputError, MegaTrainError, Notice, SettingWarning, SpeedWarning, Unsupported
from megatrain.planning.plan import Plan
from megatrain.settings import Settings
from megatrain.system import KL, Reply, StepResult

if TYPE_CHECKING:
    from megatrain.data.row_encoder import RowEncoder
    from megatrain.data.rows import Taken
    from megatrain.engine import Engine
    from megatrain.training.objective import Objective, RunContext
    from megatrain.training.samples import Samples

__all__ = [
    "KL",
    "Batch",
    "DoesNotFit",
    "Engine",
    "Image",
    "InputError",
    "MegaTrainError",
    "Notice",
    "Objective",
    "Plan",
    "Reply",
    "RowEncoder",
    "RunContext",
    "Samples",
    "SettingWarning",
    "Settings",
    "SpeedWarning",
    "StepResult",
    "Taken",
    "Unsupported",
]

# These are imported on first use, since PyTorch takes seconds to import and a run's supervisor never needs it.
_MODULE_OF = {
    "Engine": "engine",
    "Objective": "training.objective",
    "RowEncoder": "data.row_encoder",
    "RunContext": "training.objective",
    "Samples": "training.samples",
    "Taken": "data.rows",
}


def __getattr__(name: str) -> Any:
    if name in _MODULE_OF:
        return getattr(importlib.import_module(f"megatrain.{_MODULE_OF[name]}"), name)
    raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
