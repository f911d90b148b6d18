"""Products in which each group of rows has a matrix of its own, and the copying of rows into and out of their groups.

Rows are sorted by group, and the int32 `ends` holds where each group ends. A group may be empty, and the last one ends
at the last row. `places` is (tokens, copies), and holds the row of each copy of a token.
"""

from collections.abc import Iterator
from types import ModuleType
from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn.functional import grouped_mm

from megatrain.hardware.devices import has_triton
from megatrain.kernels import plain
from megatrain.kernels.casts import kept_cast


class Part(NamedTuple):
    """Some neighbouring groups, as a problem of their own."""

    groups: slice
    rows: slice
    ends: Tensor


def in_parts(ends: Tensor, most_groups: int) -> Iterator[Part]:
    """The host waits for `ends`."""
    bounds = [0, *ends.tolist()]
    for first in range(0, len(ends), most_groups):
        last = min(first + most_groups, len(ends))
        yield Part(slice(first, last), slice(bounds[first], bounds[last]), ends[first:last] - bounds[first])


class GroupedProduct(NamedTuple):
    """A gradient that is still to be multiplied out: for each group, its rows of `left`, transposed, times `right`'s.

    Its destination is contiguous, and has the shape (groups, columns of `left`, columns of `right`).
    """

    left: Tensor
    right: Tensor
    ends: Tensor

    def of(self, part: Part) -> "GroupedProduct":
        return GroupedProduct(self.left[part.rows], self.right[part.rows], part.ends)

    def add_to(self, total: Tensor) -> None:
        self._multiply(total, adds=True)

    def write_to(self, buffer: Tensor) -> None:
        """Sums in fp32 and rounds once. An empty group's part becomes zero."""
        self._multiply(buffer, adds=False)

    def _multiply(self, out: Tensor, adds: bool) -> None:
        shape = (len(self.ends), self.left.shape[1], self.right.shape[1])
        if out.shape != shape or not out.is_contiguous():
            raise ValueError(f"A grouped product needs a contiguous destination of the shape {shape}.")
        _products(self.left).multiply_transposed(self.left.contiguous(), self.right.contiguous(), self.ends, out, adds)


def multiply(rows: Tensor, weights: Tensor, ends: Tensor) -> Tensor:
    """(M, K) times (groups, K, N) gives (M, N)."""
    if not weights.mT.is_contiguous():
        weights = weights.contiguous()
    rows = rows.contiguous()
    if _prefers_pytorch(rows, weights):
        return grouped_mm(rows, weights, offs=ends)
    out = rows.new_empty((len(rows), weights.shape[2]))
    _products(rows).multiply(rows, weights, ends, out)
    return out


def multiply_in_fp8(rows: Tensor, weights: Tensor, ends: Tensor, places: Tensor | None = None) -> Tensor:
    """Like `multiply`. With `places`, the rows are spread as they are cast.

    Each row, and each column of the weights, is scaled by its own largest value. So a token's result depends on no
    other token, and a recomputed layer gives the same bits.
    """
    count = len(rows) if places is None else places.numel()
    values = rows.new_empty((count, rows.shape[1]), dtype=plain.FP8)
    scales = rows.new_empty(count, dtype=torch.float32)
    _copying(rows).spread(rows.contiguous(), places, values, scales)
    columns, column_scales = kept_cast(_copying(weights).cast_columns, weights)
    out = rows.new_empty((count, weights.shape[2]))
    _products(rows).multiply(values, columns, ends, out, (scales, column_scales))
    return out


def spread(rows: Tensor, places: Tensor) -> Tensor:
    copies = rows.new_empty((places.numel(), rows.shape[1]))
    _copying(rows).spread(rows.contiguous(), places, copies)
    return copies


def collect(copies: Tensor, places: Tensor) -> Tensor:
    """For each token, the sum of its rows."""
    return _copying(copies).collect(copies.contiguous(), places)


def sum_groups(rows: Tensor, ends: Tensor) -> Tensor:
    return _copying(rows).sum_groups(rows.contiguous(), ends)


def _uses_triton(rows: Tensor) -> bool:
    return rows.is_cuda and rows.dtype == torch.bfloat16 and has_triton()


def _prefers_pytorch(rows: Tensor, weights: Tensor) -> bool:
    """PyTorch has a kernel for compute capabilities 9 and 10. Ours is as fast on 9, and is not tuned for 10."""
    is_aligned = not any(side % 8 for side in weights.shape[1:]) and not (rows.data_ptr() | weights.data_ptr()) % 16
    if not (rows.is_cuda and rows.dtype == torch.bfloat16 and len(rows) and is_aligned):
        return False
    return torch.cuda.get_device_capability(rows.device)[0] == 10 or not has_triton()


def _products(rows: Tensor) -> ModuleType:
    if not _uses_triton(rows):
        return plain
    from megatrain.kernels import grouped_gpu

    return grouped_gpu


def _copying(rows: Tensor) -> ModuleType:
    if not _uses_triton(rows):
        return plain
    from megatrain.kernels import rows_gpu

    return rows_gpu
