"""What a caller may choose about the engine. `planning/choices.py` says which choices go together."""

import numbers
import os
import types
import typing
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from megatrain.config.former_names import accepts_former_names
from megatrain.errors import InputError, require_choice, require_range

BETAS = (0.9, 0.999)
EPSILON = 1e-8
ROW_ALIGNMENT = 64  # tokens, to which a GPU's rows are padded
EXACT = {"optimizer": "adamw", "moments": "fp32", "weights": "fp32", "fp8": False}  # the paper's AdamW

# The allowed values of each setting. The upper limits lie far above real use, and stop a typo from eating the machine.
RANGES: dict[str, tuple[float, ...]] = {
    "batch_size": (1, 2**20),
    "seq_len": (2, 2**24),
    "lr": (0,),
    "weight_decay": (0,),
    "clip": (0,),
    "beta1": (0, 0.999999),
    "beta2": (0, 0.999999),
    "eps": (1e-30,),
    "seed": (0, 2**63 - 1),
    "gpu_gb": (0,),
    "host_gb": (0,),
    "disk_gb": (0,),
    "micro_batch_size": (1,),
    "accumulation_size": (1,),
    "checkpoint_interval": (1,),
    "uncheckpointed_layers": (0,),
    "weight_slots": (1, 2),
    "gradient_slots": (1, 2),
    "batch_tokens": (1,),
    "fold": (1,),
    "ranks": (1, 4096),
    "slice_tokens": (2,),
    "offloaded_layers": (0,),
    "depth_first_size": (1,),
}
CHOICES = {
    "dtype": ("bf16", "fp32"),
    "placement": ("auto", "host"),
    "weights": ("fp32", "bf16"),
    "moments": ("fp32", "int8"),
    "optimizer": ("adamw", "adafactor"),
}
_KINDS: dict[type, tuple[typing.Any, str]] = {
    int: (numbers.Integral, "a whole number"),
    float: (numbers.Real, "a number"),
    bool: (bool | np.bool_, "True or False"),
    str: (str, "text"),
}


@accepts_former_names
@dataclass(frozen=True, kw_only=True)
class Settings:
    """The engine's settings. Whatever is left at None is chosen from the model and the machine."""

    batch_size: int  # the most rows in one step
    seq_len: int  # the longest row
    optimizer: str = "adamw"  # or "adafactor". Its key is optim.name, so `name` is accepted too
    lr: float | None = None  # see `rate`
    weight_decay: float = 0.01  # not applied to norms and biases
    clip: float = 1.0  # limit on the global gradient norm; 0 is off
    beta1: float = BETAS[0]
    beta2: float = BETAS[1]
    eps: float = EPSILON
    freeze: Sequence[str] = ()  # globs over the names of the parameters that do not train
    dropout: bool = True  # False trains without it, whatever the model's config says
    seed: int = 0  # for random weights and dropout
    device: str | None = None  # the GPU if there is one
    dtype: str | None = None  # bf16 on a GPU, fp32 on a CPU
    fp8: bool = False  # the layers' matrix products run in fp8
    pack: bool = False  # compute rows end to end, without padding
    batch_tokens: int | None = None  # the most tokens in a step, if that is less than full rows make

    ranks: int | None = None  # the size of the default process group, whose ranks then share the state and the batch

    # What is stored, and where.
    weights: str = "fp32"  # "bf16" keeps no master weights, and rounds updates stochastically
    moments: str = "fp32"  # or "int8"
    update_in_backward: bool = False  # store no gradient. It needs clip=0
    placement: str = "auto"  # "host" keeps no state on the GPU
    gpu_gb: float | None = None
    host_gb: float | None = None
    disk_dir: str | None = None  # for state that fits nowhere else
    disk_gb: float | None = None
    fold: int | None = None  # for measuring only: the layers share this many sets of host state, and learn nothing

    # How a batch is divided. Sizes count rows of `seq_len` tokens.
    micro_batch_size: int | None = None  # rows computed at once
    accumulation_size: int | None = None  # rows in one gradient accumulation step, which streams the model once
    depth_first_size: int | None = None  # rows that go through the uncheckpointed layers and back before the next do
    slice_tokens: int | None = None  # longer rows go through a layer in slices of this many tokens

    # Activation checkpointing.
    checkpoint_interval: int | None = None  # save the input of every Kth layer
    uncheckpointed_layers: int | None = None  # the last layers save all their activations, and are not recomputed
    selective_checkpointing: bool | None = None  # those layers still recompute their norms and activation function
    offloaded_layers: int | None = None  # the first layers' saved inputs go to host memory

    # What overlaps with what.
    compile: bool | None = None
    weight_slots: int = 2  # 1 turns double buffering off
    gradient_slots: int = 2  # with 1, a gradient waits for the last one's download
    overlap_update: bool = True  # run the update behind the next forward pass
    share_update: bool | None = None  # the GPU updates a share of the host's state, streaming it both ways
    lend_state: bool | None = None  # has no effect any more

    def __post_init__(self) -> None:
        for name, value in vars(self).items():
            if (name == "device" and type(value).__module__ == "torch") or isinstance(value, os.PathLike):
                object.__setattr__(self, name, str(value))
            else:
                check_setting(name, value, name)
        object.__setattr__(self, "freeze", (self.freeze,) if isinstance(self.freeze, str) else tuple(self.freeze))

    @property
    def full_rows(self) -> int:
        """How many rows of `seq_len` tokens are as large as one rank's largest step."""
        rows, tokens, ranks = self.batch_size, self.batch_tokens, self.ranks or 1
        if ranks > 1:  # as they are dealt, a rank's rows exceed an even share by less than one
            rows, tokens = -(-rows // ranks), tokens and tokens // ranks + self.seq_len
        if tokens and not self.pack:  # the most padding that `batch.split` adds
            tokens += tokens // 8 + ROW_ALIGNMENT * (rows + 8 * int(rows).bit_length())
        return min(rows, -(-tokens // self.seq_len)) if tokens else rows

    def rate(self, hidden_size: int) -> float:
        """The learning rate. Adafactor's is a share of each tensor's size, and a wider model takes a smaller share."""
        if self.lr is not None:
            return self.lr
        return 1 / hidden_size if self.optimizer == "adafactor" else 1e-5

    @property
    def is_exact(self) -> bool:
        return all(getattr(self, name) == value for name, value in EXACT.items())


_TYPES = {name: typing.get_args(hint) or (hint,) for name, hint in typing.get_type_hints(Settings).items()}


def check_setting(name: str, value: typing.Any, shown_as: str) -> None:
    """Refuse a value that the setting `name` cannot take, calling it `shown_as` in the message."""
    if name == "freeze":
        if not isinstance(value, str | list | tuple) or not all(isinstance(glob, str) for glob in value):
            raise InputError(f"{shown_as} must be a list of globs, such as [model.embed_tokens.*], not {value!r}.")
        return
    kind, *others = _TYPES[name]
    if value is None and types.NoneType in others:
        return
    accepted, words = _KINDS[kind]
    if not isinstance(value, accepted) or (kind is not bool and isinstance(value, bool)):
        raise InputError(f"{shown_as} must be {words}, not {value!r}.")
    if name in RANGES:
        require_range(shown_as, value, *RANGES[name])
    if name in CHOICES:
        require_choice(shown_as, value, CHOICES[name])
