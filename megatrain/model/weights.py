"""Starting weights, made or read one unit at a time."""

import hashlib
import json
import os
import sys
import warnings
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from functools import cached_property
from typing import Protocol

import torch
from safetensors import SafetensorError
from torch import Tensor, nn

from megatrain.errors import InputError, Notice, Unsupported, first_line
from megatrain.model.decoder import Decoder
from megatrain.model.hooks import replaced
from megatrain.model.seeds import own_random_state, reseed
from megatrain.model.skeleton import owners
from megatrain.model.stored import StoredModel
from megatrain.model.tensor_files import list_tensors
from megatrain.model.units import Entry, Unit
from megatrain.model.vocabulary import with_new_rows

_UNTRAINED = 1e-12  # the largest value in the row of a token that was never trained


class Weights(Protocol):
    def fill(self, unit: Unit, flat: Tensor) -> None:
        """Write the unit's weights into a zeroed fp32 array."""

    def fingerprint(self) -> str:
        """Tells these weights from others of the same shape."""


def open_weights(decoder: Decoder, path: str | os.PathLike[str] | None, seed: int) -> Weights:
    return RandomWeights(decoder, seed) if path is None else StoredWeights(decoder, path)


def open_stored(decoder: Decoder, path: str) -> StoredModel:
    try:
        stored = StoredModel(decoder.model, list_tensors(path, decoder.given_config))
        stored.tensors = with_new_rows(decoder.model, stored.tensors)
        return stored
    except (OSError, SafetensorError, json.JSONDecodeError, KeyError) as error:
        raise InputError(f"Cannot read the weights of {path}: {first_line(error)}") from error


class RandomWeights:
    """The model's own initialisation, drawn on the device that holds `flat`. Each unit has its own seed."""

    def __init__(self, decoder: Decoder, seed: int) -> None:
        self._decoder = decoder
        self._seed = seed
        self._in_layers = {module for layer in decoder.templates for module in layer.modules()}
        self._owners = owners(decoder.model)
        self._classes = {type(module) for module in self._owners}

    def fill(self, unit: Unit, flat: Tensor) -> None:
        decoder = self._decoder
        is_layer = unit in decoder.layers
        root = decoder.templates[decoder.layers.index(unit)] if is_layer else decoder.model

        def initialise(module: nn.Module) -> None:
            if is_layer or not (module in self._in_layers or module in decoder.emptied):
                self._owners[module]._init_weights(module)

        with torch.no_grad(), own_random_state(flat.device), _with_own_classes(self._classes):
            parameters = [parameter.fill_(torch.nan) for parameter in unit.bind(flat)]
            reseed(flat.device, self._seed, decoder.units.index(unit))
            root.apply(initialise)
        unit.unbind()
        for entry, parameter in zip(unit.entries, parameters, strict=True):
            if parameter.sum().isnan():
                raise Unsupported(f"transformers gives {entry.names[0]} no random start. Start from saved weights.")

    def fingerprint(self) -> str:
        return f"random with seed {self._seed}"


@contextmanager
def _with_own_classes(classes: set[type[nn.Module]]) -> Iterator[None]:
    """transformers picks a module's random start by its class, which Liger replaces in the file that defines it."""
    with ExitStack() as stack:
        for kind in classes:
            file = sys.modules[kind.__module__]
            if getattr(file, kind.__name__, kind) is not kind:
                stack.enter_context(replaced(file, kind.__name__, kind))
        yield


class StoredWeights:
    """The safetensors files of a Hugging Face folder or hub repository. Names and shapes are checked up front."""

    def __init__(self, decoder: Decoder, path: str | os.PathLike[str]) -> None:
        self._path = os.fspath(path)
        self._last_layer = decoder.layers[-1]
        model = decoder.model
        embedding, head = model.get_input_embeddings(), model.get_output_embeddings()
        entries = {owner: entry for unit in decoder.units for entry in unit.entries for owner in entry.owners}
        self._table, self._head = entries.get((embedding, "weight")), entries.get((head, "weight"))
        self._padding_row = getattr(embedding, "padding_idx", None)
        self._stored = open_stored(decoder, self._path).tensors
        for name, expected in model.state_dict().items():
            if name in self._stored:
                self._check_shape(self._stored[name].key, self._stored[name].shape, list(expected.shape))
        for unit in decoder.units:
            for entry in unit.entries:
                if not any(name in self._stored for name in entry.names):
                    raise InputError(f"The weights of {self._path} lack {entry.names[0]}.")
        for name, buffer in model.named_buffers():
            if name in self._stored:
                buffer.copy_(self._read(name))

    def fill(self, unit: Unit, flat: Tensor) -> None:
        for entry, view in zip(unit.entries, unit.views(flat), strict=True):
            first, *others = [name for name in entry.names if name in self._stored]
            weights = self._read(first)
            for name in others:
                if not torch.equal(weights, self._read(name)):
                    raise InputError(f"The config of {self._path} ties {first} to {name}, but their weights differ.")
            view.copy_(weights.to(view.device))
            del weights
            if entry in (self._table, self._head):
                self._start_untrained_rows(entry, view)

    def _start_untrained_rows(self, entry: Entry, matrix: Tensor) -> None:
        """Each norm multiplies the gradient at a row of zeros by about a thousand, until it overflows."""
        is_empty = _empty_rows(matrix)
        if not is_empty.any() or is_empty.all():
            return
        rows = [row for row in self._untrained_tokens if row < len(matrix) and is_empty[row]]
        matrix[rows] = matrix.sum(dim=0) / int((~is_empty).sum())
        if rows and entry is self._table:
            listed = ", ".join(map(str, rows[:5])) + (", ..." if len(rows) > 5 else "")
            warnings.warn(
                f"The embedding has rows of zeros for {len(rows):,} of its tokens ({listed}), which were never "
                "trained. They start from the mean of the other rows, as do their rows of zeros in the head.",
                Notice,
                stacklevel=2,
            )

    @cached_property
    def _untrained_tokens(self) -> list[int]:
        """The padding row is zero by design."""
        names = [name for name in self._table.names if name in self._stored] if self._table else []
        rows = _empty_rows(self._read(names[0])).nonzero().flatten().tolist() if names else []
        return [row for row in rows if row != self._padding_row]

    def fingerprint(self) -> str:
        """A hash of the last layer, which any fine-tuning changes. It depends on neither the names nor the files."""
        tensors = (self._read(entry.names[0]) for entry in self._last_layer.entries)
        digests = sorted(hashlib.sha256(tensor.float().numpy().data).digest() for tensor in tensors)
        return hashlib.sha256(b"".join(digests)).hexdigest()[:16]

    def _check_shape(self, key: str, stored: list[int], expected: list[int]) -> None:
        if stored != expected:
            raise InputError(f"{key} in {self._path} has the shape {stored}, but its config calls for {expected}.")

    def _read(self, name: str) -> Tensor:
        return self._stored[name].read()


def _empty_rows(matrix: Tensor) -> Tensor:
    """Whether each row is untrained, as (rows,) on the CPU."""
    return torch.cat([rows.float().abs().amax(dim=1) <= _UNTRAINED for rows in matrix.split(4096)]).cpu()
