"""Sees one run through, and writes its record however the run ends."""

import hashlib
import json
import tempfile
import time
from collections.abc import Generator
from contextlib import ExitStack, closing, suppress
from dataclasses import asdict, replace
from pathlib import Path
from typing import Any

from megatrain.bench import trace
from megatrain.bench.display import Display
from megatrain.bench.environment import describe_environment, machine_id
from megatrain.bench.metrics import Metrics
from megatrain.bench.process import reports
from megatrain.bench.record import RESULTS, Record
from megatrain.bench.turns import take_turn
from megatrain.config import Config
from megatrain.training.folders import writable

# Stored request ids were hashed without these keys, and must still match.
_UNNAMED_AT_DEFAULT = {
    "system": ("weights", "offloaded_layers", "slice_tokens", "share_update", "lend_state", "trip_size"),
    "model": ("fold", "router_loss", "rope_type", "rope_factor", "rope_theta"),
    "data": ("holdout", "pack"),
    "measure": ("exact_match", "answer_tokens", "warmup_tokens", "timeline"),
}


def supervise(config: Config, in_sweep: bool) -> tuple[str, Path]:
    """The run's status, and its record's file."""
    folder = writable(Path(config.results_dir) / "records", f"results_dir={config.results_dir}")
    disk_dir = config.system.disk_dir
    disk = writable(disk_dir, f"system.disk_dir={disk_dir}") if disk_dir else folder
    metrics_dir = writable(config.metrics_dir, f"metrics_dir={config.metrics_dir}") if config.metrics_dir else None
    wants_trace = config.measure.timeline
    traces = writable(folder.parent / trace.FOLDER, f"results_dir={config.results_dir}") if wants_trace else None
    if config.skip_done and (done := _find_result(folder, _request_id(config))):
        print(f"Already done: {done[1]}", flush=True)
        return done
    with take_turn(folder if in_sweep else None):
        too_large: list[int] = []
        while True:
            record = _new_record(config, too_large)
            with (
                tempfile.TemporaryDirectory(prefix=".scratch-", dir=disk) as scratch,
                closing(Display(record)) as display,
            ):
                rows = _attempt(config, record, display, scratch, metrics_dir)
            if rows is None:
                break
            print(f"A micro-batch of {rows} rows ran out of GPU memory. Starting again with fewer.", flush=True)
            too_large.append(rows)
    path = record.write(folder)
    if traces and record.timeline:
        trace.write_trace(record.timeline, traces / path.name)
        print(f"Timeline, for Perfetto: {traces / path.name}", flush=True)
    display.summarise(path)
    return record.status, path


def _attempt(config: Config, record: Record, display: Display, scratch: str, metrics_dir: Path | None) -> int | None:
    """Run the child once. Returns its micro-batch size if a smaller one is worth trying."""
    limit = record.micro_batches_too_large[-1] * 3 // 4 if record.micro_batches_too_large else None
    started = time.perf_counter()
    with ExitStack() as stack:
        metrics = stack.enter_context(closing(Metrics(metrics_dir))) if metrics_dir else None
        for fields in stack.enter_context(closing(_stages(config, scratch, limit))):
            if "micro_batch_too_large" in fields:
                return fields["micro_batch_too_large"]
            if "plan" in fields:
                record.startup_seconds = time.perf_counter() - started
            record.update(fields)
            display.show(fields)
            if metrics:
                metrics.add(fields)
    if record.status == "interrupted":
        record.error = f"Interrupted after step {record.last_step}."
    if record.status == "ok":
        record.compute_rates()
    return None


def _stages(config: Config, scratch: str, limit: int | None) -> Generator[dict[str, Any], None, None]:
    """Answers are generated in a second process, which has the memory that the training system held."""
    fields: dict[str, Any] = {}
    with closing(reports(config, scratch, limit)) as training:
        for fields in training:
            yield fields
    if config.task == "train" and config.measure.exact_match and fields["status"] == "ok":
        yield from reports(replace(config, task="score"), scratch, None)


def _new_record(config: Config, too_large: list[int]) -> Record:
    return Record(
        kind="folded" if config.model.fold else "measured",
        request_id=_request_id(config),
        config=asdict(config),
        environment=describe_environment(),
        machine_id=machine_id(),
        micro_batches_too_large=list(too_large),
    )


def _request_id(config: Config) -> str:
    """The same for runs that ask for the same thing."""
    asked = asdict(replace(config, results_dir="", skip_done=False))
    defaults = asdict(Config())
    for group, names in _UNNAMED_AT_DEFAULT.items():
        asked[group] = {
            key: value for key, value in asked[group].items() if key not in names or value != defaults[group][key]
        }
    del asked["rates"]  # no run reads them
    if not config.export_mxfp4:
        del asked["export_mxfp4"]
    return hashlib.sha256(json.dumps(asked, sort_keys=True).encode()).hexdigest()[:16]


def _find_result(folder: Path, request_id: str) -> tuple[str, Path] | None:
    for path in sorted(folder.glob("*.json"), reverse=True):
        with suppress(OSError, ValueError, KeyError, TypeError, RecursionError):  # a damaged file is not a result
            stored = json.loads(path.read_bytes())
            if stored["request_id"] == request_id and stored["status"] in RESULTS:
                return stored["status"], path
    return None
