"""Sends a run's figures to Weights & Biases or MLflow. Their own environment variables say where to."""

import importlib.util
import os
import secrets
import sys
import threading
import time
from collections.abc import Callable
from pathlib import Path
from queue import SimpleQueue
from typing import Any, Protocol

from megatrain.errors import InputError, first_line

CLOSING_SECONDS = 60  # how long the end of a run waits for a tracker
_PROJECT = "megatrain"
# By default, W&B sends all of these beside the figures.
_WANDB_PRIVACY = {
    "console": "off",  # what a run prints, which includes a row of the user's data
    "x_disable_meta": True,  # the program's path, its arguments, the working directory and the user's name
    "x_disable_stats": True,  # the machine's load, with the names of its disks
    "x_save_requirements": False,  # the installed packages
    "disable_git": True,  # the remote, the commit and the uncommitted changes
    "disable_code": True,
    "save_code": False,
    "host": _PROJECT,  # in place of the machine's name
    "program": _PROJECT,  # in place of its path
}


class _Client(Protocol):
    run_id: str

    def log(self, step: int, figures: dict[str, float]) -> None: ...

    def finish(self) -> None: ...


class _Wandb:
    def __init__(self, folder: Path, config: dict[str, Any], run_id: str | None) -> None:
        import wandb

        self.run_id = run_id or secrets.token_hex(6)
        self._run = wandb.init(
            project=os.environ.get("WANDB_PROJECT", _PROJECT),
            id=self.run_id,
            resume="allow",
            dir=folder,
            config=config,
            allow_val_change=True,
            settings=wandb.Settings(**_WANDB_PRIVACY),
        )
        # W&B's own step cannot go back, but a resumed run does, so the charts use our step.
        self._run.define_metric("*", step_metric="step")

    def log(self, step: int, figures: dict[str, float]) -> None:
        self._run.log({"step": step, **figures})

    def finish(self) -> None:
        self._run.finish()


class _Mlflow:
    def __init__(self, folder: Path, config: dict[str, Any], run_id: str | None) -> None:
        from mlflow import MlflowClient
        from mlflow.entities import Param

        self._client = client = MlflowClient()
        if run_id:
            client.update_run(run_id, status="RUNNING")
        else:
            name = os.environ.get("MLFLOW_EXPERIMENT_NAME", _PROJECT)
            known = client.get_experiment_by_name(name)
            run_id = client.create_run(known.experiment_id if known else client.create_experiment(name)).info.run_id
            groups = {group: values if isinstance(values, dict) else {"": values} for group, values in config.items()}
            keys = ((f"{group}.{key}".rstrip("."), value) for group in groups for key, value in groups[group].items())
            client.log_batch(run_id, params=[Param(key, str(value)) for key, value in keys if value is not None])
        self.run_id = str(run_id)

    def log(self, step: int, figures: dict[str, float]) -> None:
        from mlflow.entities import Metric

        now = int(time.time() * 1000)
        self._client.log_batch(self.run_id, [Metric(name, value, now, step) for name, value in figures.items()])

    def finish(self) -> None:
        self._client.set_terminated(self.run_id)


_CLIENTS: dict[str, Callable[[Path, dict[str, Any], str | None], _Client]] = {"wandb": _Wandb, "mlflow": _Mlflow}


def check_installed(names: list[str]) -> None:
    for name in names:
        if importlib.util.find_spec(name) is None:
            raise InputError(f'The tracker {name} is not installed. Install the extra: pip install ".[{name}]"')


class Tracker:
    """The client has a thread of its own, so that a run neither waits for it nor ends with it."""

    def __init__(self, name: str, folder: Path) -> None:
        self._name, self._folder = name, folder
        self._waiting: SimpleQueue[tuple[int, dict[str, float]] | None] = SimpleQueue()
        self._thread: threading.Thread | None = None

    def start(self, config: dict[str, Any], resumes: bool) -> None:
        self._thread = threading.Thread(target=self._serve, args=(config, resumes), daemon=True)
        self._thread.start()

    def log(self, step: int, figures: dict[str, float]) -> None:
        if self._thread and self._thread.is_alive():
            self._waiting.put((step, figures))

    def close(self) -> None:
        if self._thread:
            self._waiting.put(None)
            self._thread.join(CLOSING_SECONDS)
            if self._thread.is_alive():
                self._warn(f"it had not finished {CLOSING_SECONDS} seconds after the run")

    def _serve(self, config: dict[str, Any], resumes: bool) -> None:
        known = self._folder / f"{self._name}-run-id.txt"
        try:
            run_id = known.read_text().strip() if resumes and known.exists() else None
            client = _CLIENTS[self._name](self._folder, config, run_id)
            known.write_text(client.run_id)
            while logged := self._waiting.get():
                client.log(*logged)
            client.finish()
        except (Exception, SystemExit) as error:
            self._warn(first_line(error)[:300].rstrip("."))

    def _warn(self, cause: str) -> None:
        said = f"The tracker {self._name} failed: {cause}. The figures are still in {self._folder}."
        print(f"warning: {said}", file=sys.stderr)
