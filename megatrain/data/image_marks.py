"""Which images a row names, and where in its turns each of them stands."""

import os
from collections.abc import Iterator
from dataclasses import replace
from typing import Any

from megatrain.data.conversations import IMAGE, ImagePart, Turn
from megatrain.data.findings import Findings
from megatrain.data.values import is_blank, parsed
from megatrain.errors import InputError

IMAGE_COLUMNS = ("images", "image")
OTHER_MEDIA = ("video", "videos", "audio", "audios")
MARK = "<image>"  # as LLaMA-Factory and LLaVA write it


def listed_images(row: dict[str, Any]) -> list[Any]:
    """The entries of the row's column of images. A cell may hold one image, or a list."""
    cells = [_entries(row[name]) for name in IMAGE_COLUMNS if not is_blank(row.get(name))]
    if len(cells) > 1 and cells[0] != cells[1]:
        raise InputError("the columns images and image differ. Keep one of them.")
    return cells[0] if cells else []


def with_images(turns: list[Turn], listed: list[Any], expects_marks: bool, findings: Findings) -> list[Turn]:
    """The turns with each of the `listed` images in its place.

    The places are the image parts that name no image of their own, or else the marks in the text. If there are
    neither, the images open the first user's turn, as in TRL. Without images, a mark is text unless `expects_marks`.
    """
    if not any(turn.images for turn in turns):
        if not listed and not expects_marks:
            return turns
        turns = [_with_marks_as_parts(turn) for turn in turns]
        if not any(turn.images for turn in turns):
            turns = _opening_with(turns, len(listed))
    parts = [part for turn in turns for part in turn.images]
    for name in (name for part in parts for name in part.unused):
        findings.leave_unused(f"the field {name[:50]!r} of image parts")
    places = _places(parts, len(listed))

    def filled(turn: Turn) -> Turn:
        if turn.images and turn.content.count(IMAGE) != len(turn.images):
            raise InputError("a turn with an image holds U+FDD0, which is no character. Take it out.")
        images = [ImagePart(listed[next(places)] if part.source is None else part.source) for part in turn.images]
        return replace(turn, images=tuple(images))

    return [filled(turn) for turn in turns]


def _entries(cell: Any) -> list[Any]:
    cell = parsed(os.fspath(cell) if isinstance(cell, os.PathLike) else cell)
    return list(cell) if isinstance(cell, list | tuple) else [cell]


def _with_marks_as_parts(turn: Turn) -> Turn:
    """In a reply, a mark is text: it is also an element of SVG."""
    if turn.role == "assistant" or MARK not in turn.content:
        return turn
    parts = tuple(ImagePart() for _ in range(turn.content.count(MARK)))
    return replace(turn, content=turn.content.replace(MARK, IMAGE), images=parts)


def _opening_with(turns: list[Turn], count: int) -> list[Turn]:
    first = next((index for index, turn in enumerate(turns) if turn.role == "user"), None)
    if first is None or not count:
        return turns
    parts = tuple(ImagePart() for _ in range(count))
    opening = replace(turns[first], content=IMAGE * count + turns[first].content, images=parts)
    return [*turns[:first], opening, *turns[first + 1 :]]


def _places(parts: list[ImagePart], count: int) -> Iterator[int]:
    """For each part without an image of its own, the entry of the column that it stands for."""
    empty = [part for part in parts if part.source is None]
    if empty and all(part.index is not None for part in empty):
        indices = [part.index or 0 for part in empty]
        if set(indices) == set(range(count)):
            return iter(indices)
    if len(empty) != count:
        raise InputError(
            f"the row lists {count} image{'' if count == 1 else 's'}, but its turns have a place for {len(empty)}. "
            f"Each image of the column images needs one {MARK} mark or one image part without a path of its own."
        )
    return iter(range(count))
