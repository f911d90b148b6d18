"""A folder of checkpoints: which one resumes, and which are kept."""

import json
import math
import re
import secrets
import shutil
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager, nullcontext, suppress
from dataclasses import asdict, replace
from datetime import date
from itertools import chain
from pathlib import Path
from typing import Any, NamedTuple, Protocol

from safetensors import SafetensorError
from torch import Tensor

from megatrain.errors import InputError, MegaTrainError, first_line, listed
from megatrain.hardware.ranks import ALONE, Ranks
from megatrain.saving.checkpoint import (
    FORMAT_VERSION,
    MANIFEST,
    Checkpoint,
    Manifest,
    Notes,
    read_notes,
    write_manifest,
    write_parts,
)
from megatrain.saving.export import Origin
from megatrain.saving.folders import sync
from megatrain.saving.identity import DATE, Identity

PART_ELEMENTS = 2**24  # a file is closed once it holds this many, which bounds the memory that saving and loading take
DEFAULT_KEEP = 2

_COMPLETE = re.compile(r"step-\d{8,}")
_LEFT_OVER = ".step-*.partial"
_BEST = "best.json"


class State(Protocol):
    """The object whose state is saved. `Engine` documents these methods."""

    @property
    def updates(self) -> int: ...

    def state_parts(self, most_elements: int | None = None, on_host: bool = True) -> Iterator[dict[str, Tensor]]: ...

    def load_state(self, read: Callable[[str], Iterable[tuple[int, Tensor]]], *, steps: int, updates: int) -> None: ...


class Best(NamedTuple):
    step: int
    loss: float
    rows: str  # the fingerprint of those that were evaluated


class Checkpoints:
    """A folder that the caller has to itself. Opening it refuses the checkpoints of another `owner`.

    A given `keep` holds for all of them. Without one, those that an earlier run chose to keep are never removed.
    """

    def __init__(
        self,
        folder: Path,
        keep: int | None,
        owner: Identity,
        origin: Origin,
        ranks: Ranks = ALONE,
        default_keep: int = DEFAULT_KEEP,
    ) -> None:
        self.folder, self.keep = folder, keep or default_keep
        self._chosen_keep, self._owner, self._origin, self._ranks = keep, owner, origin, ranks
        if ranks.count > 1:
            _check_shared(folder, ranks)
        self.latest = find(folder) if complete(folder) else None  # at the start
        self.warning = owner.check(self.latest.path, self.latest.manifest) if self.latest else None
        self.step = self.latest.manifest.step if self.latest else 0
        self._bests = _read_bests(folder)
        self._spared = set() if keep else self._kept_by_choice()

    @property
    def best(self) -> Best | None:
        """The best checkpoint on the rows that were evaluated last."""
        return next(iter(self._bests), None)

    def best_on(self, rows: str) -> Best | None:
        return next((best for best in self._bests if best.rows == rows), None)

    def restore(self, engine: State) -> None:
        """Load the latest checkpoint, which should have been verified."""
        if self.latest:
            # Each of several ranks needs only some of the files.
            reading = self.latest.reading_ahead() if self._ranks.count == 1 else nullcontext(self.latest.pieces)
            with reading as pieces:
                engine.load_state(pieces, steps=self.step, updates=self.latest.manifest.updates)

    def save(self, engine: State, step: int, more: dict[str, Tensor] | None = None, notes: Notes | None = None) -> Path:
        final, owner, ranks = self.path_of(step), self._owner, self._ranks
        partial = _partial(final)

        def begin() -> None:
            self._remove_left_overs()
            partial.mkdir()

        def finish() -> None:
            described = (owner.model, owner.data, files, owner.optimizer, asdict(self._origin))
            manifest = Manifest(FORMAT_VERSION, step, engine.updates, *described)
            write_manifest(partial, manifest, owner.config, replace(notes or Notes(), keep=self._chosen_keep))
            partial.rename(final)
            sync(self.folder)

        with _failing_clearly(final):
            ranks.on_first(begin)
            parts = chain(
                engine.state_parts(PART_ELEMENTS, on_host=False), [dict(more)] if more and ranks.is_first else []
            )
            files = dict(item for own in ranks.gather(write_parts(partial, parts, ranks)) for item in own.items())
            ranks.on_first(finish)
        self.step = step
        ranks.on_first(self._remove_old)
        return final

    def is_better(self, candidate: Best) -> bool:
        """Losses on other rows cannot be compared, so each set of rows has its own best."""
        best = self.best_on(candidate.rows)
        return math.isfinite(candidate.loss) and (not best or candidate.loss < best.loss)

    def keep_as_best(self, best: Best) -> None:
        """Mark a checkpoint as the best. Its step must have been saved already."""
        self._bests = [best, *(other for other in self._bests if other.rows != best.rows)]
        self._ranks.on_first(lambda: _write_bests(self.folder, self._bests))
        self._ranks.on_first(self._remove_old)

    def path_of(self, step: int) -> Path:
        return self.folder / f"step-{step:08d}"

    def replaceable(self) -> list[Path]:
        """The checkpoints that count towards `keep`, oldest first."""
        return [path for path in complete(self.folder) if path not in self._spared]

    def remove_unless_kept(self) -> None:
        """Empty the folder, unless the user has said in any run how many to keep."""

        def remove() -> None:
            paths = complete(self.folder)
            if not self._chosen_keep and not any((read_notes(path) or Notes()).keep for path in paths):
                (self.folder / _BEST).unlink(missing_ok=True)
                for path in paths:
                    _remove(path)
                self._remove_left_overs()

        self._ranks.on_first(remove)

    def _kept_by_choice(self) -> set[Path]:
        notes = {path: read_notes(path) for path in complete(self.folder)}
        chosen = {path for path, noted in notes.items() if noted and (noted.keep or 0) > self.keep}
        # An earlier release noted no choice, but more checkpoints than its default show that there was one.
        unnoted = {path for path, noted in notes.items() if not noted} - self._best_paths()
        return chosen | unnoted if len(unnoted) > DEFAULT_KEEP else chosen

    def _best_paths(self) -> set[Path]:
        return {self.path_of(best.step) for best in self._bests}

    def _remove_old(self) -> None:
        """Remove the checkpoints beyond `keep`. One from a run that may have diverged never pushes out a sound one."""
        paths = self.replaceable()
        sound = [path for path in paths if (read_notes(path) or Notes()).diverged is False]
        for old in set(paths) - {*paths[-self.keep :], *sound[-self.keep :], *self._best_paths()}:
            _remove(old)

    def _remove_left_overs(self) -> None:
        for left_over in self.folder.glob(_LEFT_OVER):
            shutil.rmtree(left_over)


def find(folder: Path, step: int | str | None = None) -> Checkpoint:
    """`step` is a number, "best", or None for the latest."""
    kept = {_step_of(path): path for path in complete(folder)}
    if not kept:
        raise InputError(f"{folder} holds no checkpoint.")
    if step == "best":
        if not (bests := _read_bests(folder)):
            raise InputError(f"{folder} has no best checkpoint. A run keeps one with checkpoint.keep_best=true.")
        step = bests[0].step
    if (number := max(kept) if step is None else int(step)) not in kept:
        raise InputError(f"{folder} has no checkpoint of step {step}. It has {listed(kept, 20)}.")
    checkpoint = Checkpoint(kept[number])
    if checkpoint.manifest.step != number:
        raise InputError(f"{checkpoint.path} was saved at step {checkpoint.manifest.step}. Give it its old name back.")
    return checkpoint


def complete(folder: Path) -> list[Path]:
    """The complete checkpoints, oldest first. A checkpoint gets its final name only once all of it is on disk."""
    if (folder / MANIFEST).exists():
        raise InputError(f"{folder} is one checkpoint. Set checkpoint.dir to the folder that holds it.")
    return sorted(filter(lambda path: _COMPLETE.fullmatch(path.name), folder.glob("step-*")), key=_step_of)


def saved_data(folder: str) -> dict[str, Any]:
    """What the latest checkpoint here says of its run's data, or nothing if there is none."""
    with suppress(ValueError, KeyError, TypeError):  # opening the checkpoint reports any damage
        return find(Path(folder).expanduser()).manifest.data
    return {}


def template_date(folder: str) -> date | None:
    """The date that the chat template was told in the run that saved here. A resumed run must tell it the same."""
    saved = saved_data(folder)
    return date.fromisoformat(saved[DATE]) if DATE in saved else None


def _remove(checkpoint: Path) -> None:
    shutil.rmtree(checkpoint.rename(_partial(checkpoint)))  # renamed first, so that half is never taken for a whole


def _write_bests(folder: Path, bests: list[Best]) -> None:
    latest, *others = (best._asdict() for best in bests)
    with _failing_clearly(path := folder / _BEST):
        (partial := _partial(path)).write_text(json.dumps({**latest, "others": others} if others else latest))
        sync(partial)
        partial.replace(path)
        sync(folder)


def _read_bests(folder: Path) -> list[Best]:
    """The best checkpoints, latest first. Those that were moved away are left out."""
    if not (path := folder / _BEST).exists():
        return []
    try:
        latest = dict(json.loads(path.read_bytes()))
        others = latest.pop("others", [])
        bests = [Best(**fields) for fields in (latest, *others)]
    except (OSError, ValueError, TypeError) as error:
        raise InputError(f"{path} is damaged. Without it, the best checkpoint is no longer kept.") from error
    return [best for best in bests if best.step in map(_step_of, complete(folder))]


def _check_shared(folder: Path, ranks: Ranks) -> None:
    """Each rank writes its own part of a checkpoint, and may later read any other."""
    mark = folder / ranks.gather(f".shared-{secrets.token_hex(8)}")[0]
    ranks.on_first(mark.touch)
    sees = ranks.gather(mark.exists())
    ranks.on_first(mark.unlink)
    if not all(sees):
        raise InputError(f"Rank {sees.index(False)} sees another {folder} than rank 0. Use a shared file system.")


@contextmanager
def _failing_clearly(path: Path) -> Iterator[None]:
    try:
        yield
    except (OSError, SafetensorError) as error:
        shutil.rmtree(_partial(path), ignore_errors=True)
        raise MegaTrainError(f"Could not save {path}: {first_line(error)}. Earlier checkpoints are kept.") from error


def _step_of(checkpoint: Path) -> int:
    return int(checkpoint.name.removeprefix("step-"))


def _partial(path: Path) -> Path:
    return path.with_name(f".{path.name}.partial")
