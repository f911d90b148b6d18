"""Runs the real command line, and the same run inside the test's process."""

import copy
import io
import json
import os
import re
import signal
import subprocess
import sys
import tempfile
import time
from contextlib import chdir, redirect_stdout
from dataclasses import asdict, replace
from functools import cache
from pathlib import Path
from unittest.mock import patch

from hydra import compose, initialize_config_module
from hydra._internal.config_loader_impl import ConfigLoaderImpl
from hydra.core.override_parser.overrides_parser import OverridesParser
from hydra.plugins.sweeper import Sweeper

from megatrain.cli import main as cli
from megatrain.config.parsing import parse_config
from megatrain.launch import child, process, supervisor
from megatrain.launch.record import Record

ROOT = Path(__file__).parents[1]
QUICK = ("train.steps=3", "train.batch_size=4", "train.seq_len=32")
_GROUPS = {folder.name for folder in (ROOT / "conf").iterdir() if folder.is_dir()}


def command(*overrides):
    return [sys.executable, str(ROOT / "run.py"), *overrides]


def run_command(folder, *overrides):
    return subprocess.run(command(*overrides), cwd=folder, capture_output=True, text=True, timeout=900, check=False)


def command_in_process(folder, *overrides, exit_code=None):
    """What the command prints, without the seconds that each process spends on imports. A refusal is a SystemExit."""
    with (
        chdir(folder),
        redirect_stdout(io.StringIO()) as printed,
        patch.dict(os.environ),
        patch.object(sys, "argv", ["run.py", *overrides]),
        patch.object(supervisor, "reports", _reports_in_process),
        patch.object(Sweeper, "validate_batch_is_legal"),  # it composes every job, as our own check has just done
    ):
        on_termination = signal.getsignal(signal.SIGTERM)
        try:
            cli.main()
            assert exit_code is None
        except SystemExit as ending:
            if exit_code is None or ending.code != exit_code:
                raise
        finally:
            signal.signal(signal.SIGTERM, on_termination)
    return printed.getvalue()


def _reports_in_process(config, scratch, limits, stop):
    if config.system.name not in ("megatrain", "native"):  # the others join a process group for good
        yield from process.reports(config, scratch, limits, stop)
        return
    lines = []
    child.run(config, lambda **fields: lines.append(json.dumps(fields)), Path(scratch), limits)
    yield from map(json.loads, lines)


def assert_compared(printed):
    """The report withholds a ratio if another test took the runs' cores, and says so."""
    assert "Speed-up" in printed or "lacked their cores" in printed


def wait_for(find):
    for _ in range(3000):
        if found := find():
            return found
        time.sleep(0.1)
    raise AssertionError("it never happened")


def read_records(folder):
    def refuse(constant):
        raise AssertionError(f"{constant} is not JSON")

    files = sorted(folder.glob("results/records/*.json"), key=lambda file: file.stat().st_mtime)
    return [json.loads(file.read_text(), parse_constant=refuse) for file in files]


@cache
def _with_groups(*choices):
    cli.register_schema()
    with initialize_config_module("megatrain.conf", version_base="1.3"):
        return compose("config", list(choices))


def composed(*overrides):
    """Reading the files takes longer than most runs do. So it is done once, and only Hydra's last step is repeated."""
    choices = [each for each in overrides if re.match(rf"[+~]*(hydra\b|({'|'.join(_GROUPS)})(=|$))", each)]
    values = OverridesParser.create().parse_overrides([each for each in overrides if each not in choices])
    config = copy.deepcopy(_with_groups(*choices))
    ConfigLoaderImpl._apply_overrides_to_config(values, config)
    return parse_config(config)


def run_in_process(*overrides):
    """Saves the seconds that a child process spends on imports. The record also has `warnings` and shown `lines`."""
    with tempfile.TemporaryDirectory() as scratch:
        config = composed(f"results_dir={scratch}", *overrides)
        record = Record(config=asdict(config), environment={}, machine_id="")
        record.warnings, record.lines = [], []

        def report(**fields):
            record.update(fields)
            record.warnings += [fields["warning"]] if "warning" in fields else []
            record.lines += [fields["said"]] if "said" in fields else []

        child.run(config, report, Path(scratch))
        if config.scores_export and record.status == "ok":
            child.run(replace(config, task="score"), report, Path(scratch))
    return record


def write_rows(path, rows):
    path.write_text("".join(json.dumps(row) + "\n" for row in rows))
    return str(path)
