"""The one product that PyTorch does not offer: of two fp8 matrices, added straight to a sum.

It comes from the cuBLASLt that PyTorch has loaded. Triton's is slower, and keeps fewer digits of a long sum.
"""

import ctypes
from contextlib import ExitStack
from ctypes import byref, c_float, c_int, c_int64, c_size_t, c_void_p, sizeof
from functools import cache
from typing import Any

import torch
from torch import Tensor

# From cublasLt.h and the headers that it includes.
_TYPES = {torch.float32: 0, torch.bfloat16: 14, torch.float8_e4m3fn: 28}
_COMPUTE_32F, _OP_T = 68, 1
_TRANSA, _A_SCALE_POINTER = 3, 17

_WORKSPACE_BYTES = 32 << 20  # what NVIDIA recommends for Hopper


def add_product(total: Tensor, left: Tensor, right: Tensor, scale: Tensor) -> None:
    """Adds the product of (P, K) and (Q, K), times `scale`, to (P, Q). All are contiguous, with sides aligned to 16."""
    with ExitStack() as stack:

        def create(kind: str, *arguments: Any) -> c_void_p:
            _call(f"{kind}Create", byref(made := c_void_p()), *arguments)
            stack.callback(_call, f"{kind}Destroy", made)
            return made

        def matrix(tensor: Tensor) -> tuple[c_void_p, c_void_p]:
            """cuBLAS reads by column, so it sees each matrix transposed."""
            height, width = map(c_int64, tensor.shape)
            return c_void_p(tensor.data_ptr()), create("MatrixLayout", _TYPES[tensor.dtype], width, height, width)

        product = create("MatmulDesc", _COMPUTE_32F, _TYPES[torch.float32])
        for name, value in ((_TRANSA, c_int(_OP_T)), (_A_SCALE_POINTER, c_void_p(scale.data_ptr()))):
            _call("MatmulDescSetAttribute", product, name, byref(value), c_size_t(sizeof(value)))
        handle, stream = torch.cuda.current_blas_handle(), torch.cuda.current_stream().cuda_stream
        workspace = total.new_empty(_WORKSPACE_BYTES, dtype=torch.uint8)
        one, in_place = byref(c_float(1)), matrix(total)
        _call(
            "Matmul",
            *(c_void_p(handle), product, one, *matrix(right), *matrix(left), one, *in_place, *in_place),
            *(None, c_void_p(workspace.data_ptr()), c_size_t(_WORKSPACE_BYTES), c_void_p(stream)),
        )


def _call(name: str, *arguments: Any) -> None:
    if status := getattr(_library(), f"cublasLt{name}")(*arguments):
        raise RuntimeError(f"cublasLt{name} failed with the status {status}.")


@cache
def _library() -> ctypes.CDLL:
    return ctypes.CDLL(f"libcublasLt.so.{str(torch.version.cuda).partition('.')[0]}")
