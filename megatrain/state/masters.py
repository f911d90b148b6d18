"""Master weights.

Under bf16 an fp32 master is stored as its rounded bf16 value and a signed 16-bit remainder. That loses nothing, and
the half that the GPU needs is ready to upload.
"""

import numpy as np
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


def join_master(weights: Tensor, remainder: Tensor, out: Tensor | None = None) -> Tensor:
    """On the host, temporaries would take fresh pages, which costs several times the arithmetic. NumPy makes none."""
    out = torch.empty_like(weights, dtype=torch.float32) if out is None else out
    high, bits = weights.view(torch.int16), out.view(torch.int32)
    if weights.is_cuda:
        torch.add(high.to(torch.int32) << 16, remainder, out=bits)
    else:
        np.left_shift(high.numpy(), 16, out=bits.numpy(), dtype=np.int32)
        np.add(bits.numpy(), remainder.numpy(), out=bits.numpy())
    return out
