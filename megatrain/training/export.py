"""Writes trained weights as a Hugging Face folder, a shard at a time."""

import copy
import itertools
import json
import shutil
import tempfile
from collections.abc import Iterable, Iterator
from contextlib import suppress
from pathlib import Path

from safetensors import SafetensorError
from safetensors.torch import save_file
from torch import Tensor
from transformers import GenerationConfig, PreTrainedTokenizerBase
from transformers.core_model_loading import revert_weight_conversion
from transformers.utils import SAFE_WEIGHTS_INDEX_NAME

from megatrain.engine import mxfp4
from megatrain.engine.decoder import Decoder
from megatrain.engine.skeleton import load_config
from megatrain.errors import InputError, MegaTrainError, first_line
from megatrain.training.folders import sync, writable

SHARD_BYTES = 2**26  # a shard is closed once it is this large, which bounds the memory that exporting takes

_STAGING = ".megatrain-partial-"
_LISTING = ".megatrain-export"  # names the files of an export, which the next one may replace


def export_folder(export_dir: str, sources: Iterable[str | None]) -> Path:
    """Refuse a folder in which exporting would overwrite a model that it did not write."""
    folder = Path(export_dir).expanduser()
    if any(source and Path(source).expanduser().resolve() == folder.resolve() for source in sources):
        raise InputError(f"export_dir={export_dir} is where the model or its tokenizer comes from. Choose another.")
    theirs = ("config.json", "tokenizer*.json", "*.safetensors")
    if not (folder / _LISTING).exists() and any(any(folder.glob(pattern)) for pattern in theirs):
        raise InputError(f"export_dir={export_dir} already holds a model that MegaTrain did not write. Choose another.")
    return writable(folder, f"export_dir={export_dir}")


def export(
    folder: Path,
    weights: Iterable[tuple[str, Tensor]],
    decoder: Decoder,
    tokenizer: PreTrainedTokenizerBase | None,
    source: str | None,
    as_mxfp4: bool = False,
) -> None:
    """An earlier export stays whole until the new one is completely written."""
    try:
        for left_over in folder.glob(f"{_STAGING}*"):  # of an export that was killed
            shutil.rmtree(left_over)
        with tempfile.TemporaryDirectory(prefix=_STAGING, dir=folder) as staging:
            _write_weights(Path(staging), _packed(weights) if as_mxfp4 else weights, decoder)
            _write_settings(staging, decoder, tokenizer, source, as_mxfp4)
            _move_in(Path(staging), folder)
    except (OSError, SafetensorError) as error:
        raise MegaTrainError(f"Could not export to {folder}: {first_line(error)}") from error


def _packed(weights: Iterable[tuple[str, Tensor]]) -> Iterator[tuple[str, Tensor]]:
    for name, tensor in weights:
        if name.endswith(mxfp4.PARAMETERS):
            yield from zip((f"{name}_blocks", f"{name}_scales"), mxfp4.pack(tensor.cpu()), strict=True)
        else:
            yield name, tensor


def _write_weights(staging: Path, weights: Iterable[tuple[str, Tensor]], decoder: Decoder) -> None:
    model = decoder.model
    stored = model.state_dict().keys()
    buffers = ((name, buffer.cpu().clone()) for name, buffer in model.named_buffers() if name in stored)
    converted = (
        (name, tensor.to("cpu", decoder.dtype if tensor.is_floating_point() else None).contiguous())
        for name, tensor in weights
    )
    contents: list[list[str]] = []
    total_bytes = 0
    for shard in _shards(itertools.chain(converted, buffers)):
        shard = revert_weight_conversion(model, shard)  # to the names of published checkpoints, which other tools read
        shard = {name: tensor.contiguous() for name, tensor in shard.items()}
        save_file(shard, staging / f"{len(contents)}.shard", metadata={"format": "pt"})
        contents.append(list(shard))
        total_bytes += sum(tensor.nbytes for tensor in shard.values())
        del shard  # before the next is filled
    weight_map: dict[str, str] = {}
    for index, names in enumerate(contents):
        file = (staging / f"{index}.shard").rename(
            staging / f"model-{index + 1:05d}-of-{len(contents):05d}.safetensors"
        )
        weight_map |= dict.fromkeys(names, file.name)
    listing = {"metadata": {"total_size": total_bytes}, "weight_map": weight_map}
    (staging / SAFE_WEIGHTS_INDEX_NAME).write_text(json.dumps(listing, indent=2))


def _shards(tensors: Iterable[tuple[str, Tensor]]) -> Iterator[dict[str, Tensor]]:
    shard: dict[str, Tensor] = {}
    size_bytes = 0
    for name, tensor in tensors:
        shard[name] = tensor
        size_bytes += tensor.nbytes
        if size_bytes >= SHARD_BYTES:
            yield shard
            shard, size_bytes = {}, 0
    if shard:
        yield shard


def _write_settings(
    staging: str, decoder: Decoder, tokenizer: PreTrainedTokenizerBase | None, source: str | None, as_mxfp4: bool
) -> None:
    config = copy.deepcopy(decoder.model.config)
    config.architectures = [type(decoder.model).__name__]
    if getattr(config, "output_router_logits", False):  # transformers cannot generate with it, so a run never adds it
        config.output_router_logits = bool(source) and load_config(str(source)).output_router_logits
    if as_mxfp4:
        config.quantization_config = mxfp4.QUANTIZATION
    if tokenizer is not None:
        tokenizer.save_pretrained(staging)
        if source is None:  # a shape knows no tokens, and generating has to stop somewhere
            config.eos_token_id = tokenizer.eos_token_id
    config.save_pretrained(staging)
    generation = GenerationConfig.from_model_config(config)
    if source:
        with suppress(OSError):  # not every model has one
            generation = GenerationConfig.from_pretrained(source)
    # save_pretrained would refuse flags that published models have, such as a temperature without sampling.
    generation.to_json_file(Path(staging) / "generation_config.json")


def _move_in(staging: Path, folder: Path) -> None:
    listing = folder / _LISTING
    old = set(listing.read_text().splitlines()) if listing.exists() else set()
    new = sorted(str(path.relative_to(staging)) for path in staging.rglob("*") if path.is_file())
    for name in new:
        sync(staging / name)
    listing.write_text("\n".join(sorted({*old, *new})))
    # Without its index the folder does not load, so a crash in between cannot pass for a model of mixed shards.
    (folder / SAFE_WEIGHTS_INDEX_NAME).unlink(missing_ok=True)
    for name in sorted(new, key=lambda name: name == SAFE_WEIGHTS_INDEX_NAME):
        (folder / name).parent.mkdir(exist_ok=True)
        (staging / name).replace(folder / name)
    for path in folder.iterdir():
        if path.name in old.difference(new):
            path.unlink()
    listing.write_text("\n".join(new))
