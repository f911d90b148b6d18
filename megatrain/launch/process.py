"""Passes on the reports of a run's child processes, and stops them before they harm the machine."""

import math
import select
import signal
import sys
import time
from collections.abc import Generator
from contextlib import ExitStack, suppress
from typing import Any

import psutil

from megatrain.config.schema import Config
from megatrain.hardware.machine import free_host_bytes, out_of_memory_kills
from megatrain.launch.children import Child
from megatrain.launch.contention import Contention
from megatrain.launch.launchers import launched_rank
from megatrain.system import Limits
from megatrain.training.stops import Stop, is_stop_signal

_WATCH_SECONDS = 0.1  # a process can take a gigabyte in this time
_GRACE_SECONDS = 1.0  # how long the other ranks get to say how they ended, after one has failed
_FROM_ANY_RANK = {"traceback", "try_again"}

Fields = dict[str, Any]


def reports(config: Config, scratch: str, limits: Limits | None, stop: Stop) -> Generator[Fields, None, None]:
    """What the first child reports, ending with the run's status. Closing this kills all that it started."""
    with ExitStack() as stack:
        children: list[Child] = []
        for rank in range((config.parallel.ranks or 1) if launched_rank() is None else 1):
            children.append(Child(config, scratch, limits, rank))
            stack.callback(children[-1].kill)
        watch = _Watch([child.process for child in children], config, stop)
        contention = (
            Contention() if launched_rank() is None else None
        )  # it would count a launcher's ranks as other jobs
        endings: dict[Child, Fields] = {}  # a rank that died comes first, since its death makes the others fail
        deadline = math.inf
        while (running := [child for child in children if child not in endings]) and time.monotonic() < deadline:
            for child in select.select(running, [], [], _WATCH_SECONDS)[0]:
                if (arrived := child.read()) is None:
                    endings = {child: {**watch.death(child.process.wait() or 0), **watch.peak()}, **endings}
                for fields in arrived or []:
                    if "status" in fields:
                        endings[child] = {**fields, "status": "interrupted"} if stop.asked else fields
                    elif child is children[0] or fields.keys() & _FROM_ANY_RANK:
                        yield fields | (contention.after(fields) if contention else {})
            if any(fields["status"] != "ok" for fields in endings.values()):
                deadline = min(deadline, time.monotonic() + _GRACE_SECONDS)
            if not endings and (reason := watch.reason_to_stop()):
                yield {**reason, **watch.peak()}
                return
    yield _ending(endings, children, config)


def _ending(endings: dict[Child, Fields], children: list[Child], config: Config) -> Fields:
    failures = (child for child, fields in endings.items() if fields["status"] != "ok")
    fields = endings[child := next(failures, children[0])]
    if not (config.parallel.ranks and "error" in fields):
        return fields
    silent = [str(other.rank) for other in children if other not in endings]
    if silent and "timeout" in fields["error"]:
        return _prefixed(fields, f"Rank {', '.join(silent)} hung. ")
    is_common = (
        len(children) > 1 and all(other.get("error") == fields["error"] for other in endings.values()) and not silent
    )
    return fields if is_common else _prefixed(fields, f"Rank {child.rank}: ")


def _prefixed(fields: Fields, words: str) -> Fields:
    return {**fields, **{key: words + fields[key] for key in ("error", "recorded_error") if fields.get(key)}}


class _Watch:
    def __init__(self, children: list[psutil.Process], config: Config, stop: Stop) -> None:
        self._children = children
        self._config = config
        self._stop = stop
        self._started = time.monotonic()
        self._peak_bytes = 0
        self._passed_on = False
        self._kills_at_start = out_of_memory_kills()

    def death(self, code: int) -> dict[str, str]:
        if is_stop_signal(-code):
            return {"status": "interrupted"}
        if code == -signal.SIGKILL and out_of_memory_kills() > self._kills_at_start:
            return {"status": "out_of_memory", "error": "The kernel killed the run, because memory ran out."}
        if code == -signal.SIGKILL:
            return {"status": "killed", "error": "The run was killed from outside (SIGKILL), and not by the kernel."}
        cause = f"signal {-code} ({signal.strsignal(-code)})" if code < 0 else f"exit code {code}"
        return {"status": "failed", "error": f"The run ended early with {cause}."}

    def _pass_stop_on(self) -> None:
        """A child that keeps checkpoints ends its step and saves, and any other dies."""
        self._passed_on = True
        with suppress(psutil.NoSuchProcess):
            for child in self._children:
                child.terminate()
        if self._config.checkpoint.dir or self._config.save:
            print("Stopping after this step, to save. Ctrl-C again stops at once.", file=sys.stderr)

    def peak(self) -> dict[str, float]:
        return {"peak_host_gb": self._peak_bytes / 1e9}

    def reason_to_stop(self) -> dict[str, str] | None:
        with suppress(psutil.NoSuchProcess):
            self._peak_bytes = max(self._peak_bytes, sum(child.memory_info().rss for child in self._children))
        held = f"The run was stopped at {self._peak_bytes / 1e9:,.1f} GB of host memory"
        budget_gb, timeout = self._config.memory.host_gb, self._config.measure.timeout_seconds
        if budget_gb is not None:  # the budget is the whole machine's, but a launcher starts one supervisor a rank
            budget_gb *= len(self._children) / (self._config.parallel.ranks or 1)
        if self._stop.asked and not self._passed_on:
            self._pass_stop_on()
        if self._stop.insisted:
            return {"status": "interrupted"}
        if not free_host_bytes():
            return {"status": "out_of_memory", "error": f"{held}, when the machine had no more."}
        if budget_gb is not None and self._peak_bytes > budget_gb * 1e9:
            return {
                "status": "out_of_memory",
                "error": f"{held}, above memory.host_gb={self._config.memory.host_gb:g}.",
            }
        if timeout is not None and time.monotonic() - self._started > timeout:
            return {"status": "timeout", "error": f"The run was stopped after measure.timeout_seconds={timeout:g}."}
        return None
