"""The record of one run. docs/formats.md describes the format."""

import json
import re
import secrets
from dataclasses import asdict, dataclass, field
from datetime import UTC, datetime
from pathlib import Path
from typing import Any

from megatrain.launch.rates import rates
from megatrain.training.privacy import portable

SCHEMA_VERSION = 1
RESULTS = ("ok", "out_of_memory", "timeout")  # statuses that say something about the system that ran
STATUSES = (*RESULTS, "unsupported", "interrupted", "killed", "failed")

# Records are shared, so they hold none of the user's text.
_ONLY_SHOWN = ("said", "progress", "warning", "place", "traceback")
_GROWING = ("timeline", "decoding_wait_seconds", "allocator_retries", "checkpoint_bytes", "checkpoint_seconds")
# Format 1 also has a field of its own for each of these metrics.
_OWN_FIELDS = {"reward_margin": "reward_margins", "reward_accuracy": "reward_accuracies"}


@dataclass(kw_only=True)
class Record:
    schema_version: int = SCHEMA_VERSION
    kind: str = "measured"
    status: str = "failed"
    error: str | None = None
    started: str = field(default_factory=lambda: datetime.now(UTC).isoformat(timespec="seconds"))
    config: dict[str, Any]
    environment: dict[str, Any]
    machine_id: str
    request_id: str | None = None
    plan: dict[str, Any] | None = None
    micro_batches_too_large: list[int] = field(default_factory=list)
    threads: int | None = None
    cores_lacked: float | None = None
    rows: dict[str, int] | None = None
    parameters: int | None = None
    paper_flops_per_token: int | None = None
    startup_seconds: float | None = None
    total_seconds: float | None = None
    last_update_seconds: float | None = None
    tokens_per_second: float | None = None
    tflops: float | None = None
    tflops_paper: float | None = None
    peak_gpu_gb: float | None = None
    peak_host_gb: float | None = None
    ranks: list[dict[str, float | None]] = field(default_factory=list)
    first_step: int = 0
    timed_steps: int = 0
    eval_steps: list[int] = field(default_factory=list)
    eval_losses: list[float] = field(default_factory=list)
    eval_metrics: dict[str, list[float | None]] = field(default_factory=dict)
    eval_reward_margins: list[float] = field(default_factory=list)
    eval_reward_accuracies: list[float] = field(default_factory=list)
    exact_match: dict[str, int] | None = None
    skipped_steps: list[int] = field(default_factory=list)
    losses: list[float] = field(default_factory=list)
    grad_norms: list[float] = field(default_factory=list)
    metrics: dict[str, list[float | None]] = field(default_factory=dict)
    reward_margins: list[float] = field(default_factory=list)
    reward_accuracies: list[float] = field(default_factory=list)
    step_seconds: list[float] = field(default_factory=list)
    step_tokens: list[int] = field(default_factory=list)
    computed_tokens: list[int] = field(default_factory=list)
    step_flops: list[int] = field(default_factory=list)
    compute_seconds: list[float] = field(default_factory=list)
    update_wait_seconds: list[float] = field(default_factory=list)
    transfer_wait_seconds: list[float] = field(default_factory=list)
    decoding_wait_seconds: list[float] = field(default_factory=list)
    allocator_retries: list[int] = field(default_factory=list)
    checkpoint_bytes: list[int] = field(default_factory=list)
    checkpoint_seconds: list[float] = field(default_factory=list)
    timeline: list[dict[str, Any]] = field(default_factory=list)

    def __post_init__(self) -> None:
        self._shown_error = self._recorded_error = ""

    def update(self, fields: dict[str, Any]) -> None:
        """Take in one of the child's reports. Its `recorded_error` is its `error` without the user's text."""
        if "error" in fields:
            self._shown_error, self._recorded_error = fields["error"], fields.get("recorded_error") or ""
        for name, value in fields.items():
            if name == "step":
                self._add_step(value)
            elif name == "evaluation":
                self.eval_steps.append(value["step"])
                self.eval_losses.append(value["loss"])
                self._add_metrics("eval_", value.get("metrics", {}), len(self.eval_losses))
            elif name == "split":
                for part, seconds in value.items():
                    getattr(self, f"{part}_seconds").append(seconds)
            elif name in _GROWING:
                getattr(self, name).extend(value)
            elif name == "environment":
                self.environment.update(value)
            elif name not in (*_ONLY_SHOWN, "recorded_error"):
                setattr(self, name, value)

    def _add_step(self, step: dict[str, Any]) -> None:
        self.losses.append(step["loss"])
        self.grad_norms.append(step["grad_norm"])
        self.step_seconds.append(step["seconds"])
        self.step_tokens.append(step["tokens"])
        self.computed_tokens.append(step["computed_tokens"])
        self.step_flops.append(step["flops"])
        self._add_metrics("", step.get("metrics", {}), len(self.losses))
        self.timed_steps += step["timed"]
        if step["skipped"]:
            self.skipped_steps.append(self.last_step)

    def _add_metrics(self, prefix: str, values: dict[str, float], count: int) -> None:
        """Each list grows to `count` entries, with None wherever its metric was not reported."""
        lists = getattr(self, f"{prefix}metrics")
        for name in {**lists, **values}:
            if name not in lists:
                lists[name] = [None for _ in range(count - 1)]
            lists[name].append(values.get(name))
            if name in _OWN_FIELDS:
                setattr(self, prefix + _OWN_FIELDS[name], lists[name])

    @property
    def last_step(self) -> int:
        return self.first_step + len(self.losses)

    def compute_rates(self) -> None:
        """Call it only for a run that ended well. In any other, the last update was not timed."""
        if self.timed_steps and self.step_flops:  # else it resumed at its last step, or only generated
            self.update(rates(vars(self)))

    def write(self, folder: Path) -> Path:
        """Write a new file, whole or not at all."""
        words = (
            f"{re.sub('[-:]', '', self.started[:19])}-{self.config['system']['name']}-{self.config['model']['name']}"
        )
        path = folder / f"{re.sub(r'[^A-Za-z0-9.-]', '_', words)[:100]}-{secrets.token_hex(3)}.json"
        values = portable({**asdict(self), "error": self._shareable_error()})
        unfinished = path.with_suffix(".tmp")
        unfinished.write_text(json.dumps(values, indent=1, allow_nan=False) + "\n", encoding="utf-8")
        return unfinished.replace(path)

    def _shareable_error(self) -> str | None:
        """The error without the user's text. It keeps what the supervisor put before the child's message."""
        if not (self.error and self._recorded_error):
            return self.error
        before, found, _ = self.error.partition(self._shown_error)
        return before + self._recorded_error if found else self._recorded_error
