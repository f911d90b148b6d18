"""A gradient's share of the global norm."""

import math

import torch
from torch import Tensor

_ROW = 1024


def square_sum(flat: Tensor) -> Tensor:
    """One long fp32 sum loses digits on a CPU. Short rows do not, and they are added in fp64."""
    rows = torch.linalg.vector_norm(flat.view(-1, math.gcd(len(flat), _ROW)), dim=1, dtype=torch.float32)
    return rows.double().square().sum()
