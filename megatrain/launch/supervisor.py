"""Sees one run through, and writes its record however the run ends."""

import sys
import time
from collections.abc import Generator
from contextlib import ExitStack, closing
from dataclasses import asdict, replace
from pathlib import Path
from typing import Any, NamedTuple

from megatrain.config.schema import Config, ParallelConfig
from megatrain.errors import InputError, MegaTrainError
from megatrain.hardware.machine import machine_id
from megatrain.launch import crashes, trace
from megatrain.launch.display import Display
from megatrain.launch.environment import describe_environment
from megatrain.launch.gpu_lock import exclusive_use
from megatrain.launch.launchers import launched_rank
from megatrain.launch.process import reports
from megatrain.launch.record import Record
from megatrain.launch.requests import find_result, request_id
from megatrain.launch.scratch import scratch_folder
from megatrain.saving.folders import writable
from megatrain.system import Limits
from megatrain.training.metrics import Metrics
from megatrain.training.stops import Stop
from megatrain.training.trackers import check_installed


class Ending(NamedTuple):
    status: str
    record: Path
    resumes_from: str | None = None  # the folder of checkpoints, if it holds one


def supervise(config: Config, in_sweep: bool) -> Ending:
    folder = writable(Path(config.results_dir) / "records", f"results_dir={config.results_dir}")
    disk_dir = config.system.disk_dir
    disk = writable(disk_dir, f"system.disk_dir={disk_dir}") if disk_dir else folder
    metrics_dir = writable(config.metrics_dir, f"metrics_dir={config.metrics_dir}") if config.metrics_dir else None
    wants_trace = config.measure.timeline
    traces = writable(folder.parent / trace.FOLDER, f"results_dir={config.results_dir}") if wants_trace else None
    check_installed(config.trackers or [])
    request = request_id(config)
    if config.skip_done and launched_rank() is not None:
        raise InputError(
            "skip_done cannot be used under a launcher of several ranks, where only the first has records."
        )
    if config.skip_done and (done := find_result(folder, request)):
        print(f"Already done: {done[1]}", flush=True)
        return Ending(*done)
    stop = Stop()
    with exclusive_use(folder if in_sweep else None, config.parallel.ranks), stop.listening():
        too_large: list[int] = []
        limits = None
        while True:
            record = _new_record(config, request, too_large)
            with scratch_folder(disk) as scratch, closing(Display(record)) as display:
                limits = _attempt(config, record, display, scratch, metrics_dir, stop, limits)
                crash = _log_crash(config, Path(scratch, crashes.FAULTS))
            if limits is None:
                break
            print("The GPU ran out of memory. Starting again with fewer rows at once, or more recomputing.", flush=True)
            too_large.append((record.plan or {}).get("micro_batch_size", limits["rows"]))
        try:
            path = record.write(folder)
        except OSError as error:
            raise MegaTrainError(f"Cannot write the record to {folder}: {error.strerror}.") from error
        if traces and record.timeline:
            trace.write_trace(record.timeline, traces / path.name)
            print(f"Timeline, for Perfetto: {traces / path.name}", flush=True)
        display.summarise(path, crash)
    # With steps taken and no checkpoint, the same command would only take them again.
    if record.status == "interrupted" and config.checkpoint.dir and (display.resumes_from or not record.last_step):
        stop.requeue()
    return Ending(record.status, path, display.resumes_from)


def follow(config: Config) -> str:
    """Under a launcher, any rank but the first only runs its child. Returns its status."""
    folder = config.system.disk_dir or Path(config.results_dir) / "records"
    stop, ending = Stop(), dict[str, str]()
    with (
        exclusive_use(None, config.parallel.ranks),
        stop.listening(),
        scratch_folder(writable(folder, str(folder))) as scratch,
    ):
        for fields in reports(config, scratch, None, stop):
            ending |= {key: fields[key] for key in fields.keys() & {"status", "error", "traceback"}}
    if "error" in ending:
        print(f"{ending.get('traceback', '')}error: {ending['error']}", file=sys.stderr)
    return "ok" if ending["status"] == "interrupted" and "error" not in ending else ending["status"]


def _attempt(
    config: Config,
    record: Record,
    display: Display,
    scratch: str,
    metrics_dir: Path | None,
    stop: Stop,
    limits: Limits | None,
) -> Limits | None:
    """Run the child once. Returns tighter limits, if they are worth trying."""
    started = time.perf_counter()
    with ExitStack() as stack:
        metrics = stack.enter_context(closing(Metrics(metrics_dir, config))) if metrics_dir else None
        for fields in stack.enter_context(closing(_stages(config, scratch, limits, stop))):
            if (tighter := fields.pop("try_again", None)) and launched_rank() is None:
                return tighter
            if "traceback" in fields:
                Path(scratch, crashes.FAULTS).write_text(fields["traceback"], errors="backslashreplace")
            if "plan" in fields and record.startup_seconds is None:  # a retreat reports its plan too
                record.startup_seconds = time.perf_counter() - started
            display.resumes_from = fields.pop("resumes_from", display.resumes_from)
            record.update(fields)
            display.show(fields)
            if metrics:
                metrics.add(fields)
    record.total_seconds = time.perf_counter() - started
    if record.status == "interrupted":
        when = "while generating" if config.task == "generate" else f"after step {record.last_step}"
        record.error = f"Interrupted {when}." + (f" {record.error}" if record.error else "")
    if record.status == "ok":
        record.compute_rates()
    return None


def _log_crash(config: Config, faults: Path) -> str | None:
    text = faults.read_text(errors="replace") if faults.exists() else ""
    return crashes.log_traceback(config.results_dir, text) if text else None


def _stages(config: Config, scratch: str, limits: Limits | None, stop: Stop) -> Generator[dict[str, Any], None, None]:
    """An export is scored in a second process, which has the memory that the training system held."""
    fields: dict[str, Any] = {}
    with closing(reports(config, scratch, limits, stop)) as training:
        for fields in training:
            yield fields
    if config.scores_export and fields["status"] == "ok":
        yield from reports(replace(config, task="score", parallel=ParallelConfig()), scratch, None, stop)


def _new_record(config: Config, request: str, too_large: list[int]) -> Record:
    return Record(
        kind="folded" if config.model.fold else "measured",
        request_id=request,
        config=asdict(config),
        environment=describe_environment(),
        machine_id=machine_id(),
        micro_batches_too_large=list(too_large),
    )
