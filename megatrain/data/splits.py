"""The rows that a run trains on and those that it evaluates, with what the user should know about them."""

import itertools
import time
from collections.abc import Callable, Iterator
from dataclasses import replace
from functools import cached_property
from pathlib import Path

import numpy as np

from megatrain.data.cache import cached_rows
from megatrain.data.files import read_rows
from megatrain.data.holdout import held_out
from megatrain.data.image_tokens import NeedsProcessor
from megatrain.data.locations import EVALUATION, TRAINING, HubData, Located, format_of, identity, locate
from megatrain.data.parallel_encoding import Encoding
from megatrain.data.pictures import Finder, has_image_ending
from megatrain.data.rows import Chunk, Rows, Summary
from megatrain.errors import InputError, listed

BUILT_IN = Path(__file__).with_name("builtin.txt")
_PROGRESS_SECONDS = 2
_FEWER_TOKENS = "data.image_tokens makes images cost fewer."

Tell = Callable[..., None]  # takes `said`, `warning` or `progress`, each a line for the user


class Splits:
    """Without `data.path`, the built-in text is trained on."""

    def __init__(self, encoding: Encoding, cache: Path, tell: Tell) -> None:
        self._encoding, self._cache, self._tell = encoding, cache, tell
        self._data = data = encoding.encoder.data
        self._named: set[str] = set()
        self._evaluated: Rows | None = None  # the rows of `data.eval_path`, once they are read
        self._training = locate(data.path, TRAINING, data.subset) if data.path else Located([BUILT_IN])
        self._evaluation = locate(data.eval_path, EVALUATION, data.subset) if data.eval_path else self._training
        self.parts = [*self._training.parts, *self._evaluation.parts]
        if data.subset and not any(isinstance(part, HubData) for part in self.parts):
            raise InputError(
                "data.subset chooses within a hub data set. For local files, name its folder in data.path."
            )
        both = set(map(identity, self._training.parts)).intersection(map(identity, self._evaluation.parts))
        if data.eval_path and both:
            overlap = f"data.eval_path has rows that are trained on, in {listed(sorted(Path(p).name for p in both))}."
            if self._evaluation.from_folder or self._training.from_folder:
                raise InputError(f"{overlap} Name other files, or set data.holdout.")
            tell(warning=overlap)
        used = set(map(identity, self.parts))
        left_out = dict.fromkeys(self._training.left_out + self._evaluation.left_out)
        self._image_files = {file: None for file in left_out if has_image_ending(file)}  # which the rows may name
        if unread := [file for file in left_out if file not in self._image_files and identity(file) not in used]:
            tell(warning=f"Not read: {listed(unread)}.")
        if data.lines and not any(isinstance(part, Path) and format_of(part) == ".txt" for part in self.parts):
            tell(warning="data.lines does not take effect: no file ends in .txt.")

    def training(self) -> Rows:
        rows = self._whole
        if self._data.holdout:
            rows = rows.select(~self._held_out[0])
        self._describe("Rows", rows, self._training)
        if self._image_files and not self._encoding.encoder.processor:
            self._tell(warning=f"Not read: {listed(self._image_files)}.")
        if self._data.weights:
            counts = np.bincount(rows.sources(), minlength=len(self._data.weights))
            if empty := [name for name, count in zip(self._data.paths, counts, strict=True) if not count]:
                raise InputError(f"No row of {listed(empty)} is left to train on, so it cannot give its share.")
        if self._evaluated and (shared := np.isin(self._evaluated.digests, rows.digests).sum()):
            self._tell(
                warning=f"{shared:,} of the {len(self._evaluated):,} evaluation rows are also in data.path, so their "
                "loss says little about new data."
            )
        return rows

    def evaluation(self, seq_len: int | None = None) -> Rows:
        """With `seq_len`, the same examples are cut there instead."""
        most, encoding = self._data.eval_rows, self._encoding
        encoding = replace(encoding, seq_len=seq_len) if seq_len else encoding
        if not self._data.holdout:
            rows = self._load(self._evaluation, encoding, most)
            self._evaluated = rows = rows.select(rows.examples < (most or rows.summary.examples))
            self._describe("Evaluation rows", rows, self._evaluation)
            return rows
        is_held, examples = self._held_out
        rows = self._load(self._training, encoding) if seq_len else self._whole
        is_held = np.isin(rows.examples, examples) if seq_len else is_held
        rows = rows.select(is_held & (rows.examples <= examples[:most].max(initial=-1)) if most else is_held)
        if not rows:
            raise InputError(f"data.holdout={self._data.holdout:g} holds out only rows that were dropped.")
        self._tell(said=f"Evaluation {_noun(rows)}: {len(rows):,} kept, held out of data.path")
        return rows

    @cached_property
    def _whole(self) -> Rows:
        return self._load(self._training, self._encoding)

    @cached_property
    def _held_out(self) -> tuple[np.ndarray, np.ndarray]:
        rows, share = self._whole, self._data.holdout
        assert share is not None
        is_held, examples = held_out(rows.examples, rows.digests, rows.summary.examples, share)
        distinct = len(np.unique(rows.digests))
        if not len(examples) or is_held.all():
            raise InputError(
                f"data.holdout={share:g} holds out {'all' if len(examples) else 'none'} of the {distinct:,} "
                f"{'rows' if distinct == len(rows) else 'different rows'} of {self._data.path}."
            )
        rows.summary.findings.revise(3, distinct < len(rows))
        return is_held, examples

    def _load(self, located: Located, encoding: Encoding, most: int | None = None) -> Rows:
        is_mixed = bool(self._data.weights) and located is self._training
        starts = located.starts if is_mixed else [0]

        def encode(store: Path) -> Iterator[Chunk]:
            finding = replace(encoding, finder=Finder(store, self._data.fetch_images))
            for start, end in itertools.pairwise([*starts, len(located.parts)]):
                yield Chunk([], [], Summary(source_starts=[0]))
                parts = located.parts[start:end]
                stored = read_rows(parts, encoding.encoder.layouts.columns, self._data.lines or parts == [BUILT_IN])
                yield from finding.chunks(itertools.islice(stored, most))

        try:
            rows, was_cached = cached_rows(
                self._cache,
                located.parts,
                [most, starts],
                encoding,
                lambda store: self._with_progress(encode(store)),
                self._tell,
            )
        except NeedsProcessor:
            encoding.encoder.use_processor()
            return self._load(located, encoding, most)
        rows.processor, summary = encoding.encoder.processor, rows.summary
        if not summary.kept and summary.ties:
            raise InputError(f"No pair is left: {summary.ties:,} have equal sides within {encoding.seq_len:,} tokens.")
        if not summary.kept:
            limit = f"None of the {summary.dropped:,} rows has a target within train.seq_len={encoding.seq_len} tokens."
            limit += f" {_FEWER_TOKENS}" if summary.lost_pictures else ""
            raise InputError(limit if summary.dropped else "The data has no rows.")
        formats = {format_of(part) for part in located.parts if isinstance(part, Path) and part != BUILT_IN}
        summary.findings.revise(2, located.from_folder)
        summary.findings.revise(3, formats & {".md", ".tsv"} or (".txt" in formats and not self._data.lines))
        source = "the built-in text" if located.parts == [BUILT_IN] else listed(located.parts)
        self._tell(
            said=f"Read {summary.read:,} rows of {source}" + (" (tokenized by an earlier run)" if was_cached else "")
        )
        return rows

    def _describe(self, title: str, rows: Rows, located: Located) -> None:
        summary, seq_len = rows.summary, self._encoding.seq_len
        title = title.replace("Rows", _noun(rows).title()).replace("rows", _noun(rows))
        sentences = {
            f"{title}: {summary.kept:,} kept ({summary.cut:,} of them cut), {summary.dropped:,} dropped": True,
            f"{summary.ties:,} of those have two equal sides, and would teach nothing": summary.ties,
            f"{summary.split:,} conversations became several rows, since the chat template rewrites earlier turns": (
                summary.split
            ),
            f"{summary.divided:,} long texts go on in further rows": summary.divided,
            f"{summary.images:,} images take {summary.image_tokens:,} of the {summary.tokens:,} tokens read": (
                summary.images
            ),
        }
        self._tell(said=". ".join(sentence for sentence, applies in sentences.items() if applies))
        if summary.lost_tokens:
            self._tell(
                warning=f"{summary.lost_tokens:,} tokens of {listed(located.parts)} are left out, from rows that are "
                f"longer than {seq_len:,} tokens. train.seq_len sets that limit."
                + (f" Among them are {lost:,} images. {_FEWER_TOKENS}" if (lost := len(summary.lost_pictures)) else "")
            )
        if unused := [what for what in summary.findings.unused if what not in self._named]:
            self._named.update(unused)
            self._tell(warning=f"Not used: {listed(unused, 30)}.")

    def _with_progress(self, chunks: Iterator[Chunk]) -> Iterator[Chunk]:
        read = tokens = 0
        started = told = time.monotonic()
        for chunk in chunks:
            read, tokens = read + chunk.summary.read, tokens + sum(map(len, chunk.rows)) // 8
            if (now := time.monotonic()) - told > _PROGRESS_SECONDS:
                told = now
                self._tell(
                    progress=f"Tokenizing: {read:,} rows, {tokens:,} tokens, {tokens / (now - started):,.0f} a second"
                )
            yield chunk


def _noun(rows: Rows) -> str:
    return "pairs" if rows.summary.sides > 1 else "rows"
