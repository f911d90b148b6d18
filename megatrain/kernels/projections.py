"""The experts' two projections as operators that the compiler does not look into.

The up projection takes tokens, and gives a row for each of a token's experts. The down projection takes such rows, and
gives each token the sum of its results. The wide copies on the tokens' side are the largest tensors of a layer. They
exist only inside an operator, so they are neither saved nor alive at the same time.
"""

from typing import Any

import torch
from torch import Tensor

from megatrain.kernels import grouped
from megatrain.kernels.casts import keeping_casts
from megatrain.kernels.fetching import fetcher_of
from megatrain.kernels.grouped import GroupedProduct
from megatrain.kernels.receiving import hand_over, nothing_left


@torch.library.custom_op("megatrain::project_experts", mutates_args=())
def project(
    rows: Tensor, weights: Tensor, ends: Tensor, places: Tensor, up: bool, transposed: bool, fp8: bool, direct: bool
) -> Tensor:
    """`weights` is (experts, outputs, inputs), or (experts, inputs, outputs) if `transposed`."""
    return _multiply(rows, weights, not transposed, ends, places.contiguous(), up, fp8)


@project.register_fake
def _(rows: Tensor, weights: Tensor, ends: Tensor, places: Tensor, up: bool, transposed: bool, *_: bool) -> Tensor:
    return rows.new_empty((places.numel() if up else places.shape[0], weights.shape[2 if transposed else 1]))


@torch.library.custom_op("megatrain::project_experts_backward", mutates_args=())
def _gradients(
    gradient: Tensor,
    rows: Tensor,
    weights: Tensor,
    ends: Tensor,
    places: Tensor,
    up: bool,
    transposed: bool,
    fp8: bool,
    direct: bool,
    trained: bool,
) -> tuple[Tensor, Tensor]:
    """Of the rows and of the weights. The weights' is never computed in fp8."""
    places = places.contiguous()
    if up or fp8:
        of_rows = _multiply(gradient, weights, transposed, ends, places, not up, fp8)
        if trained and up:
            rows = grouped.spread(rows, places)
        elif trained:
            gradient = grouped.spread(gradient, places)
    else:  # both products read the same copies
        gradient = grouped.spread(gradient, places)
        of_rows = _product(gradient, weights, transposed, ends, None, fp8)

    product = GroupedProduct(rows, gradient, ends) if transposed else GroupedProduct(gradient, rows, ends)
    if trained and direct:
        return of_rows, hand_over(weights, product)
    of_weights = _for_autograd(weights, direct, trained)
    if trained:
        product.write_to(of_weights)
    return of_rows, of_weights


@_gradients.register_fake
def _(gradient: Tensor, rows: Tensor, weights: Tensor, *rest: Any) -> tuple[Tensor, Tensor]:
    *_, direct, trained = rest
    return rows.new_empty(rows.shape), _for_autograd(weights, direct, trained)


def _for_autograd(weights: Tensor, direct: bool, trained: bool) -> Tensor:
    return weights.new_empty(weights.shape) if trained and not direct else nothing_left(weights)


def _multiply(
    rows: Tensor, weights: Tensor, flipped: bool, ends: Tensor, places: Tensor, from_tokens: bool, fp8: bool
) -> Tensor:
    results = _product(rows, weights, flipped, ends, places if from_tokens else None, fp8)
    return results if from_tokens else grouped.collect(results, places)


def _product(rows: Tensor, weights: Tensor, flipped: bool, ends: Tensor, places: Tensor | None, fp8: bool) -> Tensor:
    """With each expert's matrix, transposed if `flipped`. With `places`, the rows are spread first."""
    fetch, matrices = fetcher_of(weights), weights.mT if flipped else weights
    if fp8 and not fetch:
        return grouped.multiply_in_fp8(rows, matrices, ends, places)
    rows = rows if places is None else grouped.spread(rows, places)
    if not fetch:
        return grouped.multiply(rows, matrices, ends)
    results = rows.new_empty((len(rows), matrices.shape[2]))
    with keeping_casts({}, with_values=False):  # casts are known by their address, which the parts share
        for part, fetched in fetch(ends):
            results[part.rows] = _product(rows[part.rows], fetched, flipped, part.ends, None, fp8)
    return results


def _save(ctx: Any, inputs: tuple[Any, ...], output: Tensor) -> None:
    rows, weights, ends, places, *ctx.options = inputs
    ctx.save_for_backward(rows, weights, ends, places)


def _backward(context: Any, gradient: Tensor) -> tuple[Tensor | None, ...]:
    trained = context.needs_input_grad[1]
    of_rows, of_weights = _gradients(gradient, *context.saved_tensors, *context.options, trained)
    return of_rows, of_weights if trained else None, *[None] * 6


project.register_autograd(_backward, setup_context=_save)
