"""Divides a batch into gradient accumulation steps, those into depth-first groups, and those into micro-batches."""

import itertools
import math
from collections import defaultdict
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple, TypeVar

import numpy as np
import torch
from torch import Tensor

from megatrain.batch import IGNORED, Batch, MicroBatch, computed_length, split_for
from megatrain.hardware.ranks import Ranks
from megatrain.model.attention import packed_arguments
from megatrain.model.links import Call, Links
from megatrain.model.stand_ins import Arguments
from megatrain.planning.plan import Policy
from megatrain.runtime.routes import Group
from megatrain.settings import Settings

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
    links: Links = field(init=False)
    real: Tensor = field(init=False)  # 1 for each token and 0 for padding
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

    def release(self) -> None:
        """After its last pass."""
        self.inputs.clear()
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
    _numbers: Iterable[int] = field(default_factory=itertools.count)

    def steps(self) -> list[list[Group]]:
        """For a loss that is a sum over targets, so that rows may go anywhere."""
        micro_batches = self._micro_batches(self.ranks.own_rows(self.batch.lengths))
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
            return sum(computed_length(batch.lengths[row], self.settings, has_gpu) for row in rows)

        related = list(by_number.values())
        own = [related[number] for number in self.ranks.own_rows([*map(size, related)])]
        own.sort(key=lambda rows: -max(batch.lengths[row] for row in rows))  # rows of like length need less padding
        return [
            [self._group(itertools.chain(*group)) for group in self._even(step, size, self.policy.depth_first_size)]
            for step in self._even(own, size, self._accumulation_size)
        ]

    @property
    def _accumulation_size(self) -> int:
        """With the update in backward, even a step that is larger than planned cannot be divided."""
        return 0 if self.settings.update_in_backward else self.policy.accumulation_size

    def _even(self, items: list[T], size: Callable[[T], int], full_rows: int) -> list[list[T]]:
        """Consecutive items, as many to a list as fit that many full rows, and at least one. 0 is no limit."""
        if not full_rows:
            return [items]
        lists: list[list[T]] = []
        room = -math.inf
        for item in items:
            if size(item) > room:
                lists.append([])
                room = full_rows * self.settings.seq_len
            lists[-1].append(item)
            room -= size(item)
        return self.ranks.evened(lists) or [[]]

    def _group(self, rows: Iterable[int]) -> Group:
        return Group(self._micro_batches(in_order := sorted(rows)), in_order)

    def _micro_batches(self, rows: Sequence[int]) -> list[InFlight]:
        batch, policy, ranks, has_gpu = self.batch, self.policy, self.ranks, self.device.type == "cuda"
        parts = split_for(
            batch, self.settings, policy.micro_batch_size, has_gpu, policy.slice_tokens, rows, self.one_width
        )
        micro_batches = [
            InFlight.start(number * ranks.count + ranks.index, part, self.device, self.settings.seq_len)
            for part, number in zip(parts, self._numbers, strict=False)
        ]
        if batch.weights is not None:
            for micro in micro_batches:
                weights = np.concatenate([batch.weights[row] for row in micro.rows])
                micro.weights = torch.from_numpy(weights).to(self.device)
        return micro_batches


def _tokens(micro: InFlight) -> int:
    return micro.input_ids.numel()
