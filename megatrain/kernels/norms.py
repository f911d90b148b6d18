"""Sums of squares, for a gradient's norm and for a tensor's scale."""

import torch
from torch import Tensor

_ROW = 1024


def square_sum(flat: Tensor) -> Tensor:
    """One long fp32 sum loses digits on a CPU. Short rows do not, and they are added in fp64."""
    whole = len(flat) - len(flat) % _ROW
    total = _of_rows(flat[:whole].view(-1, _ROW))
    return total if whole == len(flat) else total + _of_rows(flat[whole:].view(1, -1))


def _of_rows(rows: Tensor) -> Tensor:
    return torch.linalg.vector_norm(rows, dim=1, dtype=torch.float32).double().square().sum()
