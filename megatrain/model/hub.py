"""Where a model's files are. A source is a folder, or a hub name that may end in "@" and a revision."""

import re
from pathlib import Path
from typing import Any

from transformers.utils import CONFIG_NAME, cached_file

_COMMIT = re.compile(r"[0-9a-f]{40}")


def is_local(source: str) -> bool:
    """Whether a source means a folder, even a missing one, and not a hub repository."""
    return Path(source).exists() or source.startswith(("/", ".", "~")) or source.partition("@")[0].count("/") > 1


def name_and_revision(source: str) -> tuple[str, str | None]:
    name, _, revision = (source, "", "") if is_local(source) else source.partition("@")
    return name, revision or None


def fetch(source: str, file: str, **options: Any) -> str | None:
    """The path of one of the source's files. `options` are those of transformers' `cached_file`."""
    name, revision = name_and_revision(source)
    return cached_file(name, file, revision=revision, **options)


def commit_of(source: str) -> str:
    """The commit that a hub source stands for. Without a network, it is the one that the cache has."""
    if _COMMIT.fullmatch(revision := name_and_revision(source)[1] or ""):
        return revision
    return Path(str(fetch(source, CONFIG_NAME))).parent.name  # the cache keeps a folder for each commit


def described(source: str) -> str:
    """For a failure to load it. A mistyped folder looks like a hub name, and the hub's error would not say so."""
    return source if is_local(source) else f"{source}, which is no folder here, from the hub"
