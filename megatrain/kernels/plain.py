"""What the Triton kernels compute, in plain PyTorch. It serves the CPU and fp32, and reads `ends` on the host."""

from itertools import pairwise

import torch
from torch import Tensor

FP8 = torch.float8_e4m3fn
LARGEST_FP8 = torch.finfo(FP8).max
LEAST_SCALE = 1e-30  # for a row of zeros


def multiply(
    rows: Tensor, weights: Tensor, ends: Tensor, out: Tensor, scales: tuple[Tensor, Tensor] | None = None
) -> None:
    for group, span in enumerate(_spans(ends)):
        if scales is None:
            torch.mm(rows[span], weights[group], out=out[span])
        else:
            out[span] = rows[span].float() @ weights[group].float() * scales[0][span, None] * scales[1][group]


def multiply_transposed(left: Tensor, right: Tensor, ends: Tensor, out: Tensor, adds: bool) -> None:
    for own, span in zip(out, _spans(ends), strict=True):
        own.copy_(own.float().addmm_(left[span].T.float(), right[span].float(), beta=int(adds)))


def sum_groups(rows: Tensor, ends: Tensor) -> Tensor:
    return torch.stack([rows[span].sum(dim=0) for span in _spans(ends)])


def spread(rows: Tensor, places: Tensor | None, copies: Tensor, scales: Tensor | None = None) -> None:
    if places is None:
        places = torch.arange(len(rows), device=rows.device)[:, None]
    if scales is not None:
        rows, own_scales = _cast(rows, dim=1)
        scales[places] = own_scales
    copies[places] = rows[:, None]


def collect(copies: Tensor, places: Tensor) -> Tensor:
    return copies[places].sum(dim=1)


def cast_columns(weights: Tensor) -> tuple[Tensor, Tensor]:
    values, scales = _cast(weights, dim=1)
    return values, scales[:, 0]


def _cast(values: Tensor, dim: int) -> tuple[Tensor, Tensor]:
    scales = (values.abs().amax(dim, keepdim=True).float() / LARGEST_FP8).clamp(min=LEAST_SCALE)
    return (values * scales.reciprocal()).to(FP8), scales


def _spans(ends: Tensor) -> list[slice]:
    return [slice(start, end) for start, end in pairwise([0, *ends.tolist()])]
