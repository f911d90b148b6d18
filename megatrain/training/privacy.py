"""Takes the folders out of absolute paths, since records and trackers are shared and folders name people."""

import math
import os
import re
from collections.abc import Collection, Iterator
from pathlib import Path
from typing import Any

# The first slash of an absolute path, with any ~user or file:// before it. Other URLs and closing tags do not match.
_ROOT = re.compile(r"(?<![\w./~*\]}-])(?:file://|~[\w.-]*)?/(?=[^\s/])(?!\w+>)")
_QUOTES = ("'", '"')
_RUNS_INTO_A_SENTENCE = re.compile(r"[.,:;] |\.\w+ |[\s=(\[,]$|['\"]")


def portable(value: Any, named: Collection[str] | None = None) -> Any:
    """A copy in which each absolute path keeps only its last part. JSON has no NaN, so that becomes null.

    `named` holds the paths that the run was given. By default they are those that `value` itself has.
    """
    named = set(_whole_paths(value)) if named is None else named
    if isinstance(value, dict):
        return {portable(key, named): portable(item, named) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return [portable(item, named) for item in value]
    if isinstance(value, float) and not math.isfinite(value):
        return None
    return without_folders(value, named) if isinstance(value, str) else value


def without_folders(text: str, named: Collection[str] = ()) -> str:
    if text in named:
        return Path(text).name
    kept = ""
    while root := _ROOT.search(text):
        before, folder, text = text[: root.start()], root[0].removeprefix("file://"), text[root.end() :]
        quote = before[-1] if before.endswith(_QUOTES) else None
        while "/" in text and _is_folder(name := text.partition("/")[0], folder, named, quote):
            folder, text = f"{folder}{name}/", text[len(name) + 1 :].lstrip("/")
        kept += before
    return kept + text


def _is_folder(name: str, parent: str, named: Collection[str], quote: str | None) -> bool:
    """Whether the text up to the next slash is a folder's name, or else the path's last part and the words after it."""
    path = os.path.expanduser(f"{parent}{name}/")  # noqa: PTH111
    if os.path.isdir(path) or any(f"{known}/".startswith((path, f"{parent}{name}/")) for known in named):  # noqa: PTH112
        return True
    if "\n" in name:
        return False
    return quote not in name if quote else not _RUNS_INTO_A_SENTENCE.search(name)


def _whole_paths(value: Any) -> Iterator[str]:
    if isinstance(value, dict):
        yield from _whole_paths([item for key, item in value.items() if key != "error"])
    elif isinstance(value, list | tuple):
        for item in value:
            yield from _whole_paths(item)
    elif isinstance(value, str) and _ROOT.match(value):
        yield value
        yield os.path.expanduser(value)  # noqa: PTH111
