"""Starts a run's child process, and writes its record however the child ends."""

import json
import os
import signal
import subprocess
import sys
import tempfile
import time
from collections.abc import Generator
from contextlib import closing, suppress
from dataclasses import asdict
from pathlib import Path
from typing import Any

from megatrain.bench.display import Display
from megatrain.bench.environment import PACKAGE_PARENT, describe_environment, machine_id
from megatrain.bench.record import Record
from megatrain.config import Config
from megatrain.errors import InputError


def supervise(config: Config) -> Record:
    folder = _records_folder(config.results_dir)
    record = Record(config=asdict(config), environment=describe_environment(), machine_id=machine_id())
    started = time.perf_counter()
    with closing(Display(record)) as display:
        try:
            with closing(_reports(config)) as reports:
                for fields in reports:
                    if "plan" in fields:
                        record.startup_seconds = time.perf_counter() - started
                    record.update(fields)
                    display.show(fields)
        except KeyboardInterrupt:
            record.status, record.error = "interrupted", f"Interrupted after {len(record.losses)} steps."
        if record.status == "ok":
            record.compute_rates()
        path = record.write(folder)
    display.summarise(path)
    return record


def _records_folder(results_dir: str) -> Path:
    folder = Path(results_dir).expanduser() / "records"
    try:
        folder.mkdir(parents=True, exist_ok=True)
        tempfile.TemporaryFile(dir=folder).close()
    except OSError as error:
        raise InputError(f"Cannot write to results_dir={results_dir}: {error.strerror}.") from error
    return folder


def _reports(config: Config) -> Generator[dict[str, Any], None, None]:
    """What the child reports, ending with a status. Closing this kills the child and all that it started."""
    reading, writing = os.pipe()
    child = subprocess.Popen(
        # -P keeps the user's folder off the module path, where a file of theirs could shadow a library.
        [sys.executable, "-P", "-m", "megatrain.bench.child", str(writing)],
        stdin=subprocess.PIPE,
        pass_fds=[writing],
        env=_child_environment(),
        start_new_session=True,  # Ctrl-C then reaches this process alone, which writes the record
    )
    os.close(writing)
    assert child.stdin is not None
    try:
        with suppress(BrokenPipeError):
            os.write(child.stdin.fileno(), json.dumps(asdict(config)).encode() + b"\n")
        with os.fdopen(reading) as pipe:
            for line in pipe:
                if line.endswith("\n"):  # a killed child may leave half a line
                    yield (fields := json.loads(line))
                    if "status" in fields:
                        return
        yield _death(child.wait())
    finally:
        with suppress(ProcessLookupError, PermissionError):
            os.killpg(child.pid, signal.SIGKILL)
        child.wait()
        child.stdin.close()


def _child_environment() -> dict[str, str]:
    environment = dict(os.environ)
    if (PACKAGE_PARENT / "run.py").exists():  # a checkout, which need not be installed
        environment["PYTHONPATH"] = os.pathsep.join(filter(None, [str(PACKAGE_PARENT), os.environ.get("PYTHONPATH")]))
    if not environment.keys() & {"PYTORCH_ALLOC_CONF", "PYTORCH_CUDA_ALLOC_CONF"}:
        environment["PYTORCH_ALLOC_CONF"] = "expandable_segments:True"  # freed activations can then hold gradients
    return environment


def _death(code: int) -> dict[str, str]:
    if code == -signal.SIGKILL:
        return {"status": "out_of_memory", "error": "The run was killed, as the kernel does when memory runs out."}
    cause = f"signal {-code} ({signal.strsignal(-code)})" if code < 0 else f"exit code {code}"
    return {"status": "failed", "error": f"The run ended early with {cause}."}
