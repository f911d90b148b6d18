"""Writes tensors as safetensors shards with their index, a few shards at a time."""

import json
from collections.abc import Iterable
from pathlib import Path

from torch import Tensor
from transformers.utils import SAFE_WEIGHTS_INDEX_NAME

from megatrain.saving.writing import Writer


def write_shards(folder: Path, tensors: Iterable[tuple[str, Tensor]], shard_bytes: int, all_bytes: int) -> None:
    """A shard is closed once it has `shard_bytes`. No tensor may change before this returns."""
    contents: list[list[str]] = []
    shard: dict[str, Tensor] = {}
    total_bytes = closed_bytes = 0

    def close_shard() -> None:
        contents.append(list(shard))
        writer.write(folder / f"{len(contents)}.shard", shard)

    with Writer({"format": "pt"}, all_bytes=all_bytes) as writer:
        for key, tensor in tensors:
            total_bytes += tensor.nbytes
            shard[key] = tensor
            del tensor  # before the next is made
            if total_bytes - closed_bytes >= shard_bytes:
                close_shard()
                closed_bytes = total_bytes
        if shard:
            close_shard()

    weight_map: dict[str, str] = {}
    for number, keys in enumerate(contents, start=1):
        name = f"model-{number:05d}-of-{len(contents):05d}.safetensors"
        (folder / f"{number}.shard").rename(folder / name)
        weight_map |= dict.fromkeys(keys, name)
    index = {"metadata": {"total_size": total_bytes}, "weight_map": weight_map}
    (folder / SAFE_WEIGHTS_INDEX_NAME).write_text(json.dumps(index, indent=2))
