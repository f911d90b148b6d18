"""Words Hydra's refusals of a command line as one short sentence."""

import difflib
import re

from hydra.errors import HydraException, MissingConfigException, OverrideParseException
from omegaconf.errors import OmegaConfBaseException

from megatrain.config import Config, dotted
from megatrain.errors import MegaTrainError, first_line

REFUSALS = (HydraException, OmegaConfBaseException, MegaTrainError, OSError)


def explain(error: Exception) -> str:
    if isinstance(error, MissingConfigException) and "submitit" in str(error.missing_cfg_file):
        return 'The submitit launcher is not installed. Install the extra: pip install ".[slurm]"'
    if isinstance(error, MissingConfigException) and error.options:
        group, _, option = str(error.missing_cfg_file).rpartition("/")
        return f"There is no {group} {option!r}. Choose from {', '.join(error.options)}."
    if isinstance(error, OverrideParseException):
        return f"Cannot read {error.override}. Write key=value, and quote a value that has special characters in it."
    if unknown := re.match(r"Could not override '([^']+)'", str(error)):
        keys = list(dotted(Config()))
        by_last_part = [key for key in keys if key.endswith(f".{unknown[1]}")]
        close = by_last_part or difflib.get_close_matches(unknown[1], keys, n=1)
        return f"There is no setting {unknown[1]}. " + (f"Did you mean {close[0]}?" if close else "--help lists them.")
    if isinstance(error, MegaTrainError):
        return str(error)
    cause = error.__cause__ or error.__context__
    return first_line(error) + (f": {first_line(cause)}" if isinstance(cause, OmegaConfBaseException) else "")
