"""The command line. Hydra ends here, where its configuration becomes dataclasses."""

import io
import os
import signal
import sys
import traceback
from contextlib import suppress
from functools import cache
from pathlib import Path

import hydra
from hydra.core.config_store import ConfigStore
from hydra.core.hydra_config import HydraConfig
from hydra.types import RunMode
from omegaconf import DictConfig, OmegaConf

from megatrain.cli.config_files import with_file_expanded
from megatrain.cli.key_help import describe_keys
from megatrain.cli.overrides import REFUSALS, explain, options
from megatrain.cli.resume_command import how_to_resume, job_command, typed_command
from megatrain.cli.sweep import AMONG_OTHERS, ONLY_FITTING, is_left_out, note_record, task_overrides, with_own_folders
from megatrain.config.parsing import hydra_schema, parse_config
from megatrain.config.schema import RECORDED_TASKS, Config
from megatrain.config.unread import replaced_by_path, unread_keys, unread_overrides
from megatrain.errors import InputError, MegaTrainError, first_line, require_choice
from megatrain.launch.crashes import log_traceback
from megatrain.launch.environment import describe_version, quiet_torchao
from megatrain.launch.launchers import export_submitit_ranks, launched_rank, with_launched_world
from megatrain.launch.supervisor import follow, supervise

_INTERRUPTED = 130
_PAPER = ("throughput", "host_memory", "ablation", "depth", "width", "long_context", "small_gpu", "accuracy")


@cache
def register_schema() -> None:
    schema = hydra_schema()
    schema.system.placement = "${if_set:${model.fold},host,auto}"
    ConfigStore.instance().store(name="schema", node=schema)
    OmegaConf.register_new_resolver("lookup", lambda key, table, default: table.get(key, default), replace=True)
    OmegaConf.register_new_resolver("if_set", lambda key, then, other: other if key is None else then, replace=True)
    OmegaConf.register_new_resolver("key_help", describe_keys, replace=True)


def main() -> None:
    if "--version" in sys.argv[1:]:  # Hydra would print its own version
        print(describe_version())
        return
    quiet_torchao()
    register_schema()
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="backslashreplace")  # a row that the terminal cannot show must not end the run
    os.environ["HYDRA_FULL_ERROR"] = "1"  # Hydra then raises its errors, so that `explain` can word them
    signal.signal(signal.SIGTERM, signal.default_int_handler)
    visible_gpus, typed = os.environ.get("CUDA_VISIBLE_DEVICES"), typed_command()

    def job(composed: DictConfig) -> None:
        _job(composed, visible_gpus, typed)

    start = hydra.main(config_path="pkg://megatrain.conf", config_name="config", version_base="1.3")(job)
    try:
        for arguments in _one_experiment_at_a_time(with_file_expanded(sys.argv[1:])):
            sys.argv[1:] = arguments
            start()
    except KeyboardInterrupt:
        sys.exit(_INTERRUPTED)
    except REFUSALS as error:
        sys.exit(f"error: {explain(error)}")


def _one_experiment_at_a_time(arguments: list[str]) -> list[list[str]]:
    """Given several experiments at once, Hydra would drop the sweep that each of them defines."""
    for index, argument in enumerate(arguments):
        names = argument.removeprefix("experiment=").split(",")
        if argument.startswith("experiment=") and (len(names) > 1 or names == ["paper"]):
            for name in names:
                require_choice("experiment", name, options("experiment"))
            chosen = [[f"experiment={name}"] for name in names if name != "paper"]
            chosen += [[f"experiment={name}", ONLY_FITTING] for name in _PAPER if "paper" in names]
            report = ["task=report", *(other for other in arguments if other.lstrip("+").startswith("results_dir="))]
            sweeps = [[*arguments[:index], *each, AMONG_OTHERS, *arguments[index + 1 :]] for each in chosen]
            return [*sweeps, report] if "paper" in names else sweeps
    return [arguments]


def _job(composed: DictConfig, visible_gpus: str | None, typed: list[str]) -> None:
    register_schema()  # a launcher may have started this job in a new process
    if os.environ.get("SUBMITIT_EXECUTOR") == "local":  # it hides every GPU from its jobs
        os.environ.pop("CUDA_VISIBLE_DEVICES", None)
        if visible_gpus is not None:
            os.environ["CUDA_VISIBLE_DEVICES"] = visible_gpus
    settings = HydraConfig.get()
    in_sweep = settings.mode == RunMode.MULTIRUN
    try:
        config = parse_config(composed)
        if config.measure.repeats > 1 and not in_sweep:
            raise InputError("measure.repeats is for a sweep. Add -m.")
        if in_sweep and is_left_out(settings):
            return
        export_submitit_ranks()
        if config.task != "plan":
            config = with_launched_world(config)
        overrides = task_overrides(settings)
        unread = [] if in_sweep else unread_overrides(overrides, [config.system.name])
        for notice in [*unread, *replaced_by_path(overrides, config), *unread_keys(config, overrides)]:
            print(f"warning: {notice}", file=sys.stderr)
        if config.task not in RECORDED_TASKS:
            _do_task(config)
            return
        config = with_own_folders(config, settings) if in_sweep else config
        if launched_rank():
            if follow(config) != "ok" and not in_sweep:
                sys.exit(1)
            return
        status, record, checkpoints = supervise(config, in_sweep)
    except MegaTrainError as error:
        sys.exit(f"error: {error}")
    except REFUSALS:
        raise
    except Exception as error:
        where = log_traceback(composed.results_dir, traceback.format_exc())
        sys.exit(f"error: {type(error).__name__}: {first_line(error)[:300]}\n{where}")
    if checkpoints and status in ("interrupted", "killed", "timeout"):
        with suppress(OSError):  # the terminal may be gone
            print(how_to_resume(job_command(typed, overrides, config) if in_sweep else typed, checkpoints), flush=True)
    if status == "interrupted":
        raise KeyboardInterrupt
    if in_sweep:
        note_record(settings, record)
    elif status != "ok":
        sys.exit(1)


def _do_task(config: Config) -> None:
    """The imports are local because PyTorch and pandas load slowly, and supervising a run needs neither."""
    if config.task == "report":
        from megatrain.bench.report.report import write_report

        write_report(Path(config.results_dir).expanduser())
    elif config.task == "plan":
        from megatrain.bench.forecasts.table import print_plan

        print_plan(config)
    elif config.task == "export":
        from megatrain.training.exporting import export_checkpoint

        export_checkpoint(config)
    else:
        from megatrain.training.write_rows import write_rows

        write_rows(config)
