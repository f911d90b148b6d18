"""Finds the files that `data.path` or `data.eval_path` stands for, without reading them."""

import glob
import hashlib
import re
from collections.abc import Sequence
from dataclasses import dataclass, field
from pathlib import Path

from megatrain.errors import InputError, listed

TRAINING = ("train",)
EVALUATION = ("validation", "test")
CHATML = "chatml"  # the value of `data.template` that names our own

FORMATS = (".jsonl", ".ndjson", ".json", ".csv", ".tsv", ".txt", ".md", ".parquet", ".arrow")
DOCUMENTS = (".txt", ".md")
COMPRESSIONS = {".gz": "gzip", ".bz2": "bz2", ".xz": "xz", ".zst": "zstd"}

_HUB_NAME = re.compile(r"[\w-]+/[\w.-]+")
_NOT_DATA = re.compile(
    r"(readme|licen[cs]e|copying|notice|changelog|citation|requirements)([-_.].*)?\.(txt|md)"
    r"|(dataset_(infos?|dict)|state)\.json"
)
# The words by which the Hugging Face hub tells splits apart.
_SPLIT_WORDS = {
    "train": "train|training",
    "validation": "validation|valid|val|dev",
    "test": "test|testing|eval|evaluation",
}


@dataclass(frozen=True)
class HubData:
    name: str
    subset: str | None
    splits: Sequence[str]  # the first that it has is read

    def __str__(self) -> str:
        return self.name


Part = Path | HubData  # a path is a file, or a folder that `save_to_disk` wrote


@dataclass
class Located:
    parts: list[Part] = field(default_factory=list)
    left_out: list[Path] = field(default_factory=list)
    from_folder: bool = False
    starts: list[int] = field(default_factory=list)  # for each name that was given, the place of its first part


def locate(paths: str | Sequence[str], splits: Sequence[str] = TRAINING, subset: str | None = None) -> Located:
    """Each of `paths` is a file, a folder, a glob or a hub data set. The first of `splits` that it has is taken."""
    located = Located()
    for name in [paths] if isinstance(paths, str) else paths:
        located.starts.append(len(located.parts))
        path = Path(name).expanduser()
        if path.is_dir():
            _add_folder(located, path, splits)
        elif not path.exists() and glob.has_magic(name):
            _add_matches(located, path, splits)
        elif not path.exists() and _HUB_NAME.fullmatch(name) and format_of(path) not in FORMATS:
            located.parts.append(HubData(name, subset, splits))
        else:
            located.parts.append(path)
    seen = set()
    for part in located.parts:
        if (key := identity(part)) in seen:
            raise InputError(f"{part} is named twice, so its rows would count double.")
        seen.add(key)
    located.left_out = [file for file in located.left_out if identity(file) not in seen]
    return located


def template_file(name: str) -> Path:
    return Path(__file__).with_name("chatml.jinja") if name == CHATML else Path(name).expanduser()


def identity(part: Part) -> str:
    return str(part.resolve()) if isinstance(part, Path) else repr(part)


def format_of(path: Path) -> str:
    """The ending in lower case, under any compression."""
    return (path.with_suffix("") if path.suffix.lower() in COMPRESSIONS else path).suffix.lower()


def content_digest(path: Path) -> str:
    """The hash of a file, or of all the files in a folder."""
    digest = hashlib.sha256()
    try:
        for file in _files_under(path) if path.is_dir() else [path]:
            with file.open("rb") as opened:
                digest.update(hashlib.file_digest(opened, "sha256").digest())
    except OSError as error:
        raise InputError(f"Cannot read the data file {path}: {error.strerror}.") from error
    return digest.hexdigest()


def first_split(name: object, found: Sequence[str], splits: Sequence[str]) -> str:
    for split in splits:
        if split in found:
            return split
    raise InputError(
        f"{name} has the splits {listed(found)}, but not {' or '.join(splits)}. Name the files that you mean."
    )


def _add_matches(located: Located, pattern: Path, splits: Sequence[str]) -> None:
    matches = sorted(map(Path, glob.glob(str(pattern), recursive=True)))  # noqa: PTH207 (the pattern may be absolute)
    if not matches:
        raise InputError(f"No file matches {pattern}.")
    if files := [match for match in matches if not match.is_dir()]:
        located.parts += _data_files(located, files, pattern)
    if "**" not in pattern.parts:  # which has found the folders' files already
        for folder in filter(Path.is_dir, matches):
            _add_folder(located, folder, splits)


def _add_folder(located: Located, folder: Path, splits: Sequence[str]) -> None:
    located.from_folder = True
    if (folder / "dataset_dict.json").exists():
        saved = sorted(path.name for path in folder.iterdir() if path.is_dir())
        folder /= first_split(folder, saved, splits)
        located.left_out += [folder.with_name(name) for name in saved if name != folder.name]
    if (folder / "state.json").exists() and (folder / "dataset_info.json").exists():
        located.parts.append(folder)
        return
    files = _data_files(located, _files_under(folder), folder)
    if split_of := _splits(folder, files):
        split = first_split(folder, sorted(set(split_of.values())), splits)
        located.left_out += [file for file in files if split_of.get(file) != split]
        files = [file for file in files if split_of.get(file) == split]
    copies: dict[Path, Path] = {}
    for file in files:
        stem = (file.with_suffix("") if file.suffix.lower() in COMPRESSIONS else file).with_suffix("")
        if copies.setdefault(stem, file) != file:
            raise InputError(f"{copies[stem]} and {file.name} look like two copies. Name the files that you mean.")
    located.parts += files


def _files_under(folder: Path) -> list[Path]:
    files = (path for path in sorted(folder.rglob("*")) if path.is_file())
    return [file for file in files if not any(part.startswith((".", "__")) for part in file.relative_to(folder).parts)]


def _data_files(located: Located, files: list[Path], shown: Path) -> list[Path]:
    """Beside files of any other format, plain text is taken for notes."""
    data = [file for file in files if format_of(file) in FORMATS and not _NOT_DATA.fullmatch(file.name.lower())]
    data = [file for file in data if format_of(file) not in DOCUMENTS] or data
    if not data:
        raise InputError(f"{shown} holds no data file ending in one of: {' '.join(FORMATS)}")
    located.left_out += sorted(set(files).difference(data))
    return data


def _splits(folder: Path, files: list[Path]) -> dict[Path, str]:
    """The split of each file that has one. It is empty if the folder has no splits."""
    split_of: dict[Path, str] = {}
    is_plain = False
    for file in files:
        names = file.relative_to(folder).as_posix().lower()
        for split, words in _SPLIT_WORDS.items():
            if re.search(rf"(^|[-_. /\d])({words})[-_. /\d]", names):
                split_of.setdefault(file, split)
                is_plain |= bool(re.search(rf"(^|/)({words})([-_]?\d+(-of-\d+\S*)?)?[./]", names))
    # A name such as train_schedules.jsonl among other topics is no sign of splits.
    by_chance = not is_plain and set(split_of.values()) == {"train"} and len(split_of) < len(files)
    # Nor are a few documents such as test_results.md among many others.
    by_chance |= all(format_of(file) in DOCUMENTS for file in files) and 2 * len(split_of) < len(files)
    return {} if by_chance else split_of
