"""Divides a batch into gradient accumulation steps, those into depth-first groups, and those into micro-batches."""

import itertools
import math
from collections import defaultdict
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any, NamedTuple, TypeVar

import numpy as np
import torch
from torch import Tensor

from megatrain.batch import IGNORED, Batch, MicroBatch, Tokens, computed_length, split_for
from megatrain.hardware.ranks import Ranks
from megatrain.kernels.attention.tree import describe_tree
from megatrain.model.attention import packed_arguments
from megatrain.model.links import Call, Links
from megatrain.model.stand_ins import Arguments
from megatrain.planning.plan import Policy
from megatrain.programs.prefixes import Line, Tree
from megatrain.runtime.routes import Group
from megatrain.settings import Settings

if TYPE_CHECKING:
    from megatrain.programs.images import Seen

T = TypeVar("T")


class SavedGraph(NamedTuple):
    """A layer's forward pass, kept for its backward pass."""

    call: Call
    outputs: list[Tensor]
    leaves: list[Tensor]  # the layer's input, then its parameters
    address: int  # of the weights that it points into


@dataclass
class InFlight:
    """A micro-batch on its way through the model."""

    number: int
    input_ids: Tensor  # (rows, tokens)
    positions: Tensor  # (targets,): the tokens that predict one, counted across rows
    targets: Tensor  # (targets,)
    rows: tuple[int, ...] = ()  # their places in the batch
    weights: Tensor | None = None  # (targets,)
    arguments: list[Arguments] = field(default_factory=list)
    inputs: dict[int, Tensor] = field(default_factory=dict)  # (rows, tokens, hidden) by layer. The head's comes last
    graphs: dict[int, SavedGraph] = field(default_factory=dict)  # by layer
    packing: dict[str, Any] = field(default_factory=dict)  # tells the model where packed rows start
    attended: dict[tuple[int, int], list[Tensor]] = field(default_factory=dict)  # by layer and start of a slice
    line: Line | None = None  # if its rows share prefixes. `positions` and `targets` then hold each distinct pair once
    merged: Tensor | None = None  # the line's, on the device
    seen: "Seen | None" = None  # its images, from the tower's stem on
    links: Links = field(init=False)
    real: Tensor = field(init=False)  # (tokens,): how many rows hold each, which is 0 for padding
    gradient: Tensor = field(init=False)  # of the loss, at the output of the next layer to go backward

    @classmethod
    def start(cls, number: int, micro_batch: MicroBatch, device: torch.device, seq_len: int = 0) -> "InFlight":
        following = np.roll(micro_batch.labels, -1, axis=1)
        following[:, -1] = IGNORED
        positions = np.flatnonzero(following != IGNORED)
        arrays = (micro_batch.input_ids, positions, following.ravel()[positions])
        input_ids, on_device, targets = (torch.from_numpy(array).to(device) for array in arrays)
        micro = cls(number, input_ids, on_device, targets, micro_batch.rows)
        micro.real = torch.from_numpy(micro_batch.real().ravel()).to(device, torch.float32)
        if micro_batch.packed:
            micro.packing = packed_arguments(micro_batch.lengths, seq_len or max(micro_batch.lengths), device)
        return micro

    @classmethod
    def of_line(cls, number: int, line: Line, device: torch.device) -> "InFlight":
        arrays = (line.input_ids[None], line.positions, line.targets, line.merged, line.position_ids[None])
        input_ids, positions, targets, merged, position_ids = (torch.from_numpy(array).to(device) for array in arrays)
        micro = cls(number, input_ids, positions, targets, line.rows, line=line, merged=merged)
        micro.real = torch.from_numpy(np.bincount(np.concatenate(line.places))).to(device, torch.float32)
        micro.packing = {"position_ids": position_ids, "prefix_tree": describe_tree(line.places, line.added, device)}
        return micro

    def places(self, lengths: list[int]) -> list[Tokens]:
        """For each of its rows, where the tokens lie, counted across rows. `lengths` are those of the whole batch."""
        if self.line:
            return self.line.places
        own, (lines, width) = [lengths[row] for row in self.rows], self.input_ids.shape
        starts = np.arange(lines) * width if lines > 1 else np.cumsum([0, *own[:-1]])
        return [start + np.arange(length) for start, length in zip(starts, own, strict=True)]

    def release(self) -> None:
        """After its last pass."""
        self.inputs.clear()
        self.seen = None
        for name in ("arguments", "links", "gradient"):
            vars(self).pop(name, None)


@dataclass
class Division:
    """Of one batch, for this rank. Every rank gets as many steps and groups, some of which may be empty."""

    batch: Batch
    settings: Settings
    policy: Policy
    device: torch.device
    ranks: Ranks
    one_width: bool = False
    tree: Tree | None = None  # of the whole batch, if its shared prefixes are to be computed once
    _numbers: Iterable[int] = field(default_factory=itertools.count)

    def steps(self) -> list[list[Group]]:
        """For a loss that is a sum over targets, so that rows may go anywhere."""
        ranks, tree = self.ranks, self.tree
        own = tree.part(ranks.index, ranks.count) if tree else ranks.own_rows(self.batch.lengths)
        micro_batches = self._micro_batches(own)
        return [
            [Group(group) for group in self._even(step, _tokens, self.policy.depth_first_size)]
            for step in self._even(micro_batches, _tokens, self._accumulation_size)
        ]

    def steps_of_whole_groups(self) -> list[list[Group]]:
        """Rows that share a number in `batch.groups` reach the head together, even if that exceeds the plan."""
        batch, has_gpu = self.batch, self.device.type == "cuda"
        by_number: dict[int, list[int]] = defaultdict(list)
        for row, number in enumerate(batch.groups or range(len(batch.lengths))):
            by_number[number].append(row)

        def size(rows: list[int]) -> int:
            if self.tree:
                return Tree.of(batch, rows).tokens
            return sum(computed_length(batch.lengths[row], self.settings, has_gpu) for row in rows)

        def overlap(rows: list[int], before: list[int]) -> int:
            return size(rows) + size(before) - size(before + rows) if self.tree else 0

        related = list(by_number.values())
        own = [related[number] for number in self.ranks.own_rows([*map(size, related)])]
        if self.tree:
            own.sort(key=lambda rows: batch.contents[rows[0]].tobytes())
        else:  # rows of like length need less padding
            own.sort(key=lambda rows: -max(batch.lengths[row] for row in rows))
        return [
            [
                self._group(itertools.chain(*group))
                for group in self._even(step, size, self.policy.depth_first_size, overlap)
            ]
            for step in self._even(own, size, self._accumulation_size, overlap)
        ]

    @property
    def _accumulation_size(self) -> int:
        """With the update in backward, even a step that is larger than planned cannot be divided."""
        return 0 if self.settings.update_in_backward else self.policy.accumulation_size

    def _even(
        self, items: list[T], size: Callable[[T], int], full_rows: int, overlap: Callable[[T, T], int] = lambda *_: 0
    ) -> list[list[T]]:
        """Consecutive items, as many to a list as fit that many full rows, and at least one. 0 is no limit.

        An item is smaller by its `overlap` with the one before it, if they are in one list.
        """
        if not full_rows:
            return [items]
        lists: list[list[T]] = []
        room = -math.inf
        for item in items:
            needed = size(item) - (overlap(item, lists[-1][-1]) if lists else 0)
            if needed > room:
                lists.append([])
                room, needed = full_rows * self.settings.seq_len, size(item)
            lists[-1].append(item)
            room -= needed
        return self.ranks.evened(lists) or [[]]

    def _group(self, rows: Iterable[int]) -> Group:
        return Group(self._micro_batches(in_order := sorted(rows)), in_order)

    def _micro_batches(self, rows: Sequence[int]) -> list[InFlight]:
        batch, policy, settings, has_gpu = self.batch, self.policy, self.settings, self.device.type == "cuda"
        numbers = (number * self.ranks.count + self.ranks.index for number in self._numbers)
        if self.tree:
            lines = Tree.of(batch, rows).lines(policy.micro_batch_size * settings.seq_len, settings.micro_batch_size)
            micro_batches = [InFlight.of_line(next(numbers), line, self.device) for line in lines]
        else:
            parts = split_for(
                batch, settings, policy.micro_batch_size, has_gpu, policy.slice_tokens, rows, self.one_width
            )
            micro_batches = [InFlight.start(next(numbers), part, self.device, settings.seq_len) for part in parts]
        if batch.weights is not None:
            for micro in micro_batches:
                weights = np.concatenate([batch.weights[row] for row in micro.rows])
                micro.weights = torch.from_numpy(weights).to(self.device)
        return micro_batches


def _tokens(micro: InFlight) -> int:
    return micro.input_ids.numel()
