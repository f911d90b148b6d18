"""Opens a file of text, whatever its compression."""

import io
import itertools
import json
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Any, TextIO

import fsspec

from megatrain.data.locations import COMPRESSIONS, FORMATS, Part
from megatrain.errors import InputError, first_line

MOST_ROW_CHARACTERS = 64_000_000  # a row of 512K tokens has about 2 million

Placed = Iterator[tuple[str, dict[str, Any]]]  # rows, each with its place for messages
Columns = Sequence[Sequence[str]]  # the column names of each layout

_HEAD_LINES, _HEAD_CHARACTERS = 20, 2**16


class Place(str):
    """Where a row is, in words. The paths in the row are relative to its `part`."""

    part: Part


@contextmanager
def opened(path: Path) -> Iterator[TextIO]:
    opener = fsspec.core.OpenFile(fsspec.filesystem("file"), str(path), "rb", COMPRESSIONS.get(path.suffix.lower()))
    try:
        with opener as file:
            encoding = json.detect_encoding(file.read(4))
        with opener as file:
            yield io.TextIOWrapper(file, encoding)
    except UnicodeError as error:
        raise InputError(f"{path} is not UTF-8 text. Save it as UTF-8, in one of: {' '.join(FORMATS)}") from error
    except InputError:
        raise
    except Exception as error:  # of the disk, or of one of the decompressors, which may quote the file's first bytes
        cause = getattr(error, "strerror", None) or first_line(error)
        raise InputError(f"Cannot read the data file {path}: {cause}.").quoting(cause.partition("(")[2]) from error


def lines_of(path: Path) -> Iterator[str]:
    with opened(path) as file:
        for number, line in enumerate(iter(lambda: file.readline(MOST_ROW_CHARACTERS + 1), ""), start=1):
            if len(line) > MOST_ROW_CHARACTERS:
                raise InputError(f"{path}, line {number}: a row may have {MOST_ROW_CHARACTERS:,} characters at most.")
            yield line


def head_of(path: Path) -> list[str]:
    """The first lines, by which a file's format shows."""
    with opened(path) as file:
        return list(itertools.islice(io.StringIO(file.read(_HEAD_CHARACTERS)), _HEAD_LINES))
