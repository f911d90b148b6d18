"""Reads rows from a file, a folder or a hub data set, one at a time."""

import csv
import glob
import itertools
import json
import re
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any, TextIO

from megatrain.errors import InputError, first_line

MOST_ROW_CHARACTERS = 64_000_000  # a document of 512K tokens has about 2 million
MOST_ARRAY_BYTES = 2 * 10**9  # a JSON array, unlike the other formats, has to be parsed whole

Placed = Iterator[tuple[str, dict[str, Any]]]  # rows, each with its place for messages

_HUB_NAME = re.compile(r"[\w-]+/[\w.-]+")
_SUFFIXES = (".jsonl", ".ndjson", ".json", ".csv", ".tsv", ".txt", ".parquet")
_HEADER_WITHIN = 20  # lines


def read_rows(
    path: str, layouts: Sequence[Sequence[str]] = (), splits: Sequence[str] = ("train",), subset: str | None = None
) -> Placed:
    """Column names are put in lower case, and null cells are left out.

    A CSV file's header is the first line that holds one of the `layouts`. Of a folder or hub data set, the first of
    `splits` that it has is read.
    """
    local = Path(path).expanduser()
    rows: Placed
    if local.is_dir():
        rows = (row for file in _split_files(local, splits) for row in _read_file(file, layouts))
    elif not local.exists() and _HUB_NAME.fullmatch(path) and local.suffix.lower() not in _SUFFIXES:
        rows = _read_with_datasets(path, splits, path=path, name=subset)
    else:
        rows = _read_file(local, layouts)
    for place, row in rows:
        columns = {key.strip().lower(): value for key, value in row.items() if value is not None}
        if len(columns) < sum(value is not None for value in row.values()):
            raise InputError(f"{place}: two columns have the same name, apart from letter case or spaces.")
        yield place, columns


def _read_file(path: Path, layouts: Sequence[Sequence[str]]) -> Placed:
    suffix = path.suffix.lower()
    try:
        with path.open(encoding="utf-8-sig") as file:
            if suffix == ".parquet":
                yield from _read_with_datasets(str(path), ["train"], path="parquet", data_files=glob.escape(str(path)))
            elif suffix in (".csv", ".tsv"):
                yield from _read_csv(path, _lines(path, file), layouts)
            elif suffix == ".txt":
                lines = enumerate(_lines(path, file), start=1)
                yield from ((f"{path}, line {n}", {"text": line.rstrip("\n")}) for n, line in lines if line.strip())
            else:
                yield from _read_json(path, file)
    except UnicodeDecodeError as error:
        raise InputError(f"{path} is not UTF-8 text. Save it as UTF-8, in one of: {' '.join(_SUFFIXES)}") from error
    except OSError as error:
        raise InputError(f"Cannot read the data file {path}: {error.strerror}.") from error


def _lines(path: Path, file: TextIO) -> Iterator[str]:
    for number, line in enumerate(iter(lambda: file.readline(MOST_ROW_CHARACTERS + 1), ""), start=1):
        if len(line) > MOST_ROW_CHARACTERS:
            raise InputError(f"{path}, line {number}: a row may have {MOST_ROW_CHARACTERS:,} characters at most.")
        yield line


def _read_json(path: Path, file: TextIO) -> Placed:
    """One array of objects, or one object a line, whichever the file holds."""
    is_array = file.read(4096).lstrip().startswith("[")
    file.seek(0)
    if is_array and path.stat().st_size > MOST_ARRAY_BYTES:
        raise InputError(f"{path} is a JSON array of over {MOST_ARRAY_BYTES / 1e9:g} GB. Save it as one object a line.")
    if is_array:
        rows = ((f"row {number}", row) for number, row in enumerate(_parse(path, file.read(), 1), start=1))
    else:
        lines = enumerate(_lines(path, file), start=1)
        rows = ((f"line {number}", _parse(path, line.rstrip(), number)) for number, line in lines if line.strip())
    for place, row in rows:
        if not isinstance(row, dict):
            raise InputError(f"{path}, {place}: the file must hold one JSON object a line, or an array of objects.")
        yield f"{path}, {place}", row


def _parse(path: Path, text: str, line: int) -> Any:
    try:
        return json.loads(text)
    except (ValueError, RecursionError) as error:
        line += getattr(error, "lineno", 1) - 1
        cause = getattr(error, "msg", "too large or too deeply nested")
        raise InputError(
            f"{path}, line {line}: not valid JSON ({cause}). The file must hold one JSON object a line, or an array."
        ) from error


def _read_csv(path: Path, lines: Iterator[str], layouts: Sequence[Sequence[str]]) -> Placed:
    csv.field_size_limit(MOST_ROW_CHARACTERS)
    head = list(itertools.islice(lines, _HEADER_WITHIN))
    skipped, delimiter = _find_header(head, layouts)
    spaced = bool(head) and 0 < head[skipped].count(f"{delimiter} ") == head[skipped].count(delimiter)
    rest = itertools.chain(head[skipped:], lines)
    reader = csv.reader(rest, delimiter=delimiter, skipinitialspace=spaced, strict=True)
    line = skipped + 1
    try:
        header = next(reader, [])
        names = [name.strip().lower() for name in header if name.strip()]
        if len(set(names)) < len(names):
            raise InputError(f"{path}, line {line}: two columns have the same name.")
        line = skipped + reader.line_num + 1
        for cells in reader:
            if any(cell.strip() for cell in cells) and cells != header:  # joined files repeat their header
                if any(cells[len(header) :]):
                    raise InputError(f"{path}, line {line}: there are more cells than columns. Is a quote missing?")
                padded = itertools.zip_longest(header, cells[: len(header)], fillvalue="")
                yield f"{path}, line {line}", {name: cell for name, cell in padded if name.strip()}
            line = skipped + reader.line_num + 1
    except csv.Error as error:
        raise InputError(f"{path}, line {line}: not valid CSV ({error}). Is a quote missing?") from error


def _find_header(head: list[str], layouts: Sequence[Sequence[str]]) -> tuple[int, str]:
    """The number of lines above the header, and its separator. Failing that, the first line that is not blank."""
    candidates = [
        (number, delimiter, {cell.strip(' "\n').lower() for cell in line.split(delimiter)})
        for number, line in enumerate(head)
        if line.strip()
        for delimiter in sorted(",;\t|", key=line.count, reverse=True)
    ]
    known = (found for found in candidates if any(found[2].issuperset(layout) for layout in layouts))
    return next(itertools.chain(known, candidates, [(0, ",", set())]))[:2]


def _split_files(folder: Path, splits: Sequence[str]) -> list[Path]:
    """Files are assigned to splits by their names, as on the hub. A folder without splits is read whole."""
    from datasets.data_files import DataFilesDict, get_data_patterns

    base = glob.escape(str(folder.resolve()))
    try:
        found = DataFilesDict.from_patterns(get_data_patterns(base), base_path=base)
    except FileNotFoundError:
        found = {"train": []}
    split = "train" if list(found) == ["train"] else _first_split(str(folder), found, splits)
    files = [Path(file) for file in found[split] if Path(file).suffix.lower() in _SUFFIXES]
    if not files:
        raise InputError(f"{folder} holds no data file ending in one of: {' '.join(_SUFFIXES)}")
    return files


def _first_split(name: str, found: Any, splits: Sequence[str]) -> str:
    for split in splits:
        if split in found:
            return split
    raise InputError(f"{name} has the splits {', '.join(map(str, found))}, but not {' or '.join(splits)}.")


def _read_with_datasets(shown: str, splits: Sequence[str], **arguments: Any) -> Placed:
    import datasets  # takes seconds, and text files do not need it

    datasets.disable_progress_bars()
    datasets.logging.set_verbosity(datasets.logging.CRITICAL)
    try:
        found = datasets.load_dataset(**arguments, streaming=True)
        for number, row in enumerate(found[_first_split(shown, found, splits)], start=1):
            yield f"{shown}, row {number}", row
    except InputError:
        raise
    except Exception as error:  # of the hub, the network or Arrow
        kind = "the data file" if Path(shown).exists() else "a file or hub data set named"
        raise InputError(f"Cannot read {kind} {shown}: {first_line(error)[:300]}") from error
