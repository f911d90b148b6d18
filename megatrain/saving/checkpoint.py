"""One checkpoint: its files, and the manifest that vouches for them. docs/formats.md describes the format."""

import hashlib
import itertools
import json
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from dataclasses import asdict, dataclass, field, replace
from functools import cached_property
from pathlib import Path
from typing import Any, NoReturn

import torch
from safetensors import safe_open
from torch import Tensor
from transformers import PreTrainedConfig

from megatrain.errors import InputError
from megatrain.hardware.ranks import ALONE, Ranks
from megatrain.saving.folders import sync
from megatrain.saving.writing import Writer

FORMAT_VERSION = 2
FIRST_OPTIMIZER = {"optim.name": "adamw", "system.moments": "fp32"}  # the only one of format 1, which does not name it
MANIFEST = "manifest.json"

_NOTES = "run.json"
_FILES_AHEAD = 4


@dataclass(frozen=True)
class Manifest:
    format_version: int
    step: int  # steps taken, skipped ones included; it fixes the schedule, the data order and the dropout masks
    updates: int  # steps applied, for Adam's bias correction
    model: dict[str, Any]
    data: dict[str, Any]
    files: dict[str, str | None]  # each file's SHA-256
    optimizer: dict[str, Any] = field(default_factory=FIRST_OPTIMIZER.copy)
    origin: dict[str, Any] | None = None  # the fields of `export.Origin`


@dataclass(frozen=True)
class Notes:
    """What a checkpoint knows of the run that saved it. One of an earlier release has the defaults."""

    settings: dict[str, Any] = field(default_factory=dict)  # by dotted key
    keep: int | None = None  # how many checkpoints the user chose to keep
    start: tuple[int, float] | None = None  # the step and the value of the run's first loss
    diverged: bool | None = False  # None if the run failed before it could tell


def read_notes(checkpoint: Path) -> Notes | None:
    """The checkpoint's notes, or None if they cannot be read. `Checkpoint.verify` finds any damage."""
    try:
        stored = json.loads((checkpoint / _NOTES).read_bytes())
        return Notes(**{name: stored[name] for name in Notes.__dataclass_fields__})
    except (OSError, ValueError, KeyError, TypeError):
        return None


class Checkpoint:
    """Opening one checks its manifest. `verify` checks its other files, which means reading them all."""

    def __init__(self, path: Path) -> None:
        self.path = path
        try:
            stored = json.loads((path / MANIFEST).read_bytes())
            if stored["format_version"] > FORMAT_VERSION:
                raise InputError(f"{path} has the newer format {stored['format_version']}. Upgrade MegaTrain.")
            if stored.pop("checksum") != _digest(stored):
                self._refuse_damaged(MANIFEST)
            self.manifest = Manifest(**stored)
        except InputError:
            raise
        except (OSError, ValueError, KeyError, TypeError):
            self._refuse_damaged(MANIFEST)
        self.notes = read_notes(path) or Notes()

    def verify(self, ranks: Ranks = ALONE) -> None:
        files = self.manifest.files
        own = list(files)[ranks.index :: ranks.count]
        with ThreadPoolExecutor() as pool:
            found = pool.map(_checksum, [self.path / name for name in own])
            damaged = next((name for name, checksum in zip(own, found, strict=True) if checksum != files[name]), None)
        if damaged := next(filter(None, ranks.gather(damaged)), None):
            self._refuse_damaged(damaged)

    def __contains__(self, key: str) -> bool:
        return key in self._pieces

    def pieces(self, key: str) -> Iterator[tuple[int, Tensor]]:
        """The stored pieces of a flattened tensor, each with the index at which it starts."""
        for path, stored, start in self._pieces.get(key, []):
            with safe_open(path, "pt") as file:  # a file that stayed mapped would count as memory
                yield start, file.get_tensor(stored).flatten()

    @contextmanager
    def reading_ahead(self) -> Iterator[Callable[[str], Iterator[tuple[int, Tensor]]]]:
        """`pieces` for a caller that reads all keys in their saved order. Threads read the next files early."""
        paths = [self.path / name for name in self.manifest.files]
        places, requested = {path: place for place, path in enumerate(paths)}, set()

        def pieces(key: str) -> Iterator[tuple[int, Tensor]]:
            for (path, *_), piece in zip(self._pieces.get(key, []), self.pieces(key), strict=True):
                for later in paths[places[path] + 1 : places[path] + 1 + _FILES_AHEAD]:
                    if later not in requested:
                        requested.add(later)
                        pool.submit(_read_through, later)
                yield piece

        with ThreadPoolExecutor(_FILES_AHEAD) as pool:
            yield pieces

    def tensor(self, key: str, shape: torch.Size, dtype: torch.dtype) -> Tensor:
        whole, filled = torch.empty(shape.numel(), dtype=dtype), 0
        for start, values in self.pieces(key):
            filled += len(values)
            if start + len(values) <= len(whole):
                whole[start : start + len(values)] = values
        if filled != len(whole):
            raise InputError(f"{key} has {filled:,} elements in {self.path}, and not {len(whole):,}.")
        return whole.view(shape)

    @cached_property
    def _pieces(self) -> dict[str, list[tuple[Path, str, int]]]:
        pieces = defaultdict(list)
        for path in (self.path / name for name in self.manifest.files if name.endswith(".safetensors")):
            with safe_open(path, "pt") as file:
                for stored in file.keys():  # noqa: SIM118
                    key, _, start = stored.partition("@")
                    pieces[key].append((path, stored, int(start or 0)))
        return dict(pieces)

    def _refuse_damaged(self, file: str) -> NoReturn:
        raise InputError(
            f"{self.path} is damaged: {file} is missing or has changed. Move that checkpoint away to resume from the "
            "one before it."
        )


def write_parts(folder: Path, parts: Iterable[dict[str, Tensor]], ranks: Ranks) -> dict[str, str | None]:
    """Empties each part as it goes. Returns each file's checksum."""
    with Writer(hashes=True) as writer:
        numbers = itertools.count(ranks.index, ranks.count)
        for tensors in parts:
            writer.write(folder / f"part-{next(numbers):05d}.safetensors", tensors)
    return writer.checksums


def write_manifest(folder: Path, manifest: Manifest, config: PreTrainedConfig, notes: Notes) -> None:
    """Write the manifest, the run's notes, and the model's configuration, which an export needs."""
    config.to_json_file(folder / "config.json")
    (folder / _NOTES).write_text(json.dumps(asdict(notes), indent=1))
    files = dict(manifest.files)
    for name in ("config.json", _NOTES):
        sync(folder / name)
        files[name] = _checksum(folder / name)
    fields = asdict(replace(manifest, files=files))
    (folder / MANIFEST).write_text(json.dumps({**fields, "checksum": _digest(fields)}, indent=1))
    sync(folder / MANIFEST)
    sync(folder)


def _digest(values: dict[str, Any]) -> str:
    return hashlib.sha256(json.dumps(values, sort_keys=True).encode()).hexdigest()


def _read_through(path: Path) -> None:
    buffer = bytearray(2**20)
    with path.open("rb", buffering=0) as file:
        while file.readinto(buffer):
            pass


def _checksum(path: Path) -> str | None:
    if not path.is_file():
        return None
    with path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()
