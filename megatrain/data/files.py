"""Reads the rows of one file or data set, one at a time."""

import glob
import json
import math
import re
from collections.abc import Callable, Iterable, Iterator
from pathlib import Path
from typing import Any

from megatrain.data.documents import PIECE_CHARACTERS, in_pieces
from megatrain.data.locations import DOCUMENTS, TRAINING, HubData, Part, first_split, format_of
from megatrain.data.tables import looks_like_table, read_table
from megatrain.data.text_files import Columns, Place, Placed, head_of, lines_of, opened
from megatrain.data.values import read_number
from megatrain.errors import InputError, first_line, listed

MOST_ARRAY_CHARACTERS = 2 * 10**9  # JSON that is not one object a line has to be parsed whole

_DECODER = json.JSONDecoder(parse_float=read_number)
_NOT_SPACE = re.compile(r"\S")


def read_rows(parts: Iterable[Part], layouts: Columns = (), lines: bool = False) -> Placed:
    """Column names are put in lower case. `layouts` has the columns by which a header or a row is recognised.

    With `lines`, each line of a .txt file is a document.
    """
    for part in parts:
        for words, row in _read(part, layouts, lines):
            place = Place(words)
            place.part = part
            yield place, named_fields(row, f"{place}: two columns")


def named_fields(fields: dict[Any, Any], subject: str) -> dict[str, Any]:
    """The fields with their names in lower case, and with None for the NaN that pandas writes in an empty cell."""
    named: dict[str, Any] = {}
    for key, value in fields.items():
        name = str(key).strip().lower()
        value = None if isinstance(value, float) and math.isnan(value) else value
        if named.get(name) is None:
            named[name] = value
        elif value is not None:
            raise InputError(f"{subject} have the same name, apart from letter case or spaces.")
    return named


def _read(part: Part, layouts: Columns, lines: bool) -> Placed:
    if isinstance(part, HubData):
        return _read_with_datasets(part, lambda library: _stream(library, part, part.name, name=part.subset))
    if part.is_dir():
        return _read_with_datasets(part, lambda library: library.load_from_disk(str(part)).with_format(None))
    kind = format_of(part)
    if kind in (".parquet", ".arrow"):
        files = glob.escape(str(part))
        return _read_with_datasets(part, lambda library: _stream(library, part, kind[1:], data_files=files))
    if kind in (".csv", ".tsv"):
        return read_table(part, layouts)
    if kind == ".txt":
        _check_plain(part, layouts, lines)
    if kind == ".txt" and lines:
        numbered = enumerate(lines_of(part), start=1)
        return ((f"{part}, line {number}", {"text": line.rstrip("\n")}) for number, line in numbered if line.strip())
    return _read_document(part) if kind in DOCUMENTS else _read_json(part, layouts)


def _check_plain(path: Path, layouts: Columns, lines: bool) -> None:
    """Rows that were saved under the wrong ending would be trained with their header and their syntax."""
    head = head_of(path)
    start = "".join(head).lstrip()
    if re.match(r'\{\s*"[^"\n]*"\s*:.*\}\s*$', start.partition("\n")[0]):
        ending: str | None = ".jsonl"
    elif re.match(r'(\[\s*\{|\{\s*\n)\s*"[^"\n]*"\s*:', start):
        ending = ".json"
    else:
        ending = looks_like_table(head, layouts, lines)
    if ending:
        raise InputError(
            f"{path} holds {'JSON' if 'json' in ending else 'a table'}, and not plain text. Give it the ending "
            f"{ending}, or .md to train on it as it is written."
        )


def _read_document(path: Path) -> Placed:
    with opened(path) as file:
        for piece in in_pieces(iter(lambda: file.read(PIECE_CHARACTERS), "")):
            yield str(path), {"text": piece if piece.before or piece.after else piece.text}


def _read_json(path: Path, layouts: Columns) -> Placed:
    for line, value in _json_values(path):
        wrapped = _unwrapped(path, value, layouts) if isinstance(value, dict) else value
        rows = enumerate(wrapped, start=1) if isinstance(wrapped, list) else [(0, wrapped)]
        for number, row in rows:
            place = f"{path}, row {number}" if number else f"{path}, line {line}"
            if not isinstance(row, dict):
                raise InputError(f"{place}: the file must hold one JSON object a line, or an array of objects.")
            yield place, row


def _json_values(path: Path) -> Iterator[tuple[int, Any]]:
    """The file's JSON values, each with its line number. JSON Lines are never in memory whole."""
    first = "".join(head_of(path)).lstrip().partition("\n")[0].rstrip()
    is_wrapped = len(first) > 2**15 and re.match(r'\{\s*"[^"]*"\s*:\s*\[', first) and _has_one_line(path)
    if not (first.startswith("[") or first.endswith(("{", "[", ",")) or is_wrapped):
        for number, line in enumerate(lines_of(path), start=1):
            yield from _parse(path, line.rstrip(), number)
        return
    with opened(path) as file:
        text = file.read(MOST_ARRAY_CHARACTERS + 1)
    if len(text) > MOST_ARRAY_CHARACTERS:
        raise InputError(f"{path} is JSON of over {MOST_ARRAY_CHARACTERS / 1e9:g} GB. Save it as one object a line.")
    yield from _parse(path, text, 1)


def _has_one_line(path: Path) -> bool:
    with opened(path) as file:
        return not any("\n" in block.strip() for block in iter(lambda: file.read(2**20), ""))


def _parse(path: Path, text: str, first_line_number: int) -> Iterator[tuple[int, Any]]:
    line, start, end = first_line_number, 0, 0
    while found := _NOT_SPACE.search(text, end):
        line, start = line + text.count("\n", start, found.start()), found.start()
        try:
            value, end = _DECODER.raw_decode(text, start)
        except (ValueError, RecursionError) as error:
            cause = getattr(error, "msg", "too large or too deeply nested")
            raise InputError(
                f"{path}, line {first_line_number + getattr(error, 'lineno', 1) - 1}: not valid JSON ({cause}). The "
                "file must hold one JSON object a line, or an array."
            ) from error
        yield line, value


def _unwrapped(path: Path, value: dict[str, Any], layouts: Columns) -> Any:
    """An object such as {"version": 1, "data": [...]} stands for the rows in it. Each gets its other fields."""

    def is_row(fields: Any) -> bool:
        names = {str(name).strip().lower() for name in fields} if isinstance(fields, dict) else set()
        return any(names.issuperset(layout) for layout in layouts)

    holders = [name for name, rows in value.items() if isinstance(rows, list) and rows and is_row(rows[0])]
    if not holders or is_row(value):
        return value
    if len(holders) > 1:
        names = listed(holders)
        raise InputError(f"{path} holds several lists of rows ({names}). Save each as a file.").quoting(names)
    shared = {name: field for name, field in value.items() if name != holders[0]}
    return [shared | row if isinstance(row, dict) else row for row in value[holders[0]]]


def _stream(datasets: Any, part: Part, source: str, **arguments: Any) -> Any:
    found = datasets.load_dataset(source, **arguments, streaming=True)
    return found[first_split(part, list(found), part.splits if isinstance(part, HubData) else TRAINING)]


def _read_with_datasets(part: Part, load: Callable[[Any], Iterable[dict[str, Any]]]) -> Placed:
    import datasets  # takes seconds, and text files do not need it

    datasets.disable_progress_bars()
    datasets.logging.set_verbosity(datasets.logging.CRITICAL)
    try:
        for number, row in enumerate(_undecoded(datasets, load(datasets)), start=1):
            yield f"{part}, row {number}", {column: _without_gaps(value) for column, value in row.items()}
    except InputError:
        raise
    except Exception as error:  # of the hub, the network or Arrow
        kind = "the data file" if isinstance(part, Path) else "a file or hub data set named"
        cause = first_line(error)[:300]  # Arrow quotes the cell that it could not read
        raise InputError(f"Cannot read {kind} {part}: {cause}").quoting(cause) from error


def _undecoded(datasets: Any, rows: Any) -> Iterable[dict[str, Any]]:
    """Images stay the bytes or the paths of their files. Sound and video are refused later, without their decoders."""
    features = getattr(rows, "features", None) or {}
    if not any(map(datasets.features.features.require_decoding, features.values())):
        return rows
    return (rows.to_iterable_dataset() if isinstance(rows, datasets.Dataset) else rows).decode(False)


def _without_gaps(value: Any) -> Any:
    """Arrow gives each object in a column the others' fields, as nulls. One tool would get another's arguments."""
    if isinstance(value, dict):
        return {key: _without_gaps(item) for key, item in value.items() if item is not None}
    if isinstance(value, list) and value and isinstance(value[0], dict | list):
        return [_without_gaps(item) for item in value]
    return value
