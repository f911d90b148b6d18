"""Translates between a model's tensors and those of its files, in whatever layout they were published."""

import copy
import re
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator
from functools import partial
from typing import Any, Self

import torch
from torch import Tensor
from transformers import PreTrainedModel
from transformers.conversion_mapping import get_model_conversion_mapping
from transformers.core_model_loading import (
    WeightConverter,
    WeightRenaming,
    dot_natural_key,
    rename_source_key,
    revert_weight_conversion,
)

from megatrain.errors import InputError, first_line
from megatrain.model.fp8 import FOR_INFERENCE
from megatrain.model.hooks import require_hook
from megatrain.model.tensor_files import Stored, refuse_quantized

_NUMBER = re.compile(r"\.\d+\.")
# What quantizers store beside a weight or in its place. Without it, the weight would mean something else.
_OF_A_QUANTIZER = re.compile(
    r"(weight|_proj)[._](scale|scale_inv|scale_2|global_scale|zero_point|offset|packed|g_idx|absmax|_data|_scale)$"
    r"|\.(qweight|qzeros|W_q|SCB|pre_quant_scale|_pre_quant_scale)$"
)


class StoredModel:
    """`tensors` goes by the model's names. `unused` holds the rest by their keys, such as a vision tower."""

    def __init__(self, model: PreTrainedModel, listed: dict[str, Stored]) -> None:
        self._model, self._keys = model, set(listed)
        self._partners: dict[str, set[str]] = {}  # tensors that were made of one, and must be put together again
        self.tensors: dict[str, Stored] = {}
        self.unused: dict[str, Stored] = {}
        expected, rules = model.state_dict(), get_model_conversion_mapping(model)
        buffers = dict(model.named_buffers())  # old files hold some masks as integers
        renamings = [rule for rule in rules if isinstance(rule, WeightRenaming)]
        converters = [rule for rule in rules if isinstance(rule, WeightConverter)]
        parts: dict[str, list[tuple[str, Stored]]] = defaultdict(list)
        for key, stored in sorted(listed.items(), key=lambda item: dot_natural_key(item[0])):
            name, pattern = rename_source_key(key, renamings, converters, model.base_model_prefix, expected)
            if name not in expected and key in expected:
                name, pattern = key, None
            is_own = name in expected and pattern is None
            if not is_own and FOR_INFERENCE.search(key):
                continue
            if not is_own and _OF_A_QUANTIZER.search(key):
                refuse_quantized(f"{key} shows that the weights are quantized")
            is_weight = expected[name].is_floating_point() if name in expected else key.endswith(".weight")
            if stored.is_integer and is_weight and name not in buffers:
                refuse_quantized(f"{key} is quantized as {stored.kind}")
            if name not in expected:
                self.unused[key] = stored
            elif pattern is None:
                self.tensors[name] = stored
            else:
                parts[name].append((pattern, stored))
        for name, its_parts in parts.items():
            converter = next(rule for rule in converters if its_parts[0][0] in rule.source_patterns)
            made = _converted(model, converter, name, its_parts)
            self.tensors |= made
            self._partners |= {target: set(made) for target in made}
        self._used_rules = [rule for rule in rules if rule.was_used()]
        reverted = self._revert([WeightRenaming("stored", "loaded")], {"loaded": torch.empty(0)})
        require_hook(list(reverted) == ["stored"], "_weight_conversions")

    @classmethod
    def as_published(cls, model: PreTrainedModel) -> Self:
        """For a model without files: the layout that transformers would save it in."""
        saved = revert_weight_conversion(model, model.state_dict())
        return cls(model, {key: Stored(key, list(tensor.shape), tensor.clone) for key, tensor in saved.items()})

    def beside_layers(self, layer_name: str) -> dict[str, Stored]:
        """The `unused` tensors that lie outside the stack of layers to which the tensor `layer_name` belongs."""
        stack = _NUMBER.split(self.tensors[layer_name].key)[0]
        return {key: stored for key, stored in self.unused.items() if _NUMBER.split(key)[0] != stack}

    def publish(self, weights: Iterable[tuple[str, Tensor]]) -> Iterator[tuple[str, Tensor]]:
        """The model's tensors under the files' keys, and in their layout."""
        prefix = f"{self._model.base_model_prefix}."
        waiting: dict[str, Tensor] = {}
        for name, tensor in weights:
            waiting[name] = tensor
            del tensor  # before the next is made
            if (group := self._partners.get(name, {name})) <= waiting.keys():
                reverted = self._revert(self._used_rules, {member: waiting.pop(member) for member in group})
                for key in list(reverted):
                    spellings = (key, prefix + key, key.removeprefix(prefix))
                    yield next(filter(self._keys.__contains__, spellings), key), reverted.pop(key)

    def _revert(self, rules: list[Any], tensors: dict[str, Tensor]) -> dict[str, Tensor]:
        self._model._weight_conversions = rules  # as loading in transformers leaves it
        try:
            return revert_weight_conversion(self._model, tensors)
        finally:
            del self._model._weight_conversions


def _converted(
    model: PreTrainedModel, converter: WeightConverter, name: str, parts: list[tuple[str, Stored]]
) -> dict[str, Stored]:
    """What transformers makes of some stored tensors, such as one tensor of all experts from one for each."""

    def convert(fetch: Callable[[Stored], Tensor]) -> dict[str, Tensor]:
        rule = copy.deepcopy(converter)
        for pattern, stored in parts:
            rule.add_tensor(name, stored.key, pattern, fetch(stored))
        made = rule.convert(name, model=model, config=model.config)
        return {target: value[0] if isinstance(value, list) else value for target, value in made.items()}

    def read(target: str) -> Tensor:
        return convert(lambda stored: stored.read())[target]

    first = parts[0][1].key
    try:
        shapes = convert(lambda stored: torch.empty(stored.shape, device="meta"))
    except Exception as error:  # each of transformers' operations fails in its own way
        raise InputError(f"{first} and its like do not make up {name}: {first_line(error)}") from error
    return {
        target: Stored(f"{first} with its like", list(tensor.shape), partial(read, target))
        for target, tensor in shapes.items()
    }
