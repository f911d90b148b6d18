"""Reads the rows of a JSON Lines file."""

import json
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from megatrain.errors import InputError

MOST_ROW_CHARACTERS = 64_000_000  # a document of 512K tokens has about 2 million


def read_rows(path: str) -> Iterator[tuple[str, dict[str, Any]]]:
    """Each row, with its place for messages. Column names are put in lower case, and empty cells are left out."""
    try:
        with Path(path).open(encoding="utf-8-sig") as file:
            for number, line in enumerate(iter(lambda: file.readline(MOST_ROW_CHARACTERS + 1), ""), start=1):
                place = f"{path}, line {number}"
                if len(line) > MOST_ROW_CHARACTERS:
                    raise InputError(f"{place}: a row may have {MOST_ROW_CHARACTERS:,} characters at most.")
                if line.strip():
                    yield place, _parse(line, place)
    except UnicodeDecodeError as error:
        raise InputError(f"{path} is not UTF-8 text. Save it as UTF-8.") from error
    except OSError as error:
        raise InputError(f"Cannot read the data file {path}: {error.strerror}.") from error


def _parse(line: str, place: str) -> dict[str, Any]:
    try:
        row = json.loads(line)
    except (ValueError, RecursionError) as error:
        cause = getattr(error, "msg", "too large or too deeply nested")
        raise InputError(f"{place}: not valid JSON ({cause}). The file must hold one JSON object a line.") from error
    if not isinstance(row, dict):
        raise InputError(f"{place}: the file must hold one JSON object a line.")
    columns = {key.strip().lower(): value for key, value in row.items() if value is not None}
    if len(columns) < sum(value is not None for value in row.values()):
        raise InputError(f"{place}: two columns have the same name, apart from letter case or spaces.")
    return columns
