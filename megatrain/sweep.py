"""What happens around a sweep: every job is checked before the first starts, and a table follows the last."""

import sys
from pathlib import Path
from typing import Any

from hydra import compose
from hydra._internal.core_plugins.basic_sweeper import BasicSweeper
from hydra.core.global_hydra import GlobalHydra
from hydra.core.override_parser.overrides_parser import OverridesParser
from hydra.experimental.callback import Callback
from omegaconf import DictConfig

from megatrain.config import parse_config
from megatrain.errors import InputError
from megatrain.overrides import REFUSALS, explain

_POINTER = "*.record"


def note_record(hydra: Any, record: Path) -> None:
    """Leave a job's record where the end of the sweep finds it, even if the job ran on another machine."""
    (Path(hydra.sweep.dir) / _POINTER.replace("*", str(hydra.job.num))).write_text(str(record.resolve()))


class Sweep(Callback):
    def on_multirun_start(self, config: DictConfig, **_: Any) -> None:
        swept = [f"{key}={values}" for key, values in (config.hydra.sweeper.get("params") or {}).items()]
        try:
            parser = OverridesParser.create(config_loader=GlobalHydra.instance().config_loader())
            (jobs,) = BasicSweeper.split_arguments(parser.parse_overrides([*swept, *config.hydra.overrides.task]), None)
            for overrides in jobs:
                if parse_config(compose("config", list(overrides))).task not in ("train", "score"):
                    raise InputError("Only task=train and task=score can be swept. Leave out -m and experiment.")
        except REFUSALS as error:
            sys.exit(f"error: {explain(error)}")  # Hydra turns any other exception of a callback into a warning

    def on_multirun_end(self, config: DictConfig, **_: Any) -> None:
        from megatrain.report.report import print_comparison  # pandas is slow to import, and only needed now

        print_comparison([Path(pointer.read_text()) for pointer in Path(config.hydra.sweep.dir).glob(_POINTER)])
