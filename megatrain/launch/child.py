"""The process in which one run trains. It reads its configuration from stdin, and reports on a pipe of its own."""

import faulthandler
import json
import os
import resource
import signal
import sys
import threading
import time
import traceback
from collections.abc import Callable
from contextlib import closing, suppress
from dataclasses import asdict
from functools import partial
from pathlib import Path
from typing import Any

import torch
import transformers

from megatrain.config.parsing import parse_config
from megatrain.config.schema import Config
from megatrain.data.decoding import waited_seconds
from megatrain.engine import Engine
from megatrain.errors import DoesNotFit, MegaTrainError, Unsupported, first_line, telling_notices
from megatrain.hardware.ranks import Ranks, join
from megatrain.launch.counts import WorkCounter
from megatrain.launch.crashes import FAULTS
from megatrain.launch.generating import generate
from megatrain.launch.profile import TIMELINE_STEPS, step_split, timeline_rows
from megatrain.launch.scoring import score
from megatrain.launch.systems import check_fits, start_system
from megatrain.model.flops import paper_flops_per_token
from megatrain.system import Limits, Profiled, System
from megatrain.training.context import context_warning
from megatrain.training.events import Answers, Evaluation, Progress, Step
from megatrain.training.job import Job, prepare
from megatrain.training.run import Run
from megatrain.training.stops import unhandle_stop_signals

Report = Callable[..., None]

_TUNED = "tuned"  # in the scratch folder: the trained model, for the process that scores it


def run(
    config: Config, report: Report, scratch: Path, limits: Limits | None = None, store_file: str | None = None
) -> None:
    """Do the task, and call `report` with the record's fields as they become known. Ranks meet in `store_file`."""
    tuned = scratch / _TUNED
    follows_training = config.task == "score" and tuned.exists()
    peaks = dict if follows_training else _peaks  # after training, the record keeps training's peaks
    try:
        _take_gpu(config, report)
        with telling_notices(lambda notice: report(warning=notice)):
            if config.task == "train":
                report(**_train(config, report, scratch, limits, store_file))
                return
            if config.task == "score":
                score(config, tuned if follows_training else None, report, _once_a_second(lambda at: report(place=at)))
            else:
                generate(config, report, _once_a_second(lambda line: report(progress=line)))
        report(status="ok", **peaks())
    except Exception as error:
        status = _status(error)
        if isinstance(error, MegaTrainError):
            message, recorded = str(error), error.shareable
        else:
            message = f"{type(error).__name__}: {first_line(error)[:300]}"
            may_quote = config.data.path and status != "out_of_memory"  # a library may quote the user's text
            recorded = type(error).__name__ if may_quote else message
            if status == "failed":
                report(traceback=traceback.format_exc())  # an unexpected error
        report(status=status, error=message, recorded_error=recorded, **peaks())


def _take_gpu(config: Config, report: Report) -> None:
    if torch.cuda.is_available():
        if config.parallel.ranks:
            torch.cuda.set_device(int(os.environ["LOCAL_RANK"]) % torch.cuda.device_count())
        gpu = torch.cuda.get_device_properties()
        report(environment={"gpu": gpu.name, "gpu_memory_gb": gpu.total_memory / 1e9, "cuda": torch.version.cuda})
        if config.memory.gpu_gb is not None:
            torch.cuda.set_per_process_memory_fraction(min(1.0, config.memory.gpu_gb * 1e9 / gpu.total_memory))


def _train(
    config: Config, report: Report, scratch: Path, limits: Limits | None, store_file: str | None
) -> dict[str, Any]:
    """Returns the last report."""
    ranks = _join(config, store_file, report)  # before any download, so that the other ranks do not time out
    job = prepare(config, report)
    report(config=asdict(job.config), parameters=job.decoder.parameters)
    if job.rows is not None:
        report(rows=job.rows.summary.counts())
        first = "prompt" if config.train.samples else "row, with its [[targets]]"
        report(said=f"First {first}: {job.example}")
    if config.model.path and job.rows and (warning := context_warning(job.model, job.rows.longest)):
        report(warning=warning)
    if job.model.get_text_config() is not job.model and not job.settings.tower:
        report(said="Only the text model trains. Its towers take no memory, and an export keeps them as they are.")
    if config.exports and config.model.path and job.tokenizer is None:
        report(warning="The model's tokenizer could not be loaded, so the export will have none.")
    check_fits(job, ranks)
    with closing(Run(job, scratch, scratch / _TUNED if config.scores_export else None, ranks)) as training:
        if config.exports and (model_dir := training.outputs.model_dir):
            report(said=f"The model will be saved in {model_dir}")
            if config.scores_export and ranks.is_first:
                (scratch / _TUNED).symlink_to(model_dir.resolve())
        report(first_step=training.first_step, **_resuming(training))
        return _follow(training, job, report, scratch, limits, ranks)


def _resuming(training: Run) -> dict[str, str | None]:
    folder = training.resumes_from
    return {"resumes_from": str(folder) if folder else None}


def _follow(
    training: Run, job: Job, report: Report, scratch: Path, limits: Limits | None, ranks: Ranks
) -> dict[str, Any]:
    """Start the system, and report each event of the run. Returns the last report."""
    config = job.config
    counter = WorkCounter(job)
    system = start_system(job, scratch, limits, ranks)
    if isinstance(system, Engine):
        system.watch = _once_a_second(lambda place: report(place=place))
    plan = system.describe()
    choices = ", ".join(f"{key}={value}" for key, value in plan.items() if not isinstance(value, dict))
    report(said=system.summary() if isinstance(system, Engine) else f"Plan: {choices}")
    report(threads=system.update_threads if isinstance(system, Engine) else torch.get_num_threads())
    report(plan=plan, paper_flops_per_token=paper_flops_per_token(job.decoder, job.config), **_peaks())
    origin, progress = time.perf_counter(), _once_a_second(lambda line: report(progress=line))
    try:
        for event in training.events(system):
            if isinstance(system, Engine) and system.describe() != plan:
                report(plan=(plan := system.describe()))
            if isinstance(event, Step):
                result = {name: getattr(event.result, name) for name in ("loss", "grad_norm", "skipped", "metrics")}
                counts = counter.of(event)
                timing = {"number": event.number, "lr": event.lr, "seconds": event.seconds, "timed": event.timed}
                report(
                    step={**result, **counts, **timing},
                    last_update_seconds=event.update_seconds,
                    allocator_retries=_allocator_retries(),
                    decoding_wait_seconds=[waited_seconds(event.batch)],
                    **(_profile(system, event, job.config, origin) if isinstance(system, Profiled) else {}),
                    **_peaks(),
                )
            elif isinstance(event, Evaluation):
                report(evaluation=asdict(event))
            elif isinstance(event, Answers):
                for lines in event.shown:
                    report(said=lines)
                if event.step == job.steps and not config.scores_export:
                    report(exact_match=event.exact_match)
            elif isinstance(event, Progress):
                progress(event.line)
            else:
                report(said=f"Saved the {event.what}: {event.path}", **_resuming(training))
                if event.seconds is not None and ranks.is_first:  # another machine may not see the folder yet
                    size_bytes = sum(file.stat().st_size for file in event.path.iterdir())
                    report(checkpoint_bytes=[size_bytes], checkpoint_seconds=[event.seconds])
    except torch.OutOfMemoryError:
        if not isinstance(system, Engine) and (smaller := _smaller(plan, config)):
            report(try_again=smaller)
        raise
    return {"status": "interrupted" if training.stopped else "ok", **_memory(system, ranks, config)}


def _smaller(plan: dict[str, Any], config: Config) -> Limits | None:
    """Tighter limits. With offloaded weights, recomputing more comes first, since each micro-batch moves them all."""
    rows, layers = plan["micro_batch_size"], plan["uncheckpointed_layers"]
    if layers and not config.system.name.startswith(("native", "reflow")):
        return Limits(rows=rows, layers=layers * 2 // 3)
    if rows > 1 and config.train.micro_batch_size is None:
        return Limits(rows=rows * 3 // 4, layers=layers)
    return Limits(rows=rows, layers=layers * 2 // 3) if layers else None


def _join(config: Config, store_file: str | None, report: Report) -> Ranks:
    parallel = config.parallel
    if parallel.ranks and parallel.world_size:
        rank = int(os.environ["RANK"])
        if join(rank, parallel.world_size, parallel.ranks, store_file, parallel.timeout_seconds):
            report(warning="Some ranks share a GPU, through gloo, which is slow.")
    return Ranks(parallel.world_size)


def _memory(system: System, ranks: Ranks, config: Config) -> dict[str, Any]:
    """The peaks of the fullest machine and the fullest GPU."""
    if not config.parallel.ranks:
        return _peaks()
    each = ranks.gather({**_peaks(), "state_gb": system.state_bytes / 1e9 if isinstance(system, Engine) else None})
    host_gb = sum(each[rank]["peak_host_gb"] or 0 for rank in ranks.neighbours)
    gpu_gb = max(own["peak_gpu_gb"] or 0 for own in each)
    return {"ranks": each, "peak_host_gb": max(ranks.gather(host_gb)), "peak_gpu_gb": gpu_gb or None}


def _profile(system: Profiled, step: Step, config: Config, origin: float) -> dict[str, Any]:
    assert config.train.steps is not None
    spans = system.timeline()
    shown = spans if config.measure.timeline and step.number > config.train.steps - TIMELINE_STEPS else []
    split = step_split(spans, step.seconds)
    if not isinstance(system, Engine):
        del split["transfer_wait"]  # a baseline's waits for its copies cannot be seen, so a zero would be untrue
    return {"split": split, "timeline": timeline_rows(shown, step.number, origin)}


def _once_a_second(tell: Callable[[str], None]) -> Callable[[str], None]:
    """Drops calls that come sooner. Each report wakes the supervisor, which takes a core from the update."""
    told_at = time.monotonic()

    def sparingly(place: str) -> None:
        nonlocal told_at
        if time.monotonic() - told_at >= 1:
            told_at = time.monotonic()
            tell(place)

    return sparingly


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


def _allocator_retries() -> list[int]:
    """The count so far, or nothing without a GPU."""
    return [torch.cuda.memory_stats()["num_alloc_retries"]] if torch.cuda.is_initialized() else []


def _end_with_parent(from_parent: int) -> None:
    """The parent holds this pipe open, so it closes when the parent dies, however that happens."""
    while os.read(from_parent, 1):
        pass
    os.killpg(0, signal.SIGKILL)


def _set_apart_from_workers(reporting: int) -> None:
    """A reward may start processes, such as those that run a reply's code. They must not hold up the run.

    So they find stdin empty, they end when they are terminated, and the supervisor's pipe closes without them.
    """
    nothing = os.open(os.devnull, os.O_RDWR)
    os.dup2(nothing, 0)
    os.set_inheritable(reporting, False)
    os.register_at_fork(after_in_child=partial(os.dup2, nothing, reporting, inheritable=False))
    os.register_at_fork(after_in_child=unhandle_stop_signals)


def main() -> None:
    order = json.loads(sys.stdin.readline())
    threading.Thread(target=_end_with_parent, args=[os.dup(0)], daemon=True).start()
    faulthandler.enable((Path(order["scratch"]) / FAULTS).open("a"))
    transformers.logging.set_verbosity_error()
    _set_apart_from_workers(descriptor := int(sys.argv[1]))
    with os.fdopen(descriptor, "w") as pipe:

        def report(**fields: Any) -> None:
            print(json.dumps(fields), file=pipe, flush=True)

        run(
            parse_config(order["config"]),
            report,
            Path(order["scratch"]),
            order["limits"],
            order["store_file"],
        )
    with suppress(OSError):  # nobody reads it any more
        sys.stdout.flush()
    os._exit(0)  # the kernel frees a hundred gigabytes faster than Python, and no thread can hold up the exit
