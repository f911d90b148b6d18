"""Writes each step's figures as they come, as JSON lines, for TensorBoard, and to any trackers."""

import fcntl
import json
import math
import os
import sys
import time
from contextlib import ExitStack, closing, suppress
from pathlib import Path
from typing import Any

from megatrain.config.schema import Config
from megatrain.errors import InputError
from megatrain.training.privacy import portable
from megatrain.training.trackers import Tracker


class Metrics:
    """A folder that this run has to itself. If it cannot be written any more, the run goes on without it."""

    def __init__(self, folder: Path, config: Config | None = None) -> None:
        self._folder = folder
        self._trackers = [Tracker(name, folder) for name in (config and config.trackers) or []]
        self._files = ExitStack()
        self._evaluated: set[int] = set()
        self._config: dict[str, Any] = {}
        self._has_failed = False
        try:
            self._lines = self._files.enter_context((folder / "metrics.jsonl").open("a+b"))
            fcntl.flock(self._lines, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except OSError as error:
            self.close()
            cause = "another run is using it" if isinstance(error, BlockingIOError) else error.strerror
            raise InputError(f"Cannot write to metrics_dir={folder}: {cause}.") from error

    def add(self, fields: dict[str, Any]) -> None:
        """Take in one of the child's reports."""
        if self._has_failed:
            return
        try:
            if "config" in fields:
                self._config = portable(fields["config"])
            if "first_step" in fields:
                for tracker in self._trackers:
                    tracker.start(self._config, resumes=fields["first_step"] > 0)
                self._continue_after(fields["first_step"])
            if step := fields.get("step"):
                figures = {name: step[name] for name in ("loss", "grad_norm", "lr")} | step.get("metrics", {})
                self._write(step["number"], {**figures, "tokens_per_second": step["tokens"] / step["seconds"]})
            if (evaluation := fields.get("evaluation")) and evaluation["step"] not in self._evaluated:
                figures = {"loss": evaluation["loss"], **evaluation.get("metrics", {})}
                self._write(evaluation["step"], {f"eval_{name}": value for name, value in figures.items()})
        except OSError as error:
            self._has_failed = True
            message = f"Cannot write to metrics_dir={self._folder}: {error.strerror}. The record will have the figures."
            print(f"warning: {message}", file=sys.stderr)

    def close(self) -> None:
        for tracker in self._trackers:
            tracker.close()
        with suppress(OSError):
            self._files.close()

    def _continue_after(self, first_step: int) -> None:
        """Steps that this run will take again move to a file of their own, so that each step stands once."""
        # Only runs that keep metrics pay for the import.
        from tensorboard.compat.proto.event_pb2 import SessionLog
        from tensorboard.summary.writer.event_file_writer import EventFileWriter

        self._lines.seek(0)
        lines = self._lines.read(os.fstat(self._lines.fileno()).st_size).splitlines(keepends=True)
        kept: dict[tuple[int, bool], bytes] = {}
        for line in lines if first_step else []:
            with suppress(ValueError, KeyError, TypeError):  # a line that a kill cut short
                if (figures := json.loads(line))["step"] <= first_step and line.endswith(b"\n"):
                    kept[figures["step"], "eval_loss" in figures] = line
        self._evaluated = {step for step, is_evaluation in kept if is_evaluation}
        if len(kept) < len(lines):
            staying = set(kept.values())
            with (self._folder / "replaced.jsonl").open("ab") as replaced:
                replaced.writelines(line.rstrip() + b"\n" for line in lines if line not in staying)
            self._lines.truncate(0)
            self._lines.writelines(kept.values())
            self._lines.flush()

        self._board = self._files.enter_context(closing(EventFileWriter(str(self._folder))))
        # This tells TensorBoard to drop the events that earlier files hold from that step on.
        self._event(step=first_step + 1 if first_step else 0, session_log=SessionLog(status=SessionLog.START))

    def _write(self, step: int, figures: dict[str, float]) -> None:
        from tensorboard.plugins.scalar.summary_v2 import scalar_pb

        for tracker in self._trackers:
            tracker.log(step, figures)
        plain = {name: value if math.isfinite(value) else None for name, value in figures.items()}
        self._lines.write(json.dumps({"step": step, **plain}).encode() + b"\n")
        self._lines.flush()
        for name, value in figures.items():
            self._event(step=step, summary=scalar_pb(name, value))

    def _event(self, **fields: Any) -> None:
        from tensorboard.compat.proto.event_pb2 import Event

        self._board.add_event(Event(wall_time=time.time(), **fields))
        self._board.flush()
