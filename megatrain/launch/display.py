"""What the user sees of a run: a progress bar on a terminal, a line a step elsewhere, and then a summary."""

import statistics
import time
from datetime import timedelta
from pathlib import Path
from typing import Any

from rich.console import Console
from rich.progress import BarColumn, MofNCompleteColumn, Progress, TextColumn

from megatrain.launch.record import Record

_RECENT_STEPS = 20  # the shown speed is the mean over this many
_QUIET_SECONDS = 15


class Display:
    def __init__(self, record: Record) -> None:
        self._record = record
        options: dict[str, Any] = {"markup": False, "emoji": False, "highlight": False, "soft_wrap": True}
        self._console, self._errors = Console(**options), Console(stderr=True, **options)
        columns = (BarColumn(bar_width=20), MofNCompleteColumn(), TextColumn("{task.description}", markup=False))
        self._progress = Progress(
            *columns, console=self._console, auto_refresh=False, disable=not self._console.is_terminal
        )
        self._task = self._progress.add_task("first step")
        self._shown_at = time.monotonic()
        self._has_error = False
        self.resumes_from: str | None = None  # the folder of checkpoints, while it holds one

    def show(self, fields: dict[str, Any]) -> None:
        """Show what the child has just reported."""
        record = self._record
        self._has_error |= "error" in fields
        if "parameters" in fields:
            config, device = record.config, record.environment["gpu"] or "the CPU"
            system = {"score": "scoring", "generate": "generating"}.get(config["task"], config["system"]["name"])
            self._console.print(
                f"{system}: {config['model']['name']}, {record.parameters:,} parameters, "
                f"{config['train']['dtype']} on {device}"
            )
            if config["model"]["fold"]:
                self._console.print("The model is folded: its speed and GPU memory are real, but it learns nothing.")
            if config["system"]["weights"] == "bf16":
                self._console.print("Weights are kept in bf16 and rounded stochastically, without fp32 masters.")
            if config["system"]["moments"] == "int8":
                self._console.print("AdamW's moments are kept in 8 bits, and rounded stochastically.")
            if config["system"]["fp8"]:
                self._console.print("The layers' matrix products run in fp8, so the run is not exact.")
            if config["optim"]["name"] == "adafactor":
                self._console.print(f"The optimizer is Adafactor, at optim.lr={config['optim']['lr']:g}.")
        if "said" in fields:
            self._console.print(fields["said"])
        if "progress" in fields:
            self._show_progress(fields["progress"])
        if fields.get("first_step"):
            self._console.print(f"Resuming after step {record.first_step}")
        if evaluation := fields.get("evaluation"):
            loss = "Evaluation loss at step {step}: {loss:.4f}".format(**evaluation)
            self._console.print(loss + _listed(evaluation["metrics"]))
        if "plan" in fields:
            self._progress.update(self._task, total=record.config["train"]["steps"])
            self._progress.start()
        if "warning" in fields:
            self._errors.print(f"warning: {fields['warning']}")
        if "place" in fields:
            self._show_place(fields["place"])
        else:
            self._shown_at = time.monotonic()
        if "step" in fields:
            self._show_step(fields["step"])

    def close(self) -> None:
        if self._progress.live.is_started:
            self._progress.stop()

    def summarise(self, path: Path, crash: str | None = None) -> None:
        record = self._record
        if record.status == "interrupted" and not self._has_error:
            self._console.print(record.error)
        elif record.status != "ok":
            self._errors.print(f"error: {record.error}" + (f"\n{crash}" if crash else ""))
        elif record.losses:
            gpu = f", {record.peak_gpu_gb:.1f} GB on the GPU" if record.peak_gpu_gb else ""
            # GRPO's loss stays near 0 whether or not the model learns.
            given = record.metrics.get("reward", []) if record.config["train"]["reward"] else []
            rewards = [reward for reward in given if reward is not None]  # a step may leave a metric out
            name, values = ("Reward", rewards) if rewards else ("Loss", record.losses)
            self._console.print(
                f"{name} {values[0]:.4f} -> {values[-1]:.4f} in {len(record.losses)} steps. "
                f"{record.tokens_per_second:,.0f} tokens a second{_computed(record, record.timed_steps)}, "
                f"{record.tflops:.3g} TFLOPS. "
                f"Peak memory: {record.peak_host_gb:.1f} GB on the host{gpu}."
            )
        elif record.first_step:
            self._console.print("No steps were left to run.")
        if match := record.exact_match:
            self._console.print(f"Exact match: {match['correct'] / match['rows']:.2%} of {match['rows']:,} rows")
        self._console.print(f"Record: {path}")

    def _show_progress(self, line: str) -> None:
        """A terminal's next line overwrites this one."""
        if self._console.is_terminal:
            print(f"{line}\x1b[K", end="\r", flush=True)
        else:
            self._console.print(line)

    def _show_place(self, place: str) -> None:
        """Only a slow step shows where it is."""
        if time.monotonic() - self._shown_at < _QUIET_SECONDS:
            return
        self._progress.update(self._task, description=place, refresh=True)
        if self._progress.disable:
            self._console.print(f"  {place}")
            self._shown_at = time.monotonic()

    def _show_step(self, step: dict[str, Any]) -> None:
        record = self._record
        done, steps = record.last_step, record.config["train"]["steps"]
        recent = slice(-min(max(record.timed_steps, 1), _RECENT_STEPS), None)
        seconds = statistics.fmean(record.step_seconds[recent])
        speed = statistics.fmean(record.step_tokens[recent]) / seconds
        left = timedelta(seconds=round(seconds * (steps - done)))
        text = f"loss {step['loss']:.4f}{_listed(step['metrics'])}  {speed:,.0f} tokens/s"
        text += f"{_computed(record, -recent.start)}  {left} left"
        if step["skipped"]:
            self._console.print(f"Step {done} was skipped: its gradient is not finite.")
        self._progress.update(self._task, completed=done, description=text, refresh=True)
        if self._progress.disable:
            self._console.print(f"step {done}/{steps}  {text}")


def _computed(record: Record, steps: int) -> str:
    """The share of the last steps' tokens that were computed, if rows shared any."""
    share = sum(record.computed_tokens[-steps:]) / sum(record.step_tokens[-steps:])
    return f" ({share:.0%} computed)" if share < 1 else ""


def _listed(metrics: dict[str, float]) -> str:
    return "".join(f"  {name} {value:.4g}" for name, value in metrics.items())
