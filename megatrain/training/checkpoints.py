"""Checkpoints of the engine's state. docs/fine-tuning.md describes the format."""

import fcntl
import hashlib
import json
import os
import re
import shutil
import weakref
from concurrent.futures import ThreadPoolExecutor
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Any, NoReturn

from safetensors import SafetensorError, safe_open
from safetensors.torch import save_file
from torch import Tensor

from megatrain.engine.engine import Engine
from megatrain.errors import InputError, MegaTrainError, first_line
from megatrain.training.folders import sync, writable

FORMAT_VERSION = 1
BYTES_PER_PARAMETER = 12

_MANIFEST = "manifest.json"
_COMPLETE = re.compile(r"step-\d{8,}")
_LEFT_OVER = ".step-*.partial"


@dataclass(frozen=True)
class Manifest:
    format_version: int
    step: int  # steps taken, skipped ones included; it fixes the schedule, the data order and the dropout masks
    updates: int  # steps applied, for Adam's bias correction
    model: dict[str, Any]
    data: dict[str, Any]
    files: dict[str, str | None]  # each file's SHA-256


class Checkpoints:
    """A folder of checkpoints, which this run has to itself. `model` and `data` say what they must belong to."""

    def __init__(self, folder: str, keep: int, model: dict[str, Any], data: dict[str, Any]) -> None:
        self.folder = writable(folder, f"checkpoint.dir={folder}")
        self._keep = keep
        self._model = model
        self._data = data
        descriptor = os.open(self.folder, os.O_RDONLY)
        self.release = weakref.finalize(self, os.close, descriptor)
        try:
            fcntl.flock(descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except BlockingIOError as error:
            raise InputError(f"Another run is using checkpoint.dir={folder}.") from error
        if (self.folder / _MANIFEST).exists():
            raise InputError(f"{folder} is one checkpoint. Set checkpoint.dir to the folder that holds it.")
        self._latest = next(reversed(self.complete()), None)
        self._manifest = None if self._latest is None else self._verified(self._latest)
        self.step = self._manifest.step if self._manifest else 0

    def complete(self) -> list[Path]:
        """Oldest first. A checkpoint gets such a name only once all of it is on disk."""
        return sorted(filter(lambda path: _COMPLETE.fullmatch(path.name), self.folder.iterdir()), key=_step_of)

    def restore(self, engine: Engine) -> None:
        if self._latest is None or self._manifest is None:
            return
        places: dict[str, Path] = {}
        for name in self._manifest.files:
            with safe_open(self._latest / name, "pt") as file:
                places |= dict.fromkeys(file.keys(), self._latest / name)

        def read(key: str) -> Tensor:
            with safe_open(places[key], "pt") as file:  # a file that stayed mapped would count as memory
                return file.get_tensor(key)

        engine.load_state(read, steps=self._manifest.step, updates=self._manifest.updates)

    def save(self, engine: Engine, step: int) -> Path:
        final = self.folder / f"step-{step:08d}"
        partial = _partial(final)
        try:
            for left_over in self.folder.glob(_LEFT_OVER):
                shutil.rmtree(left_over)
            partial.mkdir()
            files: dict[str, str | None] = {}
            for tensors in engine.state_parts():
                path = partial / f"part-{len(files):05d}.safetensors"
                save_file(tensors, path)
                del tensors  # before the next is made
                sync(path)
                files[path.name] = _checksum(path)
            manifest = asdict(Manifest(FORMAT_VERSION, step, engine.updates, self._model, self._data, files))
            (partial / _MANIFEST).write_text(json.dumps({**manifest, "checksum": _digest(manifest)}, indent=1))
            sync(partial / _MANIFEST)
            sync(partial)
            partial.rename(final)
            sync(self.folder)
        except (OSError, SafetensorError) as error:
            shutil.rmtree(partial, ignore_errors=True)
            raise MegaTrainError(
                f"Could not save {final}: {first_line(error)}. Earlier checkpoints are kept."
            ) from error
        for old in self.complete()[: -self._keep]:
            shutil.rmtree(old.rename(_partial(old)))  # renamed first, so that half of it is never taken for a whole
        self.step = step
        return final

    def _verified(self, checkpoint: Path) -> Manifest:
        try:
            stored = json.loads((checkpoint / _MANIFEST).read_bytes())
            if stored["format_version"] > FORMAT_VERSION:
                raise InputError(f"{checkpoint} has the newer format {stored['format_version']}. Upgrade MegaTrain.")
            if stored.pop("checksum") != _digest(stored):
                _refuse_damaged(checkpoint, _MANIFEST)
            manifest = Manifest(**stored)
        except InputError:
            raise
        except (OSError, ValueError, KeyError, TypeError):
            _refuse_damaged(checkpoint, _MANIFEST)
        if manifest.step != _step_of(checkpoint):
            raise InputError(f"{checkpoint} was saved at step {manifest.step}. Give it its old name back.")
        for ours, theirs, what in (
            (self._model, manifest.model, "another model"),
            (self._data, manifest.data, "other data"),
        ):
            if differences := [
                f"{key} was {theirs[key]}, not {ours.get(key)}" for key in theirs if theirs[key] != ours.get(key)
            ]:
                raise InputError(
                    f"{checkpoint} belongs to {what} ({'; '.join(differences)}). Use another checkpoint.dir."
                )
        with ThreadPoolExecutor() as pool:
            found = pool.map(_checksum, [checkpoint / name for name in manifest.files])
            for (name, expected), checksum in zip(manifest.files.items(), found, strict=True):
                if checksum != expected:
                    _refuse_damaged(checkpoint, name)
        return manifest


def _refuse_damaged(checkpoint: Path, file: str) -> NoReturn:
    raise InputError(
        f"{checkpoint} is damaged: {file} is missing or has changed. Move that checkpoint away to resume from the one "
        "before it."
    )


def _step_of(checkpoint: Path) -> int:
    return int(checkpoint.name.removeprefix("step-"))


def _partial(checkpoint: Path) -> Path:
    return checkpoint.with_name(f".{checkpoint.name}.partial")


def _digest(values: dict[str, Any]) -> str:
    return hashlib.sha256(json.dumps(values, sort_keys=True).encode()).hexdigest()


def _checksum(path: Path) -> str | None:
    if not path.is_file():
        return None
    with path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()
