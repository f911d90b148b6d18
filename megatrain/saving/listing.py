"""Tells the files that an export wrote from those that the user wrote or edited, which are never replaced."""

import hashlib
import os
from pathlib import Path

from transformers.utils import SAFE_WEIGHTS_INDEX_NAME

from megatrain.saving.model_files import describes_the_model
from megatrain.saving.swap import files_in

LISTING = ".megatrain-export"  # a line for each file: its name, a tab and its checksum

_SAMPLE_BYTES = 2**20


class Listing:
    """What a folder holds now."""

    def __init__(self, folder: Path) -> None:
        self._folder = folder
        path = folder / LISTING
        lines = (line.partition("\t") for line in (path.read_text().splitlines() if path.exists() else []))
        self._written = {name: checksum for name, _, checksum in lines if not _leaves_folder(name)}
        self.ours = {name for name in self._written if self._is_unchanged(name)}
        self.ours |= {LISTING} if path.exists() else set()

    def foreign_weights(self) -> list[str]:
        found = [*self._folder.glob("*.safetensors"), self._folder / SAFE_WEIGHTS_INDEX_NAME]
        return sorted(path.name for path in found if self._is_theirs(path.name))

    def in_the_way(self, new: Path) -> list[str]:
        """The user's files that have the name of one in `new`, and another content."""
        theirs = filter(self._is_theirs, files_in(new))
        return [name for name in theirs if _checksum(self._folder / name) != _checksum(new / name)]

    def disagreeing(self, new: Path) -> list[str]:
        """The user's files that would misdescribe the new weights. An edit of the very file that is due does not."""
        binding = filter(describes_the_model, self.in_the_way(new))
        return self.foreign_weights() + [name for name in binding if self._written.get(name) != _checksum(new / name)]

    def make_way(self, new: Path) -> None:
        """Rename or drop the files in `new` whose names the user has taken, and add the listing."""
        differing, due = self.in_the_way(new), {name: _checksum(new / name) for name in files_in(new)}
        for name in filter(self._is_theirs, list(due)):
            if name in differing and not self._is_theirs(beside(name)) and "/" not in name:
                due[beside(name)] = due[name]
                (new / name).replace(new / beside(name))
            else:
                (new / name).unlink()
            if name not in differing:  # if it were listed, the user's equal file would be taken for ours
                del due[name]
        (new / LISTING).write_text("".join(f"{name}\t{checksum}\n" for name, checksum in due.items()))

    def _is_theirs(self, name: str) -> bool:
        return name not in self.ours and (self._folder / name).exists()

    def _is_unchanged(self, name: str) -> bool:
        path = self._folder / name
        if not path.is_file():
            return False
        if self._written[name]:
            return self._written[name] == _checksum(path)
        # An earlier release listed only names, and did so after it had written the files.
        is_weights = name.endswith(".safetensors") or name == SAFE_WEIGHTS_INDEX_NAME
        return is_weights or path.stat().st_mtime_ns <= (self._folder / LISTING).stat().st_mtime_ns


def beside(name: str) -> str:
    """The name under which the export writes a file whose own name the user has taken."""
    return f"{name}.megatrain"


def _leaves_folder(name: str) -> bool:
    return Path(name).is_absolute() or ".." in Path(name).parts


def _checksum(path: Path) -> str | None:
    """A file's checksum. Only a shard's two ends are read, since all of a large model would take minutes."""
    if not path.is_file():
        return None
    with path.open("rb") as file:
        if path.suffix != ".safetensors":
            return hashlib.file_digest(file, "sha256").hexdigest()
        start = file.read(_SAMPLE_BYTES)
        file.seek(-len(start), os.SEEK_END)
        return hashlib.sha256(start + file.read()).hexdigest()
