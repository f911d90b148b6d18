"""Lays out the images of one micro-batch: the chunks in which they go through the tower, and where their tokens lie."""

from dataclasses import dataclass, field
from typing import Any

import numpy as np
import torch
from torch import Tensor

from megatrain.batch import Batch, Tokens
from megatrain.kernels.attention.two_way import describe_blocks
from megatrain.model.size import CHUNK_PATCHES
from megatrain.model.stand_ins import Arguments
from megatrain.model.tower import Inputs, Piece, Tower
from megatrain.programs.micro_batches import InFlight


@dataclass
class Chunk:
    """Images or tiles that go through a block together."""

    inputs: Inputs
    tokens: int
    arguments: list[Arguments] = field(default_factory=list)  # by block
    outputs: dict[int, Tensor] = field(default_factory=dict)  # by block. The stem's is at -1
    gradients: dict[int, Tensor] = field(default_factory=dict)  # of the loss, at those outputs


@dataclass
class Seen:
    """A micro-batch's images. A picture that comes twice goes through the tower once."""

    chunks: list[Chunk]
    places: Tensor  # (image tokens,): where they lie in the micro-batch, counted across rows
    sources: Tensor  # (image tokens,): which of the chunks' tokens each one is
    features: Tensor = field(init=False)  # (levels, the chunks' tokens, hidden)
    gradient: Tensor = field(init=False)  # of the loss at `features`, in fp32


def lay_out(micro: InFlight, batch: Batch, tower: Tower, dtype: torch.dtype) -> tuple[Seen, dict[str, Any]] | None:
    """Also returns what the text model must be told of the images. None if the micro-batch has none."""
    if not batch.images or not any(batch.images[row] for row in micro.rows):
        return None
    device, rows = micro.input_ids.device, dict(zip(micro.rows, micro.places(batch.lengths), strict=True))
    pieces: dict[tuple[bytes, int], list[Piece]] = {}
    firsts: dict[tuple[bytes, int], int] = {}  # of each picture's tokens, among the chunks'
    sources, count = np.full(micro.input_ids.numel(), -1), 0
    positions = np.zeros((3, micro.input_ids.numel()), dtype=np.int64)
    blocks: dict[int, Tokens] = {}  # by the place of the last token, since rows may share one
    length = 0
    for row, places in rows.items():
        input_ids, of_row = batch.input_ids[row], []
        for image in batch.images[row]:
            own = image.start + np.flatnonzero(input_ids[image.start : image.stop] == tower.image_token)
            if (picture := (image.key, len(own))) not in pieces:
                pieces[picture], firsts[picture] = tower.pieces(image.load(), len(own)), count
                count += len(own)
            sources[places[own]] = firsts[picture] + np.arange(len(own))
            of_row += pieces[picture]
            length = len(own) // len(pieces[picture])
            blocks |= {places[last]: places[: last + 1] for last in own[length - 1 :: length]}
        if tower.sight.grid_positions:
            positions[:, places] = tower.positions(input_ids, of_row)

    told: dict[str, Any] = {}
    if tower.sight.grid_positions:
        told["position_ids"] = torch.from_numpy(positions).to(device).view(3, *micro.input_ids.shape)
    if tower.sight.two_way:
        told["two_way_blocks"] = describe_blocks(list(blocks.values()), length, device)
    chunks = [
        Chunk(tower.joined(group, device, dtype), sum(piece.patches for piece in group) // tower.patches_per_token)
        for group in _grouped([piece for each in pieces.values() for piece in each], tower)
    ]
    filled = np.flatnonzero(sources >= 0)
    return Seen(chunks, *(torch.from_numpy(array).to(device) for array in (filled, sources[filled]))), told


def _grouped(pieces: list[Piece], tower: Tower) -> list[list[Piece]]:
    groups: list[list[Piece]] = []
    room = 0
    for piece in pieces:
        if piece.patches > room or not tower.can_join(groups[-1][0], piece):
            groups.append([])
            room = CHUNK_PATCHES
        groups[-1].append(piece)
        room -= piece.patches
    return groups
