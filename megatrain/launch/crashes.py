"""Keeps the traceback of an error that nobody planned for. It names the user's folders, so no record holds it."""

import secrets
from datetime import UTC, datetime
from pathlib import Path

FOLDER = "logs"  # under `results_dir`
FAULTS = "faults"  # in a run's scratch folder: Python's stacks at a fatal signal


def log_traceback(results_dir: str, text: str) -> str:
    """Returns the words that tell the user of the crash."""
    name = f"{datetime.now(UTC):%Y%m%dT%H%M%S}-{secrets.token_hex(3)}.log"
    path = Path(results_dir).expanduser() / FOLDER / name
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_text(text, encoding="utf-8", errors="backslashreplace")
    except OSError:
        return text
    return f"The whole traceback is in {path}"
