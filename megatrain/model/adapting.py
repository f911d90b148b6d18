"""Puts PEFT's modules into a model's layers, and freezes everything else.

A parameter of the base keeps its name. One of an adapter has its key in PEFT's file, without that file's prefix.
"""

import re
import warnings
from dataclasses import dataclass
from importlib.util import find_spec
from typing import Any

import torch
from torch import Tensor, nn
from transformers import PreTrainedModel
from transformers.pytorch_utils import Conv1D

from megatrain.errors import InputError, Unsupported, listed
from megatrain.model.adapters import ADAPTER_TENSORS, Adapters, StoredAdapter, is_named, spelled_as
from megatrain.model.token_rows import TokenRows, train_rows
from megatrain.model.units import Entry

ADAPTER = "default"  # PEFT's name for a model's only adapter

_ROUTERS = {"gate", "router", "shared_expert_gate"}
_MERGED_AT_ONCE = 2**24  # elements, which bounds the fp32 temporaries


@dataclass(frozen=True)
class LowRank:
    """One adapted weight. `name` is its module's, or for a stack of experts its own."""

    name: str
    base: Entry
    down: Entry  # PEFT's A
    up: Entry  # PEFT's B
    wrapper: Any  # PEFT's module

    def merge(self, weight: Tensor, down: Tensor, up: Tensor) -> Tensor:
        """A copy of `weight` with the adapter added in fp32, and rounded once."""
        module = self.base.owners[0][0]
        if weight.ndim == 3:
            down, up = by_expert(down, up, len(weight))
        is_transposed = isinstance(module, Conv1D) or getattr(module, "is_transposed", False)
        left, right = (down.mT, up.mT) if is_transposed else (up, down)
        left, right = left.to(weight.device, torch.float32), right.to(weight.device, torch.float32)
        merged, step = torch.empty_like(weight), max(1, _MERGED_AT_ONCE // weight[0].numel())
        for part in (slice(first, first + step) for first in range(0, len(weight), step)):
            change = left[part] @ (right[part] if weight.ndim == 3 else right)
            merged[part] = change.mul_(self.wrapper.scaling[ADAPTER]).add_(weight[part])
        return merged


@dataclass(frozen=True)
class Adapted:
    """What a model has beside its base."""

    adapters: Adapters
    low_ranks: list[LowRank]
    token_rows: list[TokenRows]
    whole: list[Entry]  # parameters of the base that train as they are, which PEFT calls `modules_to_save`

    @property
    def entries(self) -> list[Entry]:
        factors = [entry for each in self.low_ranks for entry in (each.down, each.up)]
        return factors + [each.entry for each in self.token_rows]


def by_expert(down: Tensor, up: Tensor, experts: int) -> tuple[Tensor, Tensor]:
    """PEFT's two matrices for a stack of experts, as (experts, rank, inputs) and (experts, outputs, rank)."""
    return down.reshape(experts, -1, down.shape[1]), up.reshape(up.shape[0], -1, experts).permute(2, 0, 1)


def adapt(
    model: PreTrainedModel,
    stack: nn.ModuleList,
    entries: list[Entry],
    adapters: Adapters,
    new_rows: list[int],
    whole: list[Entry],
) -> Adapted:
    """`entries` are all of the text model's. The embedding's and the head's `new_rows` train too."""
    paths = {module: name for name, module in model.named_modules()}
    chosen = _choose(_candidates(model, stack, entries, paths), adapters)
    # The model's files are matched with the base's names, and transformers converts some tensors by their shapes.
    model.get_parameter = dict(model.named_parameters(remove_duplicate=False)).__getitem__
    _inject(stack, paths[stack], chosen, adapters)
    model.register_state_dict_post_hook(_as_the_base)
    for entry in entries:
        entry.frozen = True

    low_ranks = []
    for path, wrapper in model.named_modules():
        if isinstance(getattr(wrapper, "lora_A", None), nn.ModuleDict):
            attribute = getattr(wrapper, "parameter_name", None)
            name = path.replace(".base_layer", "") + (f".{attribute}" if attribute else "")
            down, up = (_factor(wrapper, path, side, chosen[name]) for side in ("lora_A", "lora_B"))
            low_ranks.append(LowRank(name, chosen[name], down, up, wrapper))
            _check_layout(low_ranks[-1])
    return Adapted(adapters, low_ranks, train_rows(model, entries, paths, adapters, new_rows), whole)


def check_source(adapted: Adapted | None) -> None:
    """Refuse an adapter to go on from whose tensors are not this model's."""
    if not adapted or not (source := adapted.adapters.source):
        return
    stored = StoredAdapter(source).shapes
    expected = {
        entry.names[0]: list(entry.placeholder.shape) for each in adapted.low_ranks for entry in (each.down, each.up)
    }
    expected |= {
        each.entry.names[0]: [each.stored, each.entry.placeholder.shape[1]]
        for each in adapted.token_rows
        if each.stored
    }
    expected |= {name: list(each.placeholder.shape) for each in adapted.whole if (name := each.names[0]) in stored}
    expected = {spelled_as(name, stored): shape for name, shape in expected.items()}
    for name in sorted(stored.keys() | expected.keys()):
        if name not in expected and not name.endswith(ADAPTER_TENSORS):
            raise InputError(
                f"The adapter {source} also holds the whole of {name}, which does not train in this run. Only a vision "
                "tower's parameters can, when the rows have images and model.vision includes them."
            )
        if stored.get(name) != expected.get(name):
            raise InputError(
                f"The adapter {source} is for another base model: its {name} has the shape {stored.get(name)}, "
                f"and this model calls for {expected.get(name)}."
            )


def _candidates(
    model: PreTrainedModel, stack: nn.ModuleList, entries: list[Entry], paths: dict[nn.Module, str]
) -> dict[str, Entry]:
    """The weights that can have an adapter, by the name that PEFT targets them with."""
    in_layers, found = set(stack.modules()), {}
    for entry in entries:
        module, attribute = entry.owners[0]
        if module not in in_layers or len(entry.owners) > 1 or entry.idle:
            continue
        parent, _, leaf = paths[module].rpartition(".")
        # The fused kernels of a Mamba block, which alone has a D, read these modules' weights and never call them.
        is_bypassed = hasattr(model.get_submodule(parent), "D") and leaf != "in_proj"
        is_one_matrix = isinstance(module, nn.Linear | Conv1D) and not hasattr(module, "n_groups")
        if entry.is_grouped:
            found[entry.names[0]] = entry
        elif is_one_matrix and attribute == "weight" and not is_bypassed:
            found |= {} if _ROUTERS.intersection(paths[module].split(".")) else {paths[module]: entry}
    return found


def _choose(candidates: dict[str, Entry], adapters: Adapters) -> dict[str, Entry]:
    if not candidates:
        raise Unsupported("This model's layers have no linear module that can take an adapter.")
    chosen = set() if adapters.targets else set(candidates)
    for target in adapters.targets:
        own = spelled_as(target, candidates)
        if not (matched := {name for name in candidates if is_named(name, own)}):
            ends = listed(sorted({name.rpartition(".")[2] for name in candidates}), 20)
            if adapters.source:
                raise InputError(
                    f"The adapter {adapters.source} is for another base model, or for more than the layers' linear "
                    f"modules and experts: it adapts {target[:200]}."
                )
            raise InputError(
                f"model.lora_targets: {target[:200]!r} matches no linear module of the layers. They have {ends}."
            )
        chosen |= matched
    return {name: entry for name, entry in candidates.items() if name in chosen}


def _inject(stack: nn.ModuleList, path: str, chosen: dict[str, Entry], adapters: Adapters) -> None:
    """PEFT gets only the stack of layers. Given the whole model, it would rewrite the targets of a mixture."""
    if find_spec("peft") is None:
        raise Unsupported("Adapters need peft. Install MegaTrain again with pip, which brings it.")
    from peft import LoraConfig, inject_adapter_in_model

    within = {name: name.removeprefix(f"{path}.") for name in chosen}
    sizes = {re.escape(within[name]): adapters.rank_and_alpha(name) for name in chosen}
    config = LoraConfig(
        r=adapters.rank,
        lora_alpha=adapters.alpha,
        lora_dropout=adapters.dropout,
        use_rslora=adapters.use_rslora,
        target_modules=[within[name] for name, entry in chosen.items() if not entry.is_grouped],
        target_parameters=[within[name] for name, entry in chosen.items() if entry.is_grouped] or None,
        rank_pattern={key: rank for key, (rank, _) in sizes.items() if rank != adapters.rank},
        alpha_pattern={key: alpha for key, (_, alpha) in sizes.items() if alpha != adapters.alpha},
    )
    with torch.device("meta"), warnings.catch_warnings():
        warnings.filterwarnings("ignore", "fan_in_fan_out|Unsupported layer type")  # it copes with both
        inject_adapter_in_model(config, stack, ADAPTER)


def _factor(wrapper: nn.Module, path: str, side: str, base: Entry) -> Entry:
    module = getattr(wrapper, side)[ADAPTER]
    module.weight = nn.Parameter(module.weight.to(base.placeholder.dtype))
    return Entry(module.weight, [f"{path}.{side}.weight"], [(module, "weight")], adapts=base)


def _check_layout(low_rank: LowRank) -> None:
    """Before 0.19.1, PEFT mixed up the inputs and outputs of most experts."""
    module, shape = low_rank.base.owners[0][0], low_rank.base.placeholder.shape
    if len(shape) == 3 and low_rank.down.placeholder.shape[1] != shape[1 if module.is_transposed else 2]:
        raise Unsupported("Adapters on experts need peft 0.19.1 or newer. Install MegaTrain again with pip.")


def _as_the_base(_model: nn.Module, tensors: dict[str, Tensor], *_: Any) -> None:
    """Makes `state_dict` the base's, since that is what a model's files are matched with."""
    for name in list(tensors):
        tensor = tensors.pop(name)
        if not re.search(r"\.(lora_[AB]\.default\.weight|trained_rows)$", name):
            tensors[name.replace(".base_layer", "")] = tensor
