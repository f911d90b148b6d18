"""What planning needs to know of a model, as plain numbers."""

from dataclasses import dataclass, field, replace
from functools import cached_property
from itertools import accumulate
from typing import NamedTuple

SMALLEST_SLICE = 4096  # tokens, unless it is set by hand
CHUNK_PATCHES = 32768  # that go through a tower's block at once, unless one image has more
DECODED_AHEAD_BYTES = 2**31  # the most host memory that images take while they wait for their step


class Measured(NamedTuple):
    """The measured activation memory for one token, in the kind of layer that needs the most."""

    saved_bytes: float
    peak_bytes: float  # while it is recomputed and differentiated
    seq_len: int  # of the rows that were measured


@dataclass(frozen=True)
class TowerSize:
    """What a vision tower costs for each patch of an image. The defaults are those of a model without one."""

    patches_per_token: int = 0
    width: int = 0
    pixels: int = 0  # values in a patch
    activation_width: int = 0  # as in `ModelSize`, for one block
    held_outputs: int = 0  # how many blocks' outputs and their gradients wait at once
    levels: int = 0  # of features, each as wide as the text model
    tile_patches: int | None = None  # None if images stay whole
    # Of the matrices, then of attention for each patch that it sees. Recomputing is left out.
    forward_flops: tuple[float, float] = (0, 0)
    backward_flops: tuple[float, float] = (0, 0)
    recomputed: float = 0  # the share of the blocks

    def flops(self, tokens: float, image_tokens: float, backward: bool, attention_weight: float = 1) -> float:
        """For that many tokens, of images that have `image_tokens` each."""
        of_matrices, of_pair = self.backward_flops if backward else self.forward_flops
        seen = self.tile_patches or image_tokens * self.patches_per_token
        return tokens * self.patches_per_token * (of_matrices + attention_weight * of_pair * seen)


@dataclass(frozen=True)
class ModelSize:
    """The sizes that a plan is made from. A unit's size is its number of elements."""

    embedding: int
    layers: tuple[int, ...]
    head: int | None  # None when tied to the embedding
    hidden: int
    vocabulary: int
    activation_width: int  # inputs plus outputs of the matrices that a token meets in one layer
    unfused_heads: int  # attention heads whose scores are written to memory
    window: int | None  # of sliding attention that needs a mask once rows are this long
    active: tuple[int, ...] = ()  # for each layer, the weights of the matrices that a token meets
    attention_width: int = 0  # heads times their size
    key_width: int = 0  # key heads times their size
    router_loss: bool = False
    has_experts: bool = False
    expert_weights: int = 0  # of the largest layer, in stacks that our grouped products compute
    experts: int = 0  # in a stack
    expert_size: int = 0  # of one expert's largest matrix
    largest_core: int = 0  # of a layer without its stacks
    experts_train: bool = True  # whether any of those stacks has a gradient
    copied_width: int = 0  # of `activation_width`: a token's copies for its experts, which those products never save
    adapted_width: int = 0  # of `activation_width`, in a mean layer: that of the matrices with an adapter
    sliceable: bool = False
    derived_width: int = 0  # the part of `activation_width` that is outputs of norms and of the activation function
    direct_head: bool = False  # whether a GPU multiplies the head's gradient straight into its fp32 sum
    factors: int = 0  # the rows and columns of all matrices, and the elements of all vectors
    linked_width: int = 0  # values for each token that reach layers beside the hidden state
    other_layers: int = 0  # how many layers have no softmax attention
    loops: bool = False  # a scan is a Python loop, which the compiler would unroll for every length of row
    measured: Measured | None = None  # takes the place of the formula
    frozen: tuple[int, ...] = ()  # each unit's frozen elements, in the order of `by_residence`
    lowest_trained: int = 0  # the layers below it have no backward pass
    tower_units: tuple[int, ...] = ()
    tower: TowerSize = field(default_factory=TowerSize)

    def saved_bytes(self, element_bytes: int, seq_len: int, compiled: bool) -> float:
        """What a layer saves for one token. Compiled, matrices that read the same input share it."""
        if self.measured:
            return self.measured.saved_bytes + 10 * self.unfused_heads * (seq_len - self.measured.seq_len)
        width = self.activation_width - 3 * self.hidden if compiled else 1.6 * self.activation_width
        return element_bytes * max(width, 0.7 * self.activation_width) + 10 * self.unfused_heads * seq_len

    def peak_bytes(self, element_bytes: int, seq_len: int, compiled: bool) -> float:
        """The most that a layer holds for one token while it is recomputed and differentiated."""
        saved = self.saved_bytes(element_bytes, seq_len, compiled)
        return saved * self.measured.peak_bytes / self.measured.saved_bytes if self.measured else 1.64 * saved

    def by_residence(self) -> list[int]:
        """Units in the order in which they move to the GPU.

        Taking the embedding and the head first shrinks the slots to a layer's size. Taking early layers next lets
        the forward pass start while the CPU is still updating the later ones.
        """
        return [self.embedding, *([] if self.head is None else [self.head]), *self.tower_units, *self.layers]

    def streamed(self, resident_units: int) -> tuple[int, int]:
        """The total size of the units that are not resident, and the size of the largest of them."""
        return self._tails[max(0, len(self._tails) - 1 - resident_units)]

    def last(self, units: int) -> int:
        """The total size of the last `units` units of `by_residence`."""
        return self._tails[units][0]

    @property
    def units(self) -> int:
        return self.outer_units + len(self.tower_units) + len(self.layers)

    @property
    def outer_units(self) -> int:
        """The embedding and the head, which are one unit or two."""
        return 1 if self.head is None else 2

    @property
    def backward_layers(self) -> int:
        return max(0, len(self.layers) - self.lowest_trained)

    @cached_property
    def trained(self) -> "ModelSize":
        """The same units without their frozen parameters."""
        if not any(self.frozen):
            return self
        embedding, *others = (size - frozen for size, frozen in zip(self.by_residence(), self.frozen, strict=False))
        head = None if self.head is None else others.pop(0)
        tower, layers = tuple(others[: len(self.tower_units)]), tuple(others[len(self.tower_units) :])
        return replace(self, embedding=embedding, head=head, tower_units=tower, layers=layers, frozen=())

    @cached_property
    def with_grouped_experts(self) -> "ModelSize":
        """For the memory of activations in the engine. A baseline computes experts in transformers' way."""
        return replace(self, activation_width=self.activation_width - self.copied_width, copied_width=0)

    @cached_property
    def cores(self) -> "ModelSize":
        """With each layer cut to the largest core, and as much of that trained as can be."""
        first = self.units - len(self.layers)
        layers = tuple(min(layer, self.largest_core) for layer in self.layers)
        frozen = [max(0, core - trained) for core, trained in zip(layers, self.trained.layers, strict=True)]
        return replace(self, layers=layers, frozen=(*self.frozen[:first], *frozen) if self.frozen else ())

    @cached_property
    def largest_layer(self) -> int:
        return max(self.layers)

    @cached_property
    def active_weights(self) -> int:
        return sum(self.active[: len(self.layers)] or self.layers)

    @cached_property
    def _tails(self) -> list[tuple[int, int]]:
        units = [0, *reversed(self.by_residence())]
        return list(zip(accumulate(units), accumulate(units, max), strict=True))
