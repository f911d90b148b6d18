"""The process in which one run trains. It reads its configuration from stdin, and reports on a pipe of its own."""

import json
import os
import resource
import signal
import sys
import threading
import traceback
from collections.abc import Callable
from dataclasses import asdict
from typing import Any

import torch
import transformers

from megatrain.bench.flops import FlopCounter
from megatrain.config import Config, parse_config
from megatrain.errors import DoesNotFit, MegaTrainError, Unsupported, first_line
from megatrain.training.job import prepare
from megatrain.training.loop import train
from megatrain.training.systems import start_system

Report = Callable[..., None]


def run(config: Config, report: Report) -> None:
    """Train, and call `report` with the record's fields as they become known."""
    try:
        _train(config, report)
        report(status="ok", **_peaks())
    except Exception as error:
        status = _status(error)
        if isinstance(error, MegaTrainError):
            message = str(error)
        else:
            message = f"{type(error).__name__}: {first_line(error)}"
            if status == "failed":
                traceback.print_exc()  # nobody planned for this one, so its report needs the trace
        report(status=status, error=message, **_peaks())


def _train(config: Config, report: Report) -> None:
    if torch.cuda.is_available():
        gpu = torch.cuda.get_device_properties()
        report(environment={"gpu": gpu.name, "gpu_memory_gb": gpu.total_memory / 1e9, "cuda": torch.version.cuda})
    job = prepare(config)
    report(config=asdict(job.config), parameters=job.decoder.parameters)
    if job.rows is not None:
        report(rows={"kept": len(job.rows), "cut": job.rows.cut, "dropped": job.rows.dropped})
    flops = FlopCounter(job.decoder)
    system = start_system(job)
    report(plan=system.describe(), **_peaks())
    for step in train(system, job.source, job.config):
        counts = {"tokens": step.batch.tokens, "flops": flops.count(step.batch)}
        report(step={**asdict(step.result), **counts, "seconds": step.seconds, "timed": step.timed}, **_peaks())


def _status(error: Exception) -> str:
    if isinstance(error, DoesNotFit | MemoryError | torch.OutOfMemoryError):
        return "out_of_memory"
    if any(words in str(error).lower() for words in ("out of memory", "allocate memory")):
        return "out_of_memory"  # as CUDA, PyTorch's CPU allocator and mmap word it
    return "unsupported" if isinstance(error, Unsupported) else "failed"


def _peaks() -> dict[str, float | None]:
    host_bytes = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * (1 if sys.platform == "darwin" else 1024)
    gpu_gb = torch.cuda.max_memory_reserved() / 1e9 if torch.cuda.is_initialized() else None
    return {"peak_host_gb": host_bytes / 1e9, "peak_gpu_gb": gpu_gb}


def _end_with_parent() -> None:
    """The parent holds stdin open, so it closes when the parent dies, however that happens."""
    while os.read(0, 1):
        pass
    os.killpg(0, signal.SIGKILL)


def main() -> None:
    config = parse_config(json.loads(sys.stdin.readline()))
    threading.Thread(target=_end_with_parent, daemon=True).start()
    transformers.logging.set_verbosity_error()
    descriptor = int(sys.argv[1])
    os.set_inheritable(descriptor, False)
    with os.fdopen(descriptor, "w") as pipe:

        def report(**fields: Any) -> None:
            print(json.dumps(fields), file=pipe, flush=True)

        run(config, report)
    sys.stdout.flush()
    os._exit(0)  # the kernel frees a hundred gigabytes faster than Python, and no thread can hold up the exit


if __name__ == "__main__":
    main()
