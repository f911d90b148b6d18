"""What a sweep says before it starts: what it will run, what it will skip and why, and about how long it will take."""

import json
import subprocess
import sys
from dataclasses import asdict
from pathlib import Path
from typing import Any

from megatrain.config.schema import Config
from megatrain.launch.children import python_environment
from megatrain.launch.requests import find_result, request_id

_UNKNOWN: dict[str, Any] = {"obstacle": None, "seconds": None}


def preview(names: list[str], configs: list[Config], runs_here: bool, only_fitting: bool) -> list[int]:
    """Returns the numbers of the jobs to leave out. Without `only_fitting`, a job that should fail is tried."""
    lines, left_out, seconds = [], [], list[float | None]()
    for number, (name, config, found) in enumerate(zip(names, configs, _forecasts(configs, runs_here), strict=True)):
        if config.skip_done and find_result(Path(config.results_dir).expanduser() / "records", request_id(config)):
            lines.append(f"  skip  {name}: it has a record")
        elif found["obstacle"] and only_fitting:
            lines.append(f"  skip  {name}: {found['obstacle']}")
            left_out.append(number)
        elif found["obstacle"]:
            lines.append(f"  try   {name}: it should fail, since {found['obstacle']}")
            seconds.append(None)
        else:
            lines.append(f"  run   {name}" + (f": about {_duration(found['seconds'])}" if found["seconds"] else ""))
            seconds.append(found["seconds"])
    known = [each for each in seconds if each]
    total = f"That takes about {_duration(sum(known))} on an H100" if known else "Their time cannot be projected"
    if known and len(known) < len(seconds):
        total += f", without {len(seconds) - len(known):,} whose time cannot be projected"
    title = f"experiment={configs[0].experiment}" if configs[0].experiment else "The sweep"
    heading = f"{title} will run {len(seconds):,} of {len(configs):,} jobs."
    print(f"{heading} {total}." if seconds else heading, *lines, sep="\n", flush=True)
    return left_out


def _forecasts(configs: list[Config], runs_here: bool) -> list[dict[str, Any]]:
    """A forecast for each job. Small models get none, since they fit anywhere and finish sooner than it would."""
    asked = [number for number, config in enumerate(configs) if runs_here and not _is_small(config)]
    found: dict[int, dict[str, Any]] = {}
    if asked:
        command = [sys.executable, "-P", "-m", "megatrain.bench.forecasts.forecast"]
        order = json.dumps([asdict(configs[number]) for number in asked])
        done = subprocess.run(
            command, input=order, env=python_environment(), capture_output=True, text=True, check=False
        )
        lines = (line for line in done.stdout.splitlines() if line.startswith('{"obstacle"'))  # a library may print too
        found = dict(zip(asked, map(json.loads, lines), strict=False))
    return [found.get(number, _UNKNOWN) for number in range(len(configs))]


def _is_small(config: Config) -> bool:
    if config.model.path and (files := list(Path(config.model.path).expanduser().glob("*.safetensors"))):
        return sum(file.stat().st_size for file in files) < 10**8
    return config.is_tiny


def _duration(seconds: float) -> str:
    return f"{seconds / 3600:.1f} hours" if seconds >= 5400 else f"{seconds / 60:.0f} min"
