"""The command line. Hydra ends here, where its configuration becomes dataclasses."""

import difflib
import os
import re
import signal
import sys
from dataclasses import asdict
from typing import NoReturn

import hydra
from hydra.core.config_store import ConfigStore
from hydra.core.hydra_config import HydraConfig
from hydra.errors import HydraException, MissingConfigException, OverrideParseException
from hydra.types import RunMode
from omegaconf import DictConfig
from omegaconf.errors import OmegaConfBaseException

from megatrain.bench.supervisor import supervise
from megatrain.config import Config, parse_config
from megatrain.errors import MegaTrainError, first_line

_INTERRUPTED = 130


def register_schema() -> None:
    ConfigStore.instance().store(name="schema", node=Config)


def main() -> None:
    register_schema()
    os.environ["HYDRA_FULL_ERROR"] = "1"  # Hydra then raises its errors, and they are worded below
    signal.signal(signal.SIGTERM, signal.default_int_handler)
    try:
        hydra.main(config_path="pkg://megatrain.conf", config_name="config", version_base="1.3")(_job)()
    except KeyboardInterrupt:
        sys.exit(_INTERRUPTED)
    except (HydraException, OmegaConfBaseException) as error:
        _fail(_explain(error))
    except OSError as error:
        _fail(str(error))


def _job(composed: DictConfig) -> None:
    try:
        record = supervise(parse_config(composed))
    except MegaTrainError as error:
        _fail(str(error))
    if record.status == "interrupted":
        raise KeyboardInterrupt
    if record.status != "ok" and HydraConfig.get().mode != RunMode.MULTIRUN:
        sys.exit(1)


def _explain(error: Exception) -> str:
    if isinstance(error, MissingConfigException) and error.options:
        group, _, option = str(error.missing_cfg_file).rpartition("/")
        return f"There is no {group} {option!r}. Choose from {', '.join(error.options)}."
    if unknown := re.match(r"Could not override '([^']+)'", str(error)):
        values = asdict(Config())
        keys = [
            *values,
            *(f"{group}.{key}" for group in values if type(values[group]) is dict for key in values[group]),
        ]
        by_last_part = [key for key in keys if key.endswith(f".{unknown[1]}")]
        close = by_last_part or difflib.get_close_matches(unknown[1], keys, n=1)
        return f"There is no setting {unknown[1]}. " + (f"Did you mean {close[0]}?" if close else "--help lists them.")
    if isinstance(error, OverrideParseException):
        return f"Cannot read {error.override}. Write key=value, and quote a value that has special characters in it."
    cause = error.__cause__ or error.__context__
    return first_line(error) + (f": {first_line(cause)}" if isinstance(cause, OmegaConfBaseException) else "")


def _fail(message: str) -> NoReturn:
    sys.exit(f"error: {message}")
