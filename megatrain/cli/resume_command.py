"""The command that goes on with a stopped run."""

import re
import shlex
import sys
from pathlib import Path

from hydra.core.override_parser.types import Quote, QuotedString

from megatrain.config.schema import Config
from megatrain.launch.launchers import launched_rank


def typed_command() -> list[str]:
    program = Path(sys.argv[0])
    if program.name == "__main__.py":
        return [sys.executable, "-m", program.parent.name, *sys.argv[1:]]
    return [sys.executable, *sys.argv] if program.suffix == ".py" else list(sys.argv)


def job_command(typed: list[str], overrides: list[str], config: Config) -> list[str]:
    """One job of the sweep that was `typed`, as a run of its own."""
    program = typed[: 1 if typed[0] != sys.executable else 3 if typed[1] == "-m" else 2]
    folders = [_override(key, value) for key in ("export_dir", "metrics_dir") if (value := getattr(config, key))]
    alone = ["hydra.mode=RUN"] if any(word.startswith("experiment=") for word in overrides) else []
    alone += ["measure.repeats=1"] if config.measure.repeats > 1 else []
    return [*program, *overrides, *folders, *alone]


def how_to_resume(command: list[str], checkpoints: str) -> str:
    setting = _override("checkpoint.dir", checkpoints)
    if launched_rank() is not None:
        return f"To resume, repeat the launcher's command with {shlex.quote(setting)}"
    words = [word for word in command if not word.startswith("checkpoint.dir=")]
    # Hydra wants all overrides in one stretch, with no option between them.
    places = [place + 1 for place, word in enumerate(words) if "=" in word and not word.startswith("-")]
    words.insert(max(places, default=len(words)), setting)
    return f"To resume:\n  {shlex.join(words)}"


def _override(key: str, path: str) -> str:
    is_plain = re.fullmatch(r"[A-Za-z0-9_./-]+", path)
    return f"{key}={path if is_plain else QuotedString(path, Quote.double).with_quotes()}"
