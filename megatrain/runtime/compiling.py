"""The arithmetic of a layer and of the loss, compiled when that pays."""

import warnings
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager, nullcontext
from typing import Any

import torch
from torch import Tensor, nn
from torch._functorch import config as partitioner

from megatrain.hardware.machine import free_host_bytes
from megatrain.kernels.attention.backends import fastest_attention
from megatrain.kernels.convolutions import FusibleConvolutions
from megatrain.kernels.loss import cross_entropy, kl_divergence
from megatrain.model.stand_ins import Arguments

# Graphs for one function: kinds of layer, with and without gradients, for the planned shape, any shape and one row.
_MOST_GRAPHS = 32
_COMPILE_WORKERS_BYTES = 6e9  # with less host memory left, the compiler starts no worker processes

# These let backward recompute any elementwise result. Products, attention and random draws are still saved.
_SELECTIVE = {
    f"ban_recompute_{case}": False for case in ("used_far_apart", "long_fusible_chains", "materialized_backward")
}

# A cast passes over a row twice, first for its scale. Computing the row again is faster than storing it in between, and
# fp8 rounds away the digits that a fast exponential loses.
_FOR_FP8 = {"realize_reads_threshold": 8, "realize_opcount_threshold": 100, "use_fast_math": True}


class Kernels:
    """Layers are passed in as arguments, so all layers of a kind share one compiled graph.

    The planned shape gets a graph of its own. Other shapes, and packed lines, share a graph with symbolic sizes.
    """

    def __init__(
        self,
        compiled: bool,
        planned_shape: tuple[int, int] | None,
        selective: bool = False,
        has_convolutions: bool = False,
        fp8: bool = False,
    ) -> None:
        self._fp8 = fp8
        self._has_convolutions = has_convolutions
        self._compiled = compiled
        if compiled:  # about the softmax over a token's few experts, which costs nothing either way
            warnings.filterwarnings("ignore", r"\s*Online softmax is disabled", module=r"torch\._inductor")
        self._planned_shape = planned_shape
        self._output = self._compile_twice(_output)
        self._anchor = self._compile_twice(_anchor)
        self._selective = self._compile_twice(_selective_output) if selective else None
        self._effects = self._compile(_effects, False)
        self._cross_entropy = self._compile(cross_entropy, False)
        self._kl_divergence = self._compile(kl_divergence, False)

    def output(self, layer: nn.Module, hidden: Tensor, arguments: Arguments) -> Tensor:
        with self._choosing(hidden) as dynamic:
            if self._selective and hidden.requires_grad:
                with partitioner.patch(_SELECTIVE):
                    return self._selective[dynamic](layer, hidden, *arguments)
            return self._output[dynamic](layer, hidden, *arguments)

    def anchor(self, layer: nn.Module, hidden: Tensor, arguments: Arguments, gradient: Tensor) -> Tensor:
        """Recompute the layer, and return a scalar whose backward pass sends `gradient` into the layer's output."""
        with self._choosing(hidden) as dynamic:
            return self._anchor[dynamic](layer, hidden, *arguments, gradient)

    def effects(self, layer: nn.Module, hidden: Tensor, arguments: Arguments) -> None:
        """Run the layer only for what it leaves in its arguments."""
        with self._choosing(hidden):
            self._effects(layer, hidden, *arguments)

    @torch.no_grad()  # as when scoring, which would otherwise need a graph of its own
    def cross_entropy(
        self, logits: Tensor, targets: Tensor, scale: Tensor, temperature: Tensor | None = None
    ) -> tuple[Tensor, Tensor]:
        """Each target's loss, and the gradient of their sum, scaled by one number or by a column of them."""
        self._with_any_rows(logits, targets, scale)
        return self._cross_entropy(logits, targets, scale, temperature)

    @torch.no_grad()
    def kl_divergence(
        self, logits: Tensor, taught: Tensor, scale: Tensor, temperature: Tensor | None, reverse: bool
    ) -> tuple[Tensor, Tensor]:
        """The same, against a teacher's logits."""
        self._with_any_rows(logits, taught, scale)
        return self._kl_divergence(logits, taught, scale, temperature, reverse)

    def _with_any_rows(self, *tensors: Tensor) -> None:
        for tensor in tensors:
            if self._compiled and tensor.ndim:
                torch._dynamo.maybe_mark_dynamic(tensor, 0)

    def _compile_twice(self, function: Callable[..., Any]) -> dict[bool, Callable[..., Any]]:
        return {dynamic: self._compile(function, dynamic) for dynamic in (False, True)}

    def _compile(self, function: Callable[..., Any], dynamic: bool) -> Callable[..., Any]:
        # With PyTorch's own generator, the forward graph and the recomputing graph draw the same dropout masks.
        options: dict[str, Any] = {"fallback_random": True}
        if dynamic:  # this fusion holds only from certain sizes on, and a row on the other side would compile anew
            options["triton.mix_order_reduction"] = False
        if self._fp8:
            options |= _FOR_FP8
        if self._compiled and free_host_bytes() < _COMPILE_WORKERS_BYTES:
            options["compile_threads"] = 1
        return torch.compile(function, dynamic=dynamic, options=options) if self._compiled else function

    @contextmanager
    def _choosing(self, hidden: Tensor) -> Iterator[bool]:
        dynamic = hidden.shape[:2] != self._planned_shape
        with ExitStack() as stack:
            stack.enter_context(fastest_attention(hidden.device, fixed_shape=not dynamic))
            if self._compiled:
                stack.enter_context(FusibleConvolutions() if self._has_convolutions else nullcontext())
                stack.enter_context(torch._dynamo.config.patch(recompile_limit=_MOST_GRAPHS, specialize_float=True))
                # Otherwise sizes that happen to be equal at first, such as the width and a head's size, stay tied.
                stack.enter_context(torch.fx.experimental._config.patch(use_duck_shape=False))  # type: ignore[attr-defined]
            yield dynamic


def _output(layer: nn.Module, hidden: Tensor, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Tensor:
    output = layer(hidden, *args, **kwargs)
    return output if isinstance(output, Tensor) else output[0]


def _selective_output(layer: nn.Module, hidden: Tensor, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Tensor:
    """The compiler finds its graphs by function, whatever the partitioner's settings were."""
    return _output(layer, hidden, args, kwargs)


def _effects(layer: nn.Module, hidden: Tensor, args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
    layer(hidden, *args, **kwargs)


class _Inject(torch.autograd.Function):
    """Takes an output without reading it, so the compiler drops the layer's last matrix product from recomputing."""

    @staticmethod
    def forward(context: Any, output: Tensor, gradient: Tensor) -> Tensor:
        context.save_for_backward(gradient)
        return gradient.new_zeros(())

    @staticmethod
    def backward(context: Any, *scale: Tensor) -> tuple[Tensor, None]:
        return context.saved_tensors[0] * scale[0], None


def _anchor(layer: nn.Module, hidden: Tensor, args: tuple[Any, ...], kwargs: dict[str, Any], gradient: Tensor) -> Any:
    return _Inject.apply(_output(layer, hidden, args, kwargs), gradient)
