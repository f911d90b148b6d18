"""Writes trained weights as a Hugging Face folder, a shard at a time."""

import secrets
import shutil
import tempfile
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import torch
from safetensors import SafetensorError
from torch import Tensor
from transformers import PreTrainedTokenizerBase

from megatrain.errors import InputError, MegaTrainError, first_line, listed, notify
from megatrain.model import mxfp4
from megatrain.model.adapter_weights import merged
from megatrain.model.decoder import Decoder
from megatrain.model.hub import is_local
from megatrain.model.skeleton import load_config
from megatrain.model.stored import StoredModel
from megatrain.model.weights import StoredWeights, open_stored
from megatrain.saving.adapter_files import AdapterFiles, adapter_bytes, check_adapter_export
from megatrain.saving.checkpoint import Checkpoint
from megatrain.saving.folders import claimed, require_disk
from megatrain.saving.listing import LISTING, Listing, beside
from megatrain.saving.model_files import write_model_files
from megatrain.saving.shards import write_shards
from megatrain.saving.swap import staging, swap

SHARD_BYTES = 2**26  # a shard is closed once it is this large, which bounds the memory that exporting takes


@dataclass
class Origin:
    """What an export needs besides the trained weights. A checkpoint holds it, so a folder's name is made absolute."""

    dtype: str
    weights: str | None = None  # the source's folder or hub name, or None for a random start
    tokenizer: str | None = None  # the folder or hub name of a tokenizer that replaces the source's
    template: str | None = None  # a chat template which replaces the tokenizer's
    stop_tokens: list[int] = field(default_factory=list)  # the tokens that end a reply in the rows
    has_tokenizer: bool = False
    adapters: dict[str, Any] | None = None  # the fields of `Adapters`
    vision: str | None = None  # what trained of the vision tower, or None if that was left out
    image_processor: dict[str, Any] | None = None  # in a run with images: the fields that it set there, if any

    def __post_init__(self) -> None:
        self.weights, self.tokenizer = (
            str(Path(name).expanduser().resolve()) if name and is_local(name) else name
            for name in (self.weights, self.tokenizer)
        )


def check_export_folder(export_dir: str, sources: Iterable[str | None]) -> None:
    """Refuse a folder in which exporting would overwrite a model that it did not write."""
    folder = Path(export_dir).expanduser()
    if any(source and Path(source).expanduser().resolve() == folder.resolve() for source in sources):
        raise InputError(
            f"export_dir={export_dir} is where the model, its adapter or its tokenizer comes from. Choose another."
        )
    theirs = ("config.json", "tokenizer*.json", "*.safetensors")
    if not (folder / LISTING).exists() and any(path.exists() for pattern in theirs for path in folder.glob(pattern)):
        raise InputError(f"export_dir={export_dir} already holds a model that MegaTrain did not write. Choose another.")


def saves_frozen(decoder: Decoder, source: str | None) -> bool:
    """Whether a checkpoint holds the frozen weights. A random base is drawn differently on each kind of device."""
    return not (decoder.adapted and source)


def weights_bytes(decoder: Decoder, as_adapter: bool = False) -> int:
    if as_adapter:
        return adapter_bytes(decoder)
    entries = (entry for unit in decoder.units for entry in unit.entries if not entry.adapts)
    return sum(entry.placeholder.numel() * entry.dtype_under(decoder.dtype).itemsize for entry in entries)


def saved_weights(
    checkpoint: Checkpoint, decoder: Decoder, source: str | None = None, frozen: bool = True
) -> Iterator[tuple[str, Tensor]]:
    """The checkpoint's weights, one at a time, each in the type in which it is exported.

    The base of adapters is read from its `source`, if the `frozen` weights are wanted.
    """
    base = StoredWeights(decoder, source) if source and frozen and not saves_frozen(decoder, source) else None
    for entry in (entry for unit in decoder.units for entry in (unit.entries if frozen else unit.trained)):
        name, shape = entry.names[0], entry.placeholder.shape
        if base and entry.frozen:
            base.fill_one(entry, weight := torch.empty(shape, dtype=entry.saved_dtype(decoder.dtype)))
            yield name, weight
            del weight  # before the next is made
        else:
            yield name, checkpoint.tensor(f"master/{name}", shape, entry.saved_dtype(decoder.dtype))


class Exporter:
    """Making one reads the headers of the source's files and writes all but the weights into `scratch`, so that a
    fault does not wait for the end of training.

    Whatever the source holds beside the trained model, such as a vision tower, goes into the export as it is.
    Adapters are merged into their base, unless they are exported `as_adapter`.
    """

    def __init__(
        self,
        decoder: Decoder,
        origin: Origin,
        scratch: Path,
        tokenizer: PreTrainedTokenizerBase | None = None,
        as_mxfp4: bool = False,
        as_adapter: bool = False,
    ) -> None:
        source = origin.weights
        if as_adapter:
            check_adapter_export(decoder, source)
        self._decoder, self._as_mxfp4, self._has_source = decoder, as_mxfp4, source is not None
        if source is None and decoder.left_out:
            name = decoder.left_out[0].names[0]
            raise InputError(
                f"A random start has no weights for {name}, which text never reaches. "
                "Leave out export_dir, and set save=false."
            )
        self._stored = open_stored(decoder, source) if source else StoredModel.as_published(decoder.model)
        self._copied = self._stored.unused
        if source and load_config(source).get_text_config().num_hidden_layers != len(decoder.layers):
            self._copied = self._stored.beside_layers(decoder.layers[0].entries[-1].names[0])
        self._model_files = scratch / "model-files"
        self._model_files.mkdir()
        write_model_files(
            self._model_files,
            decoder,
            source,
            tokenizer=tokenizer,
            tokenizer_source=origin.tokenizer,
            template=origin.template,
            stop_tokens=origin.stop_tokens,
            image_processor=origin.image_processor,
            as_mxfp4=as_mxfp4,
        )
        self._adapter = AdapterFiles(decoder, source, self._model_files) if source and as_adapter else None

    @property
    def size_bytes(self) -> int:
        if self._adapter:
            return adapter_bytes(self._decoder)
        copied = sum(stored.elements * (4 if stored.kind == "F32" else 2) for stored in self._copied.values())
        return weights_bytes(self._decoder) + copied

    def check(self, folder: Path) -> None:
        """Refuse a folder in which the user's own files would misdescribe the new weights."""
        if names := Listing(folder).disagreeing(self._model_files):
            raise InputError(
                f"export_dir={folder} holds {listed(names)}, which MegaTrain did not write as it is now, and which "
                "would not agree with the new model. Move that away, or choose another folder."
            )

    def write(self, folder: Path, weights: Iterable[tuple[str, Tensor]]) -> Path:
        """An earlier export stays whole until the new one is. Returns the folder that holds the model."""
        try:
            if names := Listing(folder).disagreeing(self._model_files):  # they came after `check`
                (folder := folder / f"model-{secrets.token_hex(3)}").mkdir()
                notify(f"To leave your {listed(names)} alone, the model goes into {folder}.")
            with staging(folder) as new:
                if self._adapter:
                    self._adapter.write(new, weights)
                else:
                    write_shards(new, self._tensors(weights), SHARD_BYTES, self.size_bytes)
                shutil.copytree(self._model_files, new, copy_function=shutil.copyfile, dirs_exist_ok=True)
                listing = Listing(folder)
                kept = listing.in_the_way(new)
                listing.make_way(new)
                swap(folder, listing.ours)
            for name in kept:
                ours = f" The export's own is {beside(name)}." if (folder / beside(name)).exists() else ""
                notify(f"{folder / name} is yours, and stays as it is.{ours}")
            return folder
        except (OSError, SafetensorError) as error:
            raise MegaTrainError(f"Could not export to {folder}: {first_line(error)}") from error

    def _tensors(self, weights: Iterable[tuple[str, Tensor]]) -> Iterator[tuple[str, Tensor]]:
        model, dtype = self._decoder.model, self._decoder.dtype
        saved = model.state_dict().keys()
        if adapted := self._decoder.adapted:
            weights = merged(adapted, weights)
        yield from self._stored.publish(self._converted(weights))
        # Buffers, such as a router's bias, do not train. The source has their values, and this model may not.
        known = self._stored.tensors if self._has_source else {}
        buffers = ((name, buffer) for name, buffer in model.named_buffers() if name in saved)
        yield from self._stored.publish((name, known[name].read() if name in known else own) for name, own in buffers)
        for key, stored in self._copied.items():
            yield key, stored.read().to(dtype) if stored.is_fp8 else stored.read()

    def _converted(self, weights: Iterable[tuple[str, Tensor]]) -> Iterator[tuple[str, Tensor]]:
        # Of a tied weight's names, the source may have any one.
        entries = [entry for unit in self._decoder.units for entry in unit.entries]
        stored_as = {
            entry.names[0]: name for entry in entries for name in entry.names[::-1] if name in self._stored.tensors
        }
        dtypes = {name: entry.dtype_under(self._decoder.dtype) for entry in entries for name in entry.names}
        for name, tensor in weights:
            if self._as_mxfp4 and name.endswith(mxfp4.PARAMETERS):
                yield from zip((f"{name}_blocks", f"{name}_scales"), mxfp4.pack(tensor), strict=True)
            else:
                yield stored_as.get(name, name), tensor.to(dtypes[name])
            del tensor  # before the next is made


def export_model(
    export_dir: str,
    decoder: Decoder,
    origin: Origin,
    weights: Iterable[tuple[str, Tensor]],
    tokenizer: PreTrainedTokenizerBase | None = None,
    as_mxfp4: bool = False,
    as_adapter: bool = False,
) -> None:
    """Check and write at once."""
    check_export_folder(export_dir, [origin.weights, origin.tokenizer, (origin.adapters or {}).get("source")])
    with claimed(export_dir, f"export_dir={export_dir}") as folder, tempfile.TemporaryDirectory() as scratch:
        exporter = Exporter(decoder, origin, Path(scratch), tokenizer, as_mxfp4, as_adapter)
        exporter.check(folder)
        require_disk({folder: exporter.size_bytes})
        exporter.write(folder, weights)
