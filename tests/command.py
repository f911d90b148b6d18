"""Runs the real command line, and the same run inside the test's process."""

import json
import subprocess
import sys
import tempfile
from dataclasses import asdict, replace
from pathlib import Path

from hydra import compose, initialize_config_module

from megatrain import cli
from megatrain.bench import child
from megatrain.bench.record import Record
from megatrain.config import parse_config

ROOT = Path(__file__).parents[1]
QUICK = ("train.steps=3", "train.batch_size=4", "train.seq_len=32")


def command(*overrides):
    return [sys.executable, str(ROOT / "run.py"), *overrides]


def run_command(folder, *overrides):
    return subprocess.run(command(*overrides), cwd=folder, capture_output=True, text=True, timeout=900, check=False)


def read_records(folder):
    def refuse(constant):
        raise AssertionError(f"{constant} is not JSON")

    files = sorted(folder.glob("results/records/*.json"), key=lambda file: file.stat().st_mtime)
    return [json.loads(file.read_text(), parse_constant=refuse) for file in files]


def composed(*overrides):
    cli.register_schema()
    with initialize_config_module("megatrain.conf", version_base="1.3"):
        return parse_config(compose("config", list(overrides)))


def run_in_process(*overrides):
    """Saves the seconds that a child process spends on imports."""
    config = composed(*overrides)
    record = Record(config=asdict(config), environment={}, machine_id="")
    with tempfile.TemporaryDirectory() as scratch:
        child.run(config, lambda **fields: record.update(fields), Path(scratch))
        if config.task == "train" and config.measure.exact_match and record.status == "ok":
            child.run(replace(config, task="score"), lambda **fields: record.update(fields), Path(scratch))
    return record


def write_rows(path, rows):
    path.write_text("".join(json.dumps(row) + "\n" for row in rows))
    return str(path)
