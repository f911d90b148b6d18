"""What happens around a sweep: every job is checked and given its own folders, and a table follows the last."""

import hashlib
import json
import os
import re
import sys
from collections import Counter
from collections.abc import Iterable
from pathlib import Path
from typing import Any

from hydra import compose
from hydra._internal.core_plugins.basic_sweeper import BasicSweeper
from hydra.core.global_hydra import GlobalHydra
from hydra.core.override_parser.overrides_parser import OverridesParser
from hydra.experimental.callback import Callback
from omegaconf import DictConfig, OmegaConf

from megatrain.cli.overrides import REFUSALS, explain
from megatrain.cli.sweep_preview import preview
from megatrain.config.parsing import parse_config
from megatrain.config.schema import RECORDED_TASKS, Config, dotted, with_values
from megatrain.config.unread import replaced_by_path, unread_overrides
from megatrain.errors import InputError
from megatrain.launch.launchers import launched_rank
from megatrain.saving.folders import writable

AMONG_OTHERS = "+hydra.callbacks.sweep.among_others=true"
ONLY_FITTING = "+hydra.callbacks.sweep.only_fitting=true"

_POINTER = "*.record"
_SHARED = "shared.json"
_OWN_FOLDERS = ("checkpoint.dir", "export_dir", "metrics_dir")


def task_overrides(hydra: Any) -> list[str]:
    """The job's overrides as they were typed, with their interpolations unresolved."""
    typed = OmegaConf.to_container(hydra.overrides.task, resolve=False)
    assert isinstance(typed, list)
    return typed


def note_record(hydra: Any, record: Path) -> None:
    """Leave a job's record where the end of the sweep finds it, even if the job ran on another machine."""
    (Path(hydra.sweep.dir) / _POINTER.replace("*", str(hydra.job.num))).write_text(str(record.resolve()))


def is_left_out(hydra: Any) -> bool:
    return hydra.job.num in json.loads((Path(hydra.sweep.dir) / _SHARED).read_text())["left_out"]


def with_own_folders(config: Config, hydra: Any) -> Config:
    """A folder that other jobs of the sweep were given too gets a subfolder, named after this job's settings."""
    sweep = json.loads((Path(hydra.sweep.dir) / _SHARED).read_text())
    name = _job_name(task_overrides(hydra), sweep["varied"])
    for key, folder in _folders(config).items():
        if [key, folder] in sweep["folders"]:
            config = with_values(config, {key: str(Path(folder) / name)})
            print(f"This job has {key}={Path(folder) / name}", flush=True)
    return config


def _folders(config: Config) -> dict[str, str]:
    values = dotted(config)
    return {key: os.path.normpath(values[key]) for key in _OWN_FOLDERS if values[key]}


def _values(overrides: Iterable[str]) -> dict[str, str]:
    """The last override of a key counts."""
    return {key.lstrip("+"): value for key, _, value in (override.partition("=") for override in overrides)}


def _job_name(overrides: Iterable[str], varied: list[str]) -> str:
    """A name that ignores the jobs' order and number, so that a longer sweep resumes a shorter one."""
    values = _values(overrides)
    name = ",".join(f"{key}={values.get(key)}" for key in varied)
    plain = re.sub(r"[^\w.,=+-]", "_", name)[:150]
    return plain if plain == name else f"{plain}-{hashlib.sha256(name.encode()).hexdigest()[:8]}"


class Sweep(Callback):
    def __init__(self, among_others: bool = False, only_fitting: bool = False) -> None:
        self._only_fitting = only_fitting
        self._among_others = among_others  # whether the command runs other experiments too

    def on_multirun_start(self, config: DictConfig, **_: Any) -> None:
        if launched_rank() is not None:
            sys.exit("error: torchrun starts one run. A sweep takes parallel.ranks, or hydra/launcher=slurm.")
        try:
            swept = [f"{key}={values}" for key, values in (config.hydra.sweeper.get("params") or {}).items()]
            parser = OverridesParser.create(config_loader=GlobalHydra.instance().config_loader())
            (jobs,) = BasicSweeper.split_arguments(
                parser.parse_overrides([*swept, *task_overrides(config.hydra)]), None
            )
            if not jobs:
                raise InputError("The sweep has no jobs. measure.repeats must be at least 1.")
            configs = [parse_config(compose("config", list(overrides))) for overrides in jobs]
            if any(each.task not in RECORDED_TASKS for each in configs):
                raise InputError("Only task=train, score and generate can be swept. Leave out -m and experiment.")
            if len(paths := [each.rows_path for each in configs if each.rows_path]) > len(set(paths)):
                raise InputError("The jobs would overwrite each other's rows_path. Without it, each gets a file.")
            for overrides, each in zip(jobs, configs, strict=True):
                replaced_by_path(overrides, each)
            for notice in unread_overrides(task_overrides(config.hydra), {each.system.name for each in configs}):
                print(f"warning: {notice}", file=sys.stderr)
            folder = writable(config.hydra.sweep.dir, f"results_dir={configs[0].results_dir}")
            shared = self._shared(jobs, configs)
            names = [
                " ".join(f"{key}={_values(job)[key]}" for key in shared["varied"] if key != "experiment")
                for job in jobs
            ]
            runs_here = "slurm" not in config.hydra.launcher._target_.lower()
            shared["left_out"] = preview(names, configs, runs_here, self._only_fitting)
            (folder / _SHARED).write_text(json.dumps(shared))
        except REFUSALS as error:
            sys.exit(f"error: {explain(error)}")  # Hydra turns any other exception of a callback into a warning

    def _shared(self, jobs: list[list[str]], configs: list[Config]) -> dict[str, Any]:
        """The keys that tell the jobs apart, and the folders that several of them were given."""
        values = [_values(overrides) for overrides in jobs]
        varied = {key for key in values[0] if len({each.get(key) for each in values}) > 1}
        counts = Counter(item for config in configs for item in _folders(config).items())
        folders = [item for item, count in counts.items() if count > 1 or self._among_others]
        if folders and len({tuple(each.items()) for each in values}) < len(jobs):
            raise InputError(f"Two jobs of the sweep have the same settings, and would share {folders[0][0]}.")
        return {"varied": sorted(varied | ({"experiment"} if self._among_others else set())), "folders": folders}

    def on_multirun_end(self, config: DictConfig, **_: Any) -> None:
        from megatrain.bench.report.report import print_comparison  # pandas is slow to import, and only needed now

        print_comparison([Path(pointer.read_text()) for pointer in Path(config.hydra.sweep.dir).glob(_POINTER)])
