"""Starting weights, made or read one unit at a time."""

import hashlib
import json
import os
import sys
import warnings
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from functools import cached_property
from itertools import chain
from pathlib import Path
from typing import Protocol

import torch
from safetensors import SafetensorError
from torch import Tensor, nn

from megatrain.errors import InputError, Notice, Unsupported, first_line, notify
from megatrain.model.adapter_weights import start_adapters
from megatrain.model.adapters import StoredAdapter
from megatrain.model.decoder import Decoder
from megatrain.model.hooks import replaced
from megatrain.model.hub import name_and_revision
from megatrain.model.seeds import own_random_state, reseed
from megatrain.model.skeleton import owners
from megatrain.model.stored import StoredModel
from megatrain.model.tensor_files import list_tensors
from megatrain.model.units import Entry, Unit
from megatrain.model.vocabulary import with_new_rows

_SAMPLED = 512  # elements of a tensor
_UNTRAINED = 1e-12  # the largest value in the row of a token that was never trained


class Weights(Protocol):
    def fill(self, unit: Unit, flat: Tensor) -> None:
        """Write the unit's weights into a zeroed fp32 array."""

    def fingerprint(self) -> str:
        """Tells these weights from others of the same shape."""


def open_weights(decoder: Decoder, path: str | os.PathLike[str] | None, seed: int) -> Weights:
    base = open_base(decoder, path, seed)
    return AdaptedWeights(decoder, base, path, seed) if decoder.adapted else base


def open_base(decoder: Decoder, path: str | os.PathLike[str] | None, seed: int) -> Weights:
    """Leaves any adapters at zero."""
    return RandomWeights(decoder, seed) if path is None else StoredWeights(decoder, path)


def open_stored(decoder: Decoder, path: str) -> StoredModel:
    try:
        stored = StoredModel(decoder.model, list_tensors(path, decoder.given_config))
        stored.tensors = with_new_rows(decoder.model, stored.tensors)
        return stored
    except (OSError, SafetensorError, json.JSONDecodeError, KeyError) as error:
        raise InputError(f"Cannot read the weights of {path}: {first_line(error)}") from error


class AdaptedWeights:
    """A base's weights, and its adapters' start. An adapter to go on from must belong to that base."""

    def __init__(self, decoder: Decoder, base: Weights, path: str | os.PathLike[str] | None, seed: int) -> None:
        assert decoder.adapted
        self._adapted, self._base, self._seed = decoder.adapted, base, seed
        source = self._adapted.adapters.source
        self._stored = stored = StoredAdapter(source) if source else None
        if stored is None:
            return
        stated = str(stored.config.get("base_model_name_or_path") or "")
        if path is None or (stored.base_fingerprint and stored.base_fingerprint != base.fingerprint()):
            raise InputError(f"The adapter {source} is for another base model: it was trained on {stated}, not {path}.")
        if (
            not stored.base_fingerprint
            and stated
            and Path(stated).name != Path(name_and_revision(os.fspath(path))[0]).name
        ):
            notify(f"The adapter {source} was trained on {stated}, and goes on from {path}, which has another name.")

    def fill(self, unit: Unit, flat: Tensor) -> None:
        self._base.fill(unit, flat)
        start_adapters(self._adapted, dict(zip(unit.entries, unit.views(flat), strict=True)), self._seed, self._stored)

    def fingerprint(self) -> str:
        return self._base.fingerprint()


class RandomWeights:
    """The model's own initialisation, drawn on the device that holds `flat`. Each unit has its own seed."""

    def __init__(self, decoder: Decoder, seed: int) -> None:
        self._decoder = decoder
        self._seed = seed
        tower = decoder.tower
        self._roots = dict(zip(decoder.layers, decoder.templates, strict=True))
        self._roots |= zip(tower.blocks, tower.templates, strict=True) if tower else ()
        self._in_layers = {module for layer in self._roots.values() for module in layer.modules()}
        self._owners = owners(decoder.model)
        self._classes = {type(module) for module in self._owners}
        self._of_adapters = {each.owners[0][0] for unit in decoder.layers for each in unit.entries if each.adapts}

    def fill(self, unit: Unit, flat: Tensor) -> None:
        decoder = self._decoder
        is_layer, root = unit in self._roots, self._roots.get(unit, decoder.model)

        def initialise(module: nn.Module) -> None:
            if module in self._of_adapters:  # so the base is the one that a run without adapters gets
                return
            if is_layer or not (module in self._in_layers or module in decoder.emptied):
                self._owners[module]._init_weights(module)

        with torch.no_grad(), own_random_state(flat.device), _with_own_classes(self._classes):
            parameters = [parameter.fill_(torch.nan) for parameter in unit.bind(flat)]
            # The text model's units are numbered first, so a tower does not change their start.
            reseed(flat.device, self._seed, (decoder.text_units + decoder.units).index(unit))
            root.apply(initialise)
        unit.unbind()
        for entry, parameter in zip(unit.entries, parameters, strict=True):
            if entry.adapts:
                parameter.detach().zero_()
            elif parameter.sum().isnan():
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
        self._decoder = decoder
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
                if not entry.adapts and not any(name in self._stored for name in entry.names):
                    raise InputError(f"The weights of {self._path} lack {entry.names[0]}.")
        for name, buffer in model.named_buffers():
            if name in self._stored:
                buffer.copy_(self._read(name))

    def fill(self, unit: Unit, flat: Tensor) -> None:
        for entry, view in zip(unit.entries, unit.views(flat), strict=True):
            if not entry.adapts:
                self.fill_one(entry, view)

    def fill_one(self, entry: Entry, view: Tensor) -> None:
        first, *others = [name for name in entry.names if name in self._stored]
        weights = self._read(first)
        for name in others:
            if not torch.equal(weights, self._read(name)):
                raise InputError(f"The config of {self._path} ties {first} to {name}, but their weights differ.")
        view.copy_(weights.to(view.device))
        del weights
        if entry in (self._table, self._head):
            self._start_untrained_rows(entry, view)

    def restarted_rows(self) -> dict[str, dict[int, Tensor]]:
        """The rows that do not start as they are stored, by the module's name and the token."""
        found: dict[str, dict[int, Tensor]] = {}
        for entry in filter(None, dict.fromkeys([self._table, self._head]) if self._untrained_tokens else []):
            rows, start = self._new_start(self._read(next(name for name in entry.names if name in self._stored)))
            found |= {entry.names[0].removesuffix(".weight"): dict.fromkeys(rows, start)} if rows else {}
        return found

    def _new_start(self, matrix: Tensor) -> tuple[list[int], Tensor]:
        """The untrained tokens' rows of zeros, and the mean of the other rows."""
        is_empty = _empty_rows(matrix)
        if not is_empty.any() or is_empty.all():
            return [], matrix[0]
        rows = [row for row in self._untrained_tokens if row < len(matrix) and is_empty[row]]
        return rows, matrix.sum(dim=0, dtype=torch.float32) / int((~is_empty).sum())

    def _start_untrained_rows(self, entry: Entry, matrix: Tensor) -> None:
        """Each norm multiplies the gradient at a row of zeros by about a thousand, until it overflows."""
        rows, start = self._new_start(matrix)
        if rows:
            matrix[rows] = start.to(matrix.dtype)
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
        """A hash of the last layer, which any fine-tuning changes. It depends on neither the names nor the files.

        Adapters are saved without their base, so there it also has the start of every other tensor but the experts'.
        """
        last = self._decoder.layers[-1]
        tensors: Iterator[Tensor] = (self._read(entry.names[0]) for entry in last.entries if not entry.adapts)
        if self._decoder.adapted:
            others = (entry for unit in self._decoder.text_units for entry in unit.entries if not entry.adapts)
            names = (next(filter(self._stored.get, each.names)) for each in others if each.placeholder.ndim < 3)
            tensors = chain(tensors, (self._read(name).flatten()[:_SAMPLED] for name in names))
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
