"""Master weights.

Under bf16 an fp32 master is stored as its rounded bf16 value and a signed 16-bit remainder. That loses nothing, and
the half that the GPU needs is ready to upload.
"""

import torch
from torch import Tensor

from megatrain.state.layout import Array, Role


def master_arrays(dtype: str, has_masters: bool) -> list[Array]:
    remainder = [Array("remainder", "int16", Role.REMAINDER)] if has_masters and dtype == "bf16" else []
    return [Array("weights", dtype, Role.WEIGHTS), *remainder]


def split_master(master: Tensor) -> tuple[Tensor, Tensor]:
    """Ties round away from zero. Rounding them to even could not be undone from a 16-bit remainder."""
    # Adding to some NaN patterns would carry into the sign and make a zero.
    bits = torch.where(master.isnan(), torch.nan, master).view(torch.int32)
    return ((bits + 0x8000) >> 16).to(torch.int16).view(torch.bfloat16), bits.to(torch.int16)


def join_master(weights: Tensor, remainder: Tensor) -> Tensor:
    return ((weights.view(torch.int16).to(torch.int32) << 16) + remainder).view(torch.float32)
