"""Words Hydra's refusals of a command line as one short sentence."""

import re
from importlib.resources import files

from hydra.errors import HydraException, MissingConfigException, OverrideParseException
from omegaconf.errors import OmegaConfBaseException

from megatrain.config.schema import unknown_key
from megatrain.errors import MegaTrainError, first_line

REFUSALS = (HydraException, OmegaConfBaseException, MegaTrainError, OSError)
GROUPS = ("experiment", "system", "model", "ablation", "recipe", "card")


def options(group: str) -> list[str]:
    return sorted(file.name.removesuffix(".yaml") for file in files("megatrain.conf").joinpath(group).iterdir())


def explain(error: Exception) -> str:
    if isinstance(error, MissingConfigException) and "submitit" in str(error.missing_cfg_file):
        return 'The submitit launcher is not installed. Install the extra: pip install ".[slurm]"'
    if isinstance(error, MissingConfigException) and error.options:
        group, _, option = str(error.missing_cfg_file).rpartition("/")
        return f"There is no {group} {option!r}. Choose from {', '.join(error.options)}."
    if isinstance(error, OverrideParseException):
        return f"Cannot read {error.override}. Write key=value, and quote a value that has special characters in it."
    if unknown := re.match(r"Could not override '([^']+)'", str(error)):
        return unknown_key(unknown[1])
    if isinstance(error, MegaTrainError):
        return str(error)
    cause = error.__cause__ or error.__context__
    return first_line(error) + (f": {first_line(cause)}" if isinstance(cause, OmegaConfBaseException) else "")
