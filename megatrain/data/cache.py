"""Keeps encoded rows from one run to the next, under a key of everything that they depend on."""

import fcntl
import hashlib
import json
import os
import shutil
import time
from collections.abc import Callable, Iterable
from contextlib import suppress
from dataclasses import asdict
from importlib import metadata
from pathlib import Path
from typing import Any

from megatrain.data.locations import HubData, Part, content_digest
from megatrain.data.parallel_encoding import Encoding
from megatrain.data.rows import Chunk, Rows, write_rows
from megatrain.data.tokenizer import tokenizer_digest
from megatrain.errors import InputError

_KEPT_SECONDS = 14 * 24 * 3600  # since an entry was last used
_STORE = ".images"
# These change no encoded row, or are in the key by their content.
_NOT_IN_KEY = (
    *("path", "eval_path", "tokenizer", "template"),
    *("shuffle", "weights", "pack", "lengths", "eval_rows", "holdout"),
)


def cached_rows(
    folder: Path,
    parts: list[Part],
    selection: object,
    encoding: Encoding,
    encode: Callable[[Path], Iterable[Chunk]],
    tell: Callable[..., None],
) -> tuple[Rows, bool]:
    """The rows, and whether an earlier run had encoded them. `selection` says which rows of `parts` they are.

    `encode` gets the folder for the images that have no file of their own, which all encodings of these parts share.
    """
    try:
        folder.mkdir(parents=True, exist_ok=True)
        versions = [_version(part, folder, tell) for part in parts]
        store = folder.absolute() / f"{_digest(versions)}{_STORE}"
        with suppress(FileNotFoundError):
            os.utime(store)
        if encoding.encoder.processor:  # the same paths mean other images in another folder
            versions += [part.absolute() for part in parts if isinstance(part, Path)]
        path = folder / f"{_key(versions, selection, encoding)}.rows"
        unfinished = path.with_suffix(".partial")
        with path.with_suffix(".lock").open("w") as lock:
            fcntl.flock(lock, fcntl.LOCK_EX)  # the jobs of a sweep wait for the one that encodes
            with suppress(OSError, ValueError, KeyError, TypeError):
                rows = encoding.rows_type(path)
                if rows.pictures_are_unchanged():
                    path.touch()
                    return rows, True
            _remove_stale(folder)
            try:
                write_rows(unfinished, encode(store))
                return encoding.rows_type(unfinished.replace(path)), False
            finally:
                unfinished.unlink(missing_ok=True)
    except OSError as error:
        raise InputError(f"Cannot keep the encoded rows in {folder}: {error.strerror}.") from error


def _key(versions: list[object], selection: object, encoding: Encoding) -> str:
    encoder = encoding.encoder
    facts: list[Any] = [selection, encoder.pairs, encoding.seq_len, encoding.text_len, encoding.vocabulary, versions]
    facts.append({name: value for name, value in asdict(encoder.data).items() if name not in _NOT_IN_KEY})
    facts += [type(encoding).__name__, getattr(encoding, "reply_tokens", None)]
    facts += [metadata.version(library) for library in ("transformers", "tokenizers")]
    facts += [content_digest(file) for file in sorted(Path(__file__).parent.glob("*.py"))]
    with suppress(InputError):  # rows of ids need no tokenizer, and any others will meet this error again
        facts.append(tokenizer_digest(encoder.tokenizer))
        facts.append("strftime_now" in str(encoder.tokenizer.chat_template) and encoder.today)
    facts += [
        encoder.can_see,
        encoder.processor and encoder.vision.refusal,
        encoder.processor and encoder.processor.digest(),
    ]
    return _digest(facts)


def _digest(facts: list[Any]) -> str:
    return hashlib.sha256(json.dumps(facts, default=str).encode()).hexdigest()[:32]


def _version(part: Part, folder: Path, tell: Callable[..., None]) -> object:
    """Without the hub, a data set is taken to be at the revision that it last had."""
    if not isinstance(part, HubData):
        return [part.suffixes[-2:], content_digest(part)]
    from huggingface_hub import dataset_info

    noted = folder / f"{part.name.replace('/', '--')}.revision"
    try:
        revision = dataset_info(part.name, timeout=30).sha or ""
    except Exception:  # of the hub or the network. Without cached rows, reading reports it or finds a local copy
        revision = noted.read_text() if noted.exists() else ""
        if revision:
            tell(warning=f"The hub did not answer for {part}, so it is taken to be at revision {revision[:8]} still.")
    else:
        noted.write_text(revision)
    return [asdict(part), revision]


def _remove_stale(folder: Path) -> None:
    for path in folder.iterdir():
        with suppress(FileNotFoundError):  # another run removed it
            is_stale = time.time() - path.stat().st_mtime > _KEPT_SECONDS
            if is_stale and path.suffix in (".rows", ".partial", ".lock"):
                path.unlink()
            elif is_stale and path.suffix == _STORE:
                shutil.rmtree(path)
