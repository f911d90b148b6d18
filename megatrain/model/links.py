"""Links: tensors with a gradient that reach a layer beside the hidden state.

Gemma 4 has both kinds. Its embedding makes an input for each layer, and its last layers attend to keys and values that
earlier ones leave in a shared dictionary. No autograd graph spans two units, so their gradients are carried by hand.
"""

from collections.abc import Sequence
from dataclasses import dataclass, field
from functools import partial
from itertools import count
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.utils._pytree import tree_leaves, tree_map

from megatrain.model.stand_ins import Arguments, Place

# Either (layer, the argument's place), or (the layer that wrote it, its key in the dictionary, the tensor's number).
Link = tuple[Any, ...]


@dataclass
class Wiring:
    """Where a model's links are. Both dictionaries go by the layer's number."""

    learned: dict[int, list[Place]] = field(default_factory=dict)  # arguments that the embedding makes
    shared: Place | None = None  # the argument that holds the dictionary
    written: dict[int, list[Any]] = field(
        default_factory=dict
    )  # the keys that a layer writes into the shared dictionary


class Call(NamedTuple):
    """One run of a layer."""

    layer: int
    arguments: Arguments
    read: dict[Link, Tensor]  # the links among the arguments, as leaves of the layer's graph


class Links:
    """Carries one micro-batch's links forward, and their gradients backward."""

    def __init__(self, wiring: Wiring) -> None:
        self._wiring = wiring
        self._written: dict[tuple[int, Any], Any] = {}  # by layer and key, the earliest first
        self._gradients: dict[Link, Tensor] = {}

    def call(self, layer: int, arguments: Arguments) -> Call:
        read: dict[Link, Tensor] = {}

        def leaf(link: Link, tensor: Tensor) -> Tensor:
            read[link] = tensor.detach().requires_grad_(torch.is_grad_enabled() and tensor.is_floating_point())
            return read[link]

        def numbered(source: Link, numbers: count, tensor: Tensor) -> Tensor:
            return leaf((*source, next(numbers)), tensor)

        for place in self._wiring.learned.get(layer, []):
            arguments = arguments.with_value(place, leaf((layer, place), arguments.at(place)))
        if self._wiring.shared is not None:
            earlier = {source: value for source, value in self._written.items() if source[0] < layer}
            shared = {source[1]: tree_map(partial(numbered, source, count()), earlier[source]) for source in earlier}
            arguments = arguments.with_value(self._wiring.shared, shared)
        return Call(layer, arguments, {link: tensor for link, tensor in read.items() if tensor.requires_grad})

    def keep(self, call: Call) -> None:
        """After a layer's forward pass, hold on to what it wrote for later layers."""
        for key, value in self._written_by(call).items():
            self._written[call.layer, key] = tree_map(Tensor.detach, value)

    def layer_gradients(self, call: Call) -> list[tuple[Tensor, Tensor]]:
        """Each tensor that the layer wrote, with the gradient that later layers accumulated for it."""
        written = self._written_by(call)
        return self._with_gradients(
            {(call.layer, key, n): t for key in written for n, t in enumerate(tree_leaves(written[key]))}
        )

    def embedding_gradients(self, arguments: list[Arguments]) -> list[tuple[Tensor, Tensor]]:
        """Each layer's input that the embedding made, with its accumulated gradient."""
        learned = self._wiring.learned
        return self._with_gradients(
            {(layer, at): arguments[layer].at(at) for layer in learned for at in learned[layer]}
        )

    def accumulate(self, call: Call, gradients: Sequence[Tensor | None]) -> None:
        """Store the gradients of `call.read`. Where several layers read a link, their gradients are summed in fp32."""
        for link, gradient in zip(call.read, gradients, strict=True):
            if gradient is not None:
                earlier = self._gradients.get(link)
                self._gradients[link] = gradient if earlier is None else earlier.float() + gradient

    def _written_by(self, call: Call) -> dict[Any, Any]:
        if self._wiring.shared is None:
            return {}
        return {key: call.arguments.at(self._wiring.shared)[key] for key in self._wiring.written[call.layer]}

    def _with_gradients(self, made: dict[Link, Tensor]) -> list[tuple[Tensor, Tensor]]:
        found = [(tensor, self._gradients.pop(link)) for link, tensor in made.items() if link in self._gradients]
        return [(tensor, gradient.to(tensor.dtype)) for tensor, gradient in found if tensor.requires_grad]
