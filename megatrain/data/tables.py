"""Reads CSV and tab-separated files as spreadsheets and scripts save them."""

import csv
import itertools
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from megatrain.data import text_files
from megatrain.data.text_files import Columns, Placed, head_of, lines_of
from megatrain.errors import InputError


def read_table(path: Path, layouts: Columns) -> Placed:
    """The header is the first line that holds the columns of one of the `layouts`."""
    csv.field_size_limit(text_files.MOST_ROW_CHARACTERS)
    head = head_of(path)
    skipped, delimiter = next(itertools.chain(_headers(head, layouts), _headers(head, [()]), [(0, ",")]))
    spaced = bool(head) and 0 < head[skipped].count(f"{delimiter} ") == head[skipped].count(delimiter)
    quoting: Any = csv.QUOTE_MINIMAL if delimiter != "\t" or _is_quoted(path, skipped) else csv.QUOTE_NONE
    lines = itertools.islice(lines_of(path), skipped, None)
    reader = csv.reader(lines, delimiter=delimiter, skipinitialspace=spaced, strict=True, quoting=quoting)
    line = skipped + 1
    try:
        header: list[str] = next(reader, [])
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


def looks_like_table(head: list[str], layouts: Columns, needs_header: bool) -> str | None:
    """The ending that these first lines of a file call for, if they are a table's."""
    for number, delimiter in _headers(head, layouts):
        header, *rows = [line for line in head[number:] if line.strip()]
        names = header.split(delimiter)
        is_plain = len(names) > 1 and all(len(name.split()) <= 2 for name in names)
        if is_plain and rows and delimiter in rows[0] and not header.startswith("|"):
            return ".tsv" if delimiter == "\t" else ".csv"
    rows = [line for line in head if line.strip()]
    tabs = {line.count("\t") for line in rows}
    is_tabbed = len(rows) > 1 and len(tabs) == 1 and all("\t" in line.strip() for line in rows)
    return ".tsv" if is_tabbed and not needs_header else None


def _headers(head: list[str], layouts: Columns) -> Iterator[tuple[int, str]]:
    """Each line that holds the columns of a layout, by its number and its separator."""
    for number, line in enumerate(head):
        for delimiter in sorted(",;\t|", key=line.count, reverse=True) if line.strip() else ():
            names = {cell.strip(' "\n').lower() for cell in line.split(delimiter)}
            if any(names.issuperset(layout) for layout in layouts):
                yield number, delimiter


def _is_quoted(path: Path, skipped: int) -> bool:
    """Spreadsheets quote a tab-separated cell as in CSV. Everywhere else, a quote in such a file is a character."""
    record: list[str] = []  # the lines that the reader has taken for its next row

    def noting() -> Iterator[str]:
        for line in itertools.islice(lines_of(path), skipped, None):
            record.append(line)
            yield line

    reader = csv.reader(noting(), delimiter="\t", strict=True)
    ambiguous, spans_lines, has_needless_quotes = 0, False, False
    try:
        tabs, quotes_all = len(next(reader, [])) - 1, '"' in "".join(record)
        record.clear()
        for cells in reader:
            if len(record) == 1:
                has_needless_quotes |= any(f'"{cell}"' in record[0] and not set(cell) & set('",;\t') for cell in cells)
            elif tabs and all(line.count("\t") == tabs for line in record if line.strip()):
                ambiguous = ambiguous or skipped + reader.line_num - len(record) + 1
            else:
                spans_lines = True
            record.clear()
    except csv.Error:
        return False
    if ambiguous and not (spans_lines or quotes_all):
        raise InputError(
            f"{path}, line {ambiguous}: a quote here may open a cell of several lines, or be a character of a row, "
            "so the file can be read in two ways. Save it as CSV or JSON Lines."
        )
    return spans_lines or quotes_all or not has_needless_quotes
