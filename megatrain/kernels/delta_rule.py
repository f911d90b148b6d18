"""The gated delta rule on fla-core's GPU kernels, as an operator that the compiler calls without looking inside.

fla-core's own function turns the compiler off, which would cut a layer into several graphs. The operator calls the two
passes behind that function. They are not public, so any version but the tested one runs through its own function.
"""

import sys
from functools import cache
from typing import Any
from weakref import WeakKeyDictionary

import torch
from torch import Tensor

from megatrain.kernels.delta_rule_tuning import shorten_tuning

TESTED_VERSION = "0.6.2"

_PACKAGE = "fla.ops.gated_delta_rule"
_CHUNK_TOKENS = 64

# Listing a line's chunks makes the host wait for the GPU, so all layers share one list. Bounds are never rewritten.
_chunks: WeakKeyDictionary[torch.UntypedStorage, Tensor] = WeakKeyDictionary()


def loaded_kernel() -> Any:
    """`delta_rule` or a function like it. None unless transformers has imported fla-core, as it does if it can."""
    if _PACKAGE not in sys.modules:
        return None
    return delta_rule if getattr(sys.modules["fla"], "__version__", None) == TESTED_VERSION else _through_public_name


def delta_rule(query: Tensor, key: Tensor, value: Tensor, decay: Tensor, beta: Tensor, bounds: Tensor | None) -> Tensor:
    """Queries and keys are normalised first. `bounds` holds where the rows of a packed line start, and where it ends.

    The first three have the shape [rows, tokens, heads, size]. `beta`, and the logarithm `decay`, lack the last axis.
    """
    return _forward(*[part.contiguous() for part in (query, key, value, decay, beta)], bounds)[0]


def _through_public_name(*parts: Tensor | None) -> Tensor:
    *inputs, bounds = parts
    return sys.modules[_PACKAGE].chunk_gated_delta_rule(*inputs, use_qk_l2norm_in_kernel=True, cu_seqlens=bounds)[0]


@torch.library.custom_op("megatrain::delta_rule", mutates_args=())
def _forward(
    query: Tensor, key: Tensor, value: Tensor, decay: Tensor, beta: Tensor, bounds: Tensor | None
) -> tuple[Tensor, Tensor, Tensor, Tensor, Tensor, Tensor, Tensor]:
    """The output, and then what backward reads."""
    fla = _passes()
    value, decay, beta = (part.contiguous() for part in (value, decay, beta))
    (query, query_scales), (key, key_scales) = fla.l2norm_fwd(query), fla.l2norm_fwd(key)
    summed_decay, output, inverses, *_ = fla.chunk_gated_delta_rule_fwd(
        q=query, k=key, v=value, g=decay, beta=beta, output_final_state=False, **_options(key, bounds)
    )
    return output, query, query_scales, key, key_scales, summed_decay, inverses


@_forward.register_fake
def _(query: Tensor, key: Tensor, value: Tensor, decay: Tensor, *_: Any) -> tuple[Tensor, ...]:
    return (
        value.new_empty(value.shape),
        query.new_empty(query.shape),
        query.new_empty(query.shape[:-1], dtype=torch.float32),
        key.new_empty(key.shape),
        key.new_empty(key.shape[:-1], dtype=torch.float32),
        decay.new_empty(decay.shape, dtype=torch.float32),
        key.new_empty((*decay.shape, _CHUNK_TOKENS)),
    )


@torch.library.custom_op("megatrain::delta_rule_backward", mutates_args=())
def _gradients(
    gradient: Tensor,
    query: Tensor,
    query_scales: Tensor,
    key: Tensor,
    key_scales: Tensor,
    summed_decay: Tensor,
    inverses: Tensor,
    value: Tensor,
    beta: Tensor,
    bounds: Tensor | None,
) -> tuple[Tensor, Tensor, Tensor, Tensor, Tensor]:
    fla = _passes()
    named = {"q": query, "k": key, "v": value, "g": summed_decay, "beta": beta, "A": inverses, "do": gradient}
    of_query, of_key, of_value, of_beta, of_decay, *_ = fla.chunk_gated_delta_rule_bwd(
        **{name: part.contiguous() for name, part in named.items()}, dht=None, **_options(key, bounds)
    )
    of_query, of_key = fla.l2norm_bwd(query, query_scales, of_query), fla.l2norm_bwd(key, key_scales, of_key)
    return of_query, of_key, of_value, of_decay, of_beta


@_gradients.register_fake
def _(gradient: Tensor, *saved: Any) -> tuple[Tensor, ...]:
    query, _, key, _, summed_decay, _, value, beta, _ = saved
    return tuple(part.new_empty(part.shape) for part in (query, key, value, summed_decay, beta))


def _save(ctx: Any, inputs: tuple[Any, ...], output: tuple[Tensor, ...]) -> None:
    _query, _key, value, _decay, beta, bounds = inputs
    ctx.save_for_backward(*output[1:], value, beta, bounds)


def _backward(context: Any, gradient: Tensor, *_: Tensor) -> tuple[Tensor | None, ...]:
    return *_gradients(gradient, *context.saved_tensors), None


_forward.register_autograd(_backward, setup_context=_save)


@cache
def _passes() -> Any:
    shorten_tuning()
    return sys.modules[f"{_PACKAGE}.chunk"]


def _options(key: Tensor, bounds: Tensor | None) -> dict[str, Any]:
    options = {"scale": key.shape[-1] ** -0.5, "initial_state": None, "chunk_size": _CHUNK_TOKENS}
    if bounds is None:
        return options
    if (storage := bounds.untyped_storage()) not in _chunks:
        _chunks[storage] = _passes().prepare_chunk_indices(bounds, _CHUNK_TOKENS)
    return options | {"cu_seqlens": bounds, "chunk_indices": _chunks[storage]}
