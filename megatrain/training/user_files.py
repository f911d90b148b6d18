"""Loads what a key names as FILE.py:NAME."""

import importlib.util
import sys
import traceback
from functools import cache
from pathlib import Path
from types import ModuleType

from megatrain.errors import InputError, first_line


def load_named(named: str, key: str) -> object:
    file, _, name = named.rpartition(":")
    path = Path(file).expanduser().resolve()
    if not path.is_file():
        raise InputError(f"{key} names the file {file}, which does not exist.")
    try:
        module = _module(path, path.stat().st_mtime_ns)
    except (Exception, SystemExit) as error:
        said = first_line(error)
        raise InputError(f"Cannot load {key} from {place_in(path, error)}: {type(error).__name__}: {said}").quoting(
            said
        ) from error
    if (found := getattr(module, name, None)) is None:
        raise InputError(f"{key} names {name}, which {file} does not define.")
    return found


def place_in(path: Path, error: BaseException) -> str:
    """The file's name, with the last of its lines that the error passed through."""
    lines = [frame.lineno for frame in traceback.extract_tb(error.__traceback__) if frame.filename == str(path)]
    return f"{path.name}, line {lines[-1]}" if lines else path.name


@cache
def _module(path: Path, changed_ns: int) -> ModuleType:
    """Runs the file once for each version of it. It may import the files beside it, which hide no installed module."""
    if str(path.parent) not in sys.path:
        sys.path.append(str(path.parent))
    # Its own worker processes can import it only under its own name.
    known = importlib.util.find_spec(path.stem) if path.stem.isidentifier() else None
    name = path.stem if known and known.origin == str(path) else f"_megatrain_user_{path.stem}"
    spec = importlib.util.spec_from_file_location(name, path)
    assert spec and spec.loader
    sys.modules[name] = module = importlib.util.module_from_spec(spec)  # a dataclass looks its module up there
    spec.loader.exec_module(module)
    return module
