"""The objectives, one to a file, and the way from `train.loss` to one. They import only from `megatrain` itself."""

from megatrain.errors import InputError
from megatrain.training.objective import Objective
from megatrain.training.objectives.distil import Distillation
from megatrain.training.objectives.dpo import Preferences
from megatrain.training.objectives.grpo import GroupRelative
from megatrain.training.objectives.sft import Supervised
from megatrain.training.user_files import load_named

BUILT_IN: dict[str, type[Objective]] = {
    "sft": Supervised,
    "dpo": Preferences,
    "grpo": GroupRelative,
    "distil": Distillation,
}


def find_objective(loss: str) -> type[Objective]:
    """`loss` is a built-in name, or FILE.py:NAME."""
    if loss in BUILT_IN:
        return BUILT_IN[loss]
    found, (file, _, name) = load_named(loss, "train.loss"), loss.rpartition(":")
    if not (isinstance(found, type) and issubclass(found, Objective)):
        raise InputError(f"{name} in {file} must be a subclass of megatrain.Objective.")
    if found.loss is Objective.loss and (found.step is Objective.step or found.evaluate is Objective.evaluate):
        raise InputError(f"{name} in {file} must define loss, or else both step and evaluate.")
    return found
