"""Everything that asks a run to stop: signals, and an output that nobody reads any more."""

import os
import signal
import subprocess
import sys
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from typing import Any, TextIO

WARNINGS = (signal.SIGUSR1, signal.SIGUSR2)  # what schedulers send before a time limit
_SIGNALS = (signal.SIGINT, signal.SIGTERM, signal.SIGHUP, *WARNINGS)


@contextmanager
def handling_stop_signals(handler: Any) -> Iterator[None]:
    """Under nohup, a hangup stays ignored."""
    numbers = [n for n in _SIGNALS if n != signal.SIGHUP or signal.getsignal(n) != signal.SIG_IGN]
    before = {number: signal.signal(number, handler) for number in numbers}
    try:
        yield
    finally:
        for number, earlier in before.items():
            signal.signal(number, earlier)


def unhandle_stop_signals() -> None:
    for number in _SIGNALS:
        if callable(signal.getsignal(number)):
            signal.signal(number, signal.SIG_DFL)


def is_stop_signal(number: int) -> bool:
    return number in _SIGNALS


class Stop:
    """While `listening`, a request only sets these fields, so that the run can save and write its record."""

    def __init__(self) -> None:
        self.asked = False
        self.warning: int | None = None  # the scheduler's signal
        self._interrupts = 0

    @property
    def insisted(self) -> bool:
        """Only a repeated Ctrl-C counts, since schedulers repeat their signals as a matter of course."""
        return self._interrupts > 1

    @contextmanager
    def listening(self) -> Iterator[None]:
        streams = sys.stdout, sys.stderr
        sys.stdout, sys.stderr = (_Output(stream, self) for stream in streams)
        try:
            with handling_stop_signals(self._receive):
                yield
        finally:
            sys.stdout, sys.stderr = streams

    def requeue(self) -> None:
        """After a scheduler's warning, have the job run again."""
        if self.warning is None:
            return
        if "SUBMITIT_EXECUTOR" in os.environ and callable(launcher := signal.getsignal(self.warning)):
            launcher(self.warning, None)  # it requeues the job and ends this process
        elif job := os.environ.get("SLURM_JOB_ID"):
            try:
                subprocess.run(["scontrol", "requeue", job], check=True, timeout=60)
            except (OSError, subprocess.SubprocessError) as error:
                print(f"warning: Could not requeue the job {job}: {error}", file=sys.stderr)

    def _receive(self, number: int, _: object) -> None:
        self.asked = True
        self._interrupts += number == signal.SIGINT
        if number in WARNINGS:
            self.warning = number


class _Output:
    """Once a stream cannot be written, the run is asked to stop, and what it still prints goes nowhere."""

    def __init__(self, stream: TextIO, stop: Stop) -> None:
        self._stream = stream
        self._stop = stop

    def write(self, text: str) -> int:
        with self._surviving():
            self._stream.write(text)
            self._stream.flush()
        return len(text)

    def flush(self) -> None:
        with self._surviving():
            self._stream.flush()

    def __getattr__(self, name: str) -> Any:
        return getattr(self._stream, name)

    @contextmanager
    def _surviving(self) -> Iterator[None]:
        try:
            yield
        except OSError:
            self._stop.asked = True
            with suppress(OSError), open(os.devnull, "w") as nowhere:  # noqa: PTH123 (it is no file)
                os.dup2(nowhere.fileno(), self._stream.fileno())
