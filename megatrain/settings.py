"""What a caller may choose about the engine. `planning/choices.py` says which choices go together.

An option in one of the `Options` classes is both a field of `Settings` and a key in the group of that name.
"""

import functools
import numbers
import os
import types
import typing
from collections.abc import Sequence
from dataclasses import dataclass, field

import numpy as np

from megatrain.config.migration import why_gone
from megatrain.config.option import Option, option, options_of
from megatrain.errors import InputError

BETAS = (0.9, 0.999)
EPSILON = 1e-8
ROW_ALIGNMENT = 64  # on a GPU, rows are padded to a multiple of this many tokens
MOST_ROW_TOKENS = 2**24
EXACT = {"optimizer": "adamw", "moments": "fp32", "weights": "fp32", "fp8": False}  # the paper's AdamW

_USUAL_LINE_TOKENS = 16384
_LISTS = {"freeze": "globs, such as [model.embed_tokens.*]", "lora_targets": "names, such as [q_proj,v_proj]"}
_KINDS: dict[type, tuple[typing.Any, str]] = {
    int: (numbers.Integral, "a whole number"),
    float: (numbers.Real, "a number"),
    bool: (bool | np.bool_, "True or False"),
    str: (str, "text"),
}

_Class = typing.TypeVar("_Class", bound=type)


@dataclass(frozen=True, kw_only=True)
class SystemOptions:
    # What is stored, and where.
    weights: str = option("fp32", "fp32 masters, or bf16 with stochastic rounding", choices=("fp32", "bf16"))
    moments: str = option("fp32", "AdamW's moments: fp32 or int8", choices=("fp32", "int8"))
    update_in_backward: bool = option(False, "store no gradient; needs optim.clip=0")
    placement: str = option("auto", "auto also keeps state on the GPU, and host does not", choices=("auto", "host"))
    disk_dir: str | None = option(None, "a folder for state that fits nowhere else")
    expert_groups: int | None = option(None, "a layer's experts reach the GPU in this many groups", range=(1,))

    # How a batch is divided. A full row has `seq_len` tokens.
    accumulation_size: int | None = option(None, "full rows in one gradient accumulation step", range=(1,))
    slice_tokens: int | None = option(None, "a longer row goes through a layer in slices of this size", range=(2,))

    # Activation checkpointing.
    checkpoint_interval: int | None = option(None, "save the input of every Kth layer", range=(1,))
    uncheckpointed_layers: int | None = option(None, "this many last layers save all their activations", range=(0,))
    depth_first_size: int | None = option(
        None, "full rows that go through the uncheckpointed layers and back together", range=(1,)
    )
    selective_checkpointing: bool | None = option(
        None, "uncheckpointed layers still recompute norms and activation functions"
    )
    offloaded_layers: int | None = option(None, "this many first layers' saved inputs go to host memory", range=(0,))

    # Arithmetic, and what overlaps with it.
    fp8: bool = option(False, "the layers' matrix products run in fp8")
    compile: bool | None = option(None, "compile the layers and the loss")
    weight_slots: int = option(2, "1 turns double buffering of weights off", range=(1, 2))
    gradient_slots: int = option(2, "1 turns double buffering of gradients off", range=(1, 2))
    overlap_update: bool = option(True, "run the update behind the next forward pass")
    share_update: bool | None = option(None, "the GPU does a share of the host state's update")


@dataclass(frozen=True, kw_only=True)
class ModelOptions:
    lora_rank: int | None = option(None, "train LoRA adapters of this rank on a frozen model", range=(1, 4096))
    lora_alpha: float | None = option(None, "over the rank, it scales the adapters; twice the rank", range=(0.000001,))
    adapter: str | None = option(None, "the folder or hub name of a PEFT adapter to go on from")
    vision: str = option(
        "projector", "what trains beside the text model when rows have images", choices=("none", "projector", "all")
    )
    fold: int | None = option(None, "for measuring only: the layers share this many sets of host state", range=(1,))


@dataclass(frozen=True, kw_only=True)
class TrainOptions:
    micro_batch_size: int | None = option(None, "full rows computed at once", range=(1,))
    dtype: str | None = option(None, "of the arithmetic: bf16 on a GPU, and fp32 on a CPU", choices=("bf16", "fp32"))
    seed: int = option(0, "for random weights, row order and dropout", range=(0, 2**63 - 1))


@dataclass(frozen=True, kw_only=True)
class OptimOptions:
    lr: float | None = option(None, "the learning rate", range=(0,))
    weight_decay: float = option(0.01, "not applied to norms and biases", range=(0,))
    clip: float = option(1.0, "the limit on the global gradient norm; 0 is off", range=(0,))
    beta1: float = option(BETAS[0], "the decay of AdamW's mean", range=(0, 0.999999))
    beta2: float = option(BETAS[1], "the decay of AdamW's variance", range=(0, 0.999999))
    eps: float = option(EPSILON, "added to the root of AdamW's variance", range=(1e-30,))


@dataclass(frozen=True, kw_only=True)
class MemoryOptions:
    gpu_gb: float | None = option(None, "the budget on the GPU", range=(0,))
    host_gb: float | None = option(None, "the budget in host memory", range=(0,))
    disk_gb: float | None = option(None, "the budget on disk; 0 keeps the plan from using a disk by itself", range=(0,))


def _takes_key_names(settings: _Class) -> _Class:
    """Accept `name` for `optimizer`, whose key is optim.name. Refuse a removed setting by naming the current one."""
    initialise = vars(settings)["__init__"]

    @functools.wraps(initialise)
    def translating(self: object, **values: typing.Any) -> None:
        if reason := next(filter(None, map(why_gone, values)), None):
            raise InputError(reason)
        if "name" in values:  # it wins, because `dataclasses.replace` passes the old `optimizer` as well
            values["optimizer"] = values.pop("name")
        initialise(self, **values)

    settings.__init__ = translating  # type: ignore[misc]
    return settings


@_takes_key_names
@dataclass(frozen=True, kw_only=True)
class Settings(SystemOptions, ModelOptions, TrainOptions, OptimOptions, MemoryOptions):
    """The engine's settings. Whatever is left at None is chosen from the model and the machine."""

    # The keys for these differ in name, type or default, so their groups take them with `same_option`.
    batch_size: int = field(
        metadata={"option": Option("rows in a step, pairs with DPO, or prompts with GRPO", range=(1, 2**20))}
    )
    seq_len: int = field(
        metadata={"option": Option("the longest row; longer text goes on in further rows", range=(2, MOST_ROW_TOKENS))}
    )
    optimizer: str = option("adamw", "adamw or adafactor", choices=("adamw", "adafactor"))
    freeze: Sequence[str] = option((), "globs over the names of parameters that do not train")
    lora_targets: Sequence[str] = option((), "ends of the names that get adapters; all of the layers' linear modules")
    export_adapter: bool = option(False, "export PEFT's adapter folder, in place of the merged model")
    pack: bool = option(False, "compute rows end to end, without padding; a run does so wherever that is faster")
    share_prefixes: bool | None = option(None, "compute once what rows begin with in common; on where exact and faster")

    # These have no key. A run works them out.
    dropout: bool = option(True, "False trains without dropout, whatever the model's config says")
    device: str | None = option(None, "by default the GPU, if there is one")
    batch_tokens: int | None = option(None, "the most tokens in a step, if full rows would make more", range=(1,))
    prefix_tokens: int = option(
        0, "with shared prefixes: what each micro-batch repeats beyond batch_tokens", range=(0,)
    )
    image_share: float = option(0.0, "of a step's tokens; above 0, rows may have images", range=(0, 1))
    reserved_host_bytes: int = option(0, "of the plan's host memory, set aside for a teacher", range=(0,))
    reserved_device_bytes: int = option(0, "the same on the compute device", range=(0,))
    cache_tokens: int = option(
        0, "of the prompts and replies in one call of generate; the plan leaves room for their keys", range=(0,)
    )
    ranks: int | None = option(
        None, "the size of the default process group, whose ranks share the state and the batch", range=(1, 4096)
    )

    if typing.TYPE_CHECKING:
        name: str = "adamw"  # lets a type checker accept `Settings(name=...)`
    else:
        name = property(lambda self: self.optimizer)

    def __post_init__(self) -> None:
        for name, value in vars(self).items():
            if (name == "device" and type(value).__module__ == "torch") or isinstance(value, os.PathLike):
                object.__setattr__(self, name, str(value))
            else:
                check_setting(name, value, name)
        for name in _LISTS:
            value = getattr(self, name)
            object.__setattr__(self, name, (value,) if isinstance(value, str) else tuple(value))

    @property
    def has_adapters(self) -> bool:
        return bool(self.lora_rank or self.adapter)

    @property
    def tower(self) -> str | None:
        """What trains of the vision tower, or None if it is left out."""
        return self.vision if self.image_share else None

    @property
    def full_rows(self) -> int:
        """How many rows of `seq_len` tokens are as large as one rank's largest step."""
        rows, tokens, ranks = self.batch_size, self.batch_tokens, self.ranks or 1
        if ranks > 1:  # a rank is dealt at most one row more than an even share of the tokens
            rows, tokens = -(-rows // ranks), tokens and tokens // ranks + self.seq_len
        if tokens and self.share_prefixes:
            tokens = int(tokens * self.repeating()) + self.prefix_tokens
        elif tokens and not self.pack:  # the most padding that `batch.split` adds
            tokens += tokens // 8 + ROW_ALIGNMENT * (rows + 8 * int(rows).bit_length())
        return min(rows, -(-tokens // self.seq_len)) if tokens else rows

    def repeating(self, line_tokens: int = _USUAL_LINE_TOKENS) -> float:
        """By how much the repeated prefix multiplies a step's tokens, with micro-batches of that size."""
        return 1 + self.prefix_tokens / max(line_tokens - self.prefix_tokens, self.seq_len / 2, 1)

    def rate(self, hidden_size: int) -> float:
        """The learning rate. Adafactor's is relative to each tensor's scale, and is smaller for a wider model."""
        if self.lr is not None:
            return self.lr
        return 1 / hidden_size if self.optimizer == "adafactor" else self.scaled_rate(1e-5)

    def scaled_rate(self, full_rate: float) -> float:
        """A default rate of AdamW for this run. Adapters learn best at about ten times that of a whole model."""
        return float(f"{10 * full_rate:.6g}") if self.has_adapters else full_rate

    @property
    def is_exact(self) -> bool:
        return all(getattr(self, name) == value for name, value in EXACT.items())


_OPTIONS = options_of(Settings)
_TYPES = {name: typing.get_args(hint) or (hint,) for name, hint in typing.get_type_hints(Settings).items()}


def check_setting(name: str, value: typing.Any, shown_as: str) -> None:
    """Refuse a value that the setting `name` cannot take, calling it `shown_as` in the message."""
    if name in _LISTS:
        if not isinstance(value, str | list | tuple) or not all(isinstance(glob, str) for glob in value):
            raise InputError(f"{shown_as} must be a list of {_LISTS[name]}, not {value!r}.")
        return
    kind, *others = _TYPES[name]
    if value is None and types.NoneType in others:
        return
    accepted, words = _KINDS[kind]
    if not isinstance(value, accepted) or (kind is not bool and isinstance(value, bool)):
        raise InputError(f"{shown_as} must be {words}, not {value!r}.")
    _OPTIONS[name].check(value, shown_as)
