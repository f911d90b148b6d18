"""Takes the place of the functions through which a hybrid's layers mix tokens outside attention.

transformers hands each of them the model's keyword arguments, which say where packed rows start. Its plain PyTorch
ignores or refuses those. Here a convolution or a recurrent state starts afresh at each row.
"""

import sys
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from functools import cache
from itertools import pairwise
from typing import Any

import torch
from torch import Tensor
from transformers.activations import ACT2FN

from megatrain.kernels.convolutions import causal_convolution, convolve_apart
from megatrain.kernels.delta_rule import loaded_kernel
from megatrain.model.families import FAMILIES
from megatrain.model.hooks import replaced

Function = Callable[..., Any]

_MODULES = [
    "transformers.models.{0}.modeling_{0}".format(name.removesuffix("_text"))
    for name, abilities in FAMILIES.items()
    if abilities.packing and not abilities.replaceable_attention
]
_ROW_ARGUMENTS = ("seq_idx", "cu_seqlens", "cu_seq_lens_q")

_originals: dict[Function, Function] = {}  # by the function that takes its place


@contextmanager
def own_scans(with_kernels: bool) -> Iterator[None]:
    """For the families whose code is imported. If one of them renames a function, the probe sees rows mix."""
    kernel = loaded_kernel() if with_kernels else None
    makers: dict[str, tuple[Any, ...]] = {
        "causal_conv1d_fn": (_convolution,),
        "torch_chunk_gated_delta_rule": (_delta_rule, kernel),
        "mamba2_chunk_scan": (_mamba_scan,),
        "mamba2_split_conv1d_scan_combined": (_fused_mamba,),
    }
    with ExitStack() as stack:
        for module in filter(None, map(sys.modules.get, _MODULES)):
            for name in makers.keys() & vars(module).keys():
                current = getattr(module, name)
                stack.enter_context(replaced(module, name, _made(_originals.get(current, current), *makers[name])))
        yield


@cache
def _made(original: Function, maker: Function, *options: Any) -> Function:
    """The same function every time, so that compiled layers stay valid."""
    function = maker(original, *options)
    _originals[function] = original
    return function


def _convolution(original: Function) -> Function:
    def convolve(hidden: Tensor, weight: Tensor, bias: Tensor | None = None, **options: Any) -> Tensor:
        row_numbers, dilation, activation = (
            options.get("seq_idx"),
            options.get("dilation", 1),
            options.get("activation"),
        )
        if torch.compiler.is_compiling() and dilation == 1:
            output = causal_convolution(hidden, weight, bias, row_numbers)
            return ACT2FN[activation](output) if activation else output
        if row_numbers is None:
            return original(hidden, weight, bias, **options)
        options, reach = _for_one_row(options), (weight.shape[-1] - 1) * dilation
        return convolve_apart(lambda line: original(line, weight, bias, **options), hidden, row_numbers, reach)

    return convolve


def _delta_rule(original: Function, kernel: Function | None) -> Function:
    def scan(query: Tensor, key: Tensor, value: Tensor, g: Tensor, beta: Tensor, **options: Any) -> Any:
        inputs, bounds = (query, key, value, g, beta), options.get("cu_seqlens")
        has_state = options.get("initial_state") is not None or options.get("output_final_state")
        if kernel is not None and options.get("use_qk_l2norm_in_kernel") and not has_state:
            return kernel(*inputs, bounds), None
        if bounds is None:
            return original(*inputs, **options)
        return _row_by_row(lambda *row: original(*row, **_for_one_row(options))[0], inputs, bounds), None

    return scan


def _mamba_scan(original: Function) -> Function:
    def scan(hidden: Tensor, steps: Tensor, rates: Tensor, writes: Tensor, reads: Tensor, **options: Any) -> Any:
        bounds = options.get("cu_seq_lens_q")
        if bounds is None:
            return original(hidden, steps, rates, writes, reads, **options)

        def scan_row(*row: Tensor) -> Tensor:
            return original(*row[:2], rates, *row[2:], **_for_one_row(options))

        return _row_by_row(scan_row, (hidden, steps, writes, reads), bounds)

    return scan


def _fused_mamba(original: Function) -> Function:
    def mix(*inputs: Any, **options: Any) -> Tensor | None:
        """On None, the layer goes on to call its convolution and its scan separately."""
        return original(*inputs, **options) if options.get("cu_seq_lens_q") is None else None

    return mix


@torch.compiler.disable  # which would unroll the loops over rows and chunks anew for each line
def _row_by_row(scan: Function, inputs: Sequence[Tensor], bounds: Tensor) -> Tensor:
    """Each input has the shape [1, tokens, ...]."""
    lengths = [end - start for start, end in pairwise(bounds.tolist())]
    rows = zip(*(part.split(lengths, dim=1) for part in inputs), strict=True)
    return torch.cat([scan(*row) for row in rows], dim=1)


def _for_one_row(options: dict[str, Any]) -> dict[str, Any]:
    return {name: value for name, value in options.items() if name not in _ROW_ARGUMENTS}
