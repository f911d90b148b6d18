"""Writes tensors as safetensors shards with their index, holding little more than one shard in host memory."""

import json
from collections.abc import Iterable
from pathlib import Path

import torch
from safetensors.torch import save_file
from torch import Tensor
from transformers.utils import SAFE_WEIGHTS_INDEX_NAME

from megatrain.saving.folders import following_umask

_METADATA = {"format": "pt"}
_KINDS = {torch.bfloat16: "BF16", torch.float32: "F32", torch.uint8: "U8"}  # of trained weights


def write_shards(folder: Path, tensors: Iterable[tuple[str, Tensor]], shard_bytes: int) -> None:
    """A shard is closed once it has `shard_bytes`. A larger tensor gets one of its own."""
    contents: list[list[str]] = []
    shard: dict[str, Tensor] = {}
    total_bytes = 0

    def next_file(keys: Iterable[str]) -> Path:
        contents.append(list(keys))
        return folder / f"{len(contents)}.shard"

    def close_shard() -> None:
        with following_umask(path := next_file(shard)):
            save_file(shard, path, _METADATA)
        shard.clear()

    for key, tensor in tensors:
        total_bytes += tensor.nbytes
        if tensor.nbytes > shard_bytes and tensor.dtype in _KINDS:
            _write_in_pieces(next_file([key]), key, tensor, shard_bytes)
        else:
            shard[key] = tensor.to("cpu", copy=True, memory_format=torch.contiguous_format)
        del tensor  # before the next is made
        if sum(held.nbytes for held in shard.values()) >= shard_bytes:
            close_shard()
    if shard:
        close_shard()

    weight_map: dict[str, str] = {}
    for number, keys in enumerate(contents, start=1):
        name = f"model-{number:05d}-of-{len(contents):05d}.safetensors"
        (folder / f"{number}.shard").rename(folder / name)
        weight_map |= dict.fromkeys(keys, name)
    index = {"metadata": {"total_size": total_bytes}, "weight_map": weight_map}
    (folder / SAFE_WEIGHTS_INDEX_NAME).write_text(json.dumps(index, indent=2))


def _write_in_pieces(path: Path, key: str, tensor: Tensor, piece_bytes: int) -> None:
    """The library would first bring the whole tensor to the host: over 4 GB for one layer's experts in gpt-oss-120b."""
    described = {"dtype": _KINDS[tensor.dtype], "shape": list(tensor.shape), "data_offsets": [0, tensor.nbytes]}
    header = json.dumps({"__metadata__": _METADATA, key: described}).encode()
    header += b" " * (-len(header) % 8)
    with path.open("wb") as file:
        file.write(len(header).to_bytes(8, "little") + header)
        for piece in tensor.split(max(1, piece_bytes * len(tensor) // tensor.nbytes)):
            file.write(piece.cpu().contiguous().view(torch.uint8).numpy().data)
