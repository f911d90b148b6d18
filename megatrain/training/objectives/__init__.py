"""The objectives, one to a file, and the way from `train.loss` to one. They import only from `megatrain` itself."""

import importlib.util
import sys
import traceback
from functools import cache
from pathlib import Path
from types import ModuleType

from megatrain.errors import InputError, first_line
from megatrain.training.objective import Objective
from megatrain.training.objectives.dpo import Preferences
from megatrain.training.objectives.sft import Supervised

BUILT_IN: dict[str, type[Objective]] = {"sft": Supervised, "dpo": Preferences}


def find_objective(loss: str) -> type[Objective]:
    """`loss` is a built-in name, or FILE.py:NAME."""
    if loss in BUILT_IN:
        return BUILT_IN[loss]
    file, _, name = loss.rpartition(":")
    path = Path(file).expanduser().resolve()
    if not path.is_file():
        raise InputError(f"train.loss names the file {file}, which does not exist.")
    found = getattr(_module(path, path.stat().st_mtime_ns), name, None)
    if found is None:
        raise InputError(f"train.loss names {name}, which {file} does not define.")
    if not (isinstance(found, type) and issubclass(found, Objective)):
        raise InputError(f"{name} in {file} must be a subclass of megatrain.Objective.")
    if found.loss is Objective.loss and (found.step is Objective.step or found.evaluate is Objective.evaluate):
        raise InputError(f"{name} in {file} must define loss, or else both step and evaluate.")
    return found


@cache
def _module(path: Path, changed_ns: int) -> ModuleType:
    """Runs the file once for each version of it."""
    name = f"_megatrain_objective_{path.stem}"  # so that it hides no installed module
    spec = importlib.util.spec_from_file_location(name, path)
    assert spec and spec.loader
    sys.modules[name] = module = importlib.util.module_from_spec(spec)  # a dataclass looks its module up there
    try:
        spec.loader.exec_module(module)
    except (Exception, SystemExit) as error:
        lines = [frame.lineno for frame in traceback.extract_tb(error.__traceback__) if frame.filename == str(path)]
        place = f"{path.name}, line {lines[-1]}" if lines else path.name
        raise InputError(f"Cannot load train.loss from {place}: {type(error).__name__}: {first_line(error)}") from error
    return module
