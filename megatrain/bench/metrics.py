"""Writes each step's figures as they come, as JSON lines and for TensorBoard."""

import json
import math
from pathlib import Path
from typing import Any


class Metrics:
    def __init__(self, folder: Path) -> None:
        from tensorboard.summary import Writer  # only runs that keep metrics pay for the import

        self._lines = (folder / "metrics.jsonl").open("a", buffering=1)
        self._board = Writer(str(folder))

    def add(self, fields: dict[str, Any]) -> None:
        """Take in one of the child's reports."""
        if step := fields.get("step"):
            figures = {name: step[name] for name in ("loss", "grad_norm", "lr")}
            self._write(step["number"], {**figures, "tokens_per_second": step["tokens"] / step["seconds"]})
        if evaluation := fields.get("evaluation"):
            self._write(evaluation["step"], {"eval_loss": evaluation["loss"]})

    def close(self) -> None:
        self._lines.close()
        self._board.close()

    def _write(self, step: int, figures: dict[str, float]) -> None:
        plain = {name: value if math.isfinite(value) else None for name, value in figures.items()}
        print(json.dumps({"step": step, **plain}), file=self._lines)
        for name, value in figures.items():
            self._board.add_scalar(name, value, step)
