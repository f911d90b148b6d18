"""Lists the tensors in the safetensors files of a Hugging Face folder. Quantized ones are listed as what they mean."""

import json
import math
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import NoReturn

import torch
from safetensors import safe_open
from torch import Tensor
from transformers import PreTrainedConfig
from transformers.utils import GENERATION_CONFIG_NAME, SAFE_WEIGHTS_INDEX_NAME, SAFE_WEIGHTS_NAME

from megatrain.errors import InputError, Unsupported
from megatrain.model import fp8, mxfp4
from megatrain.model.hub import fetch


@dataclass(frozen=True)
class Stored:
    """A tensor that has not been read yet."""

    key: str  # its key in the files, or the first key if it is made of several tensors
    shape: list[int]
    read: Callable[[], Tensor]
    kind: str = "F32"  # its type in the files, as safetensors names it

    @property
    def elements(self) -> int:
        return math.prod(self.shape)

    @property
    def is_integer(self) -> bool:
        return self.kind.startswith(("I", "U"))

    @property
    def is_fp8(self) -> bool:
        return self.kind in ("F8_E4M3", "F8_E5M2")


def list_tensors(path: str, config: PreTrainedConfig) -> dict[str, Stored]:
    """The stored tensors, by key. Only the files' headers are read."""
    is_stated = _has_modelopt_file(path) or fp8.is_fp8(config)
    _optional_file(path, GENERATION_CONFIG_NAME)  # so that the cache has it for an export without a network
    if single := fetch(path, SAFE_WEIGHTS_NAME, _raise_exceptions_for_missing_entries=False):
        files = [single]
    elif index := fetch(path, SAFE_WEIGHTS_INDEX_NAME, _raise_exceptions_for_missing_entries=False):
        shards = set(json.loads(Path(index).read_bytes())["weight_map"].values())
        files = [str(fetch(path, shard)) for shard in sorted(shards)]
    else:
        raise InputError(f"{path} has no safetensors weights. Pickled weights (.bin) are never loaded.")
    listed = {}
    for file in files:
        with safe_open(file, "pt") as opened:
            for key in opened.keys():  # noqa: SIM118 (not a dict)
                header = opened.get_slice(key)
                listed[key] = Stored(key, header.get_shape(), partial(_read, file, key), header.get_dtype())
    _unpack_mxfp4(listed)
    _dequantize_fp8(listed, fp8.block_shape(config), is_stated)
    return listed


def _optional_file(path: str, name: str) -> str | None:
    return fetch(path, name, _raise_exceptions_for_missing_entries=False, _raise_exceptions_for_connection_errors=False)


def _has_modelopt_file(path: str) -> bool:
    """ModelOpt states its quantization in a file of its own. Any kind but fp8 is refused."""
    file = _optional_file(path, "hf_quant_config.json")
    if file and not fp8.is_modelopt_fp8(json.loads(Path(file).read_bytes())):
        refuse_quantized(f"hf_quant_config.json in {path} says that the weights are quantized")
    return bool(file)


def refuse_quantized(finding: str) -> NoReturn:
    raise Unsupported(f"{finding}. Only fp8 and gpt-oss's MXFP4 are read, so start from the unquantized model.")


def _read(file: str, key: str) -> Tensor:
    # Opened anew each time: a file that stays mapped would add its whole size to the process's memory.
    with safe_open(file, "pt") as opened:
        return opened.get_tensor(key)


def _unpack_mxfp4(listed: dict[str, Stored]) -> None:
    def joined(blocks: Stored, scales: Stored) -> Stored:
        if len(scales.shape) != 3 or blocks.shape != [*scales.shape, mxfp4.GROUP // 2]:
            raise InputError(f"{blocks.key} has the shape {blocks.shape}, which does not suit its scales.")
        experts, outputs, groups = scales.shape
        shape = [experts, groups * mxfp4.GROUP, outputs]
        return Stored(blocks.key, shape, lambda: mxfp4.unpack(blocks.read(), scales.read()), "BF16")

    for name in [key.removesuffix("_blocks") for key in listed if key.endswith("_blocks")]:
        if f"{name}_scales" in listed:
            listed[name] = joined(listed.pop(f"{name}_blocks"), listed.pop(f"{name}_scales"))


def _dequantize_fp8(listed: dict[str, Stored], block: list[int] | None, is_stated: bool) -> None:
    suitable = set()

    def joined(values: Stored, scales: Stored) -> Stored:
        if not values.is_fp8:
            refuse_quantized(f"{values.key} is quantized as {values.kind}")
        if (shapes := (*values.shape, None, *scales.shape)) not in suitable:
            try:
                fp8.dequantize(
                    torch.empty(values.shape, device="meta"), torch.empty(scales.shape, device="meta"), block
                )
            except ValueError:
                raise InputError(
                    f"{values.key} has the shape {values.shape}, which does not suit its scales."
                ) from None
            suitable.add(shapes)
        return Stored(
            values.key, values.shape, lambda: fp8.dequantize(values.read(), scales.read(), block), values.kind
        )

    for key, stored in list(listed.items()):
        is_quantized = stored.is_fp8 or (is_stated and stored.kind in ("I8", "U8"))
        if is_quantized and (scales := next((key + end for end in fp8.SCALES if key + end in listed), None)):
            listed[key] = joined(stored, listed.pop(scales))
            if (zero := listed.get(f"{key}_zero_point")) and not zero.read().float().any():
                del listed[zero.key]
        elif stored.is_fp8 and is_stated and not key.endswith((*fp8.SCALES, "_zero_point")):
            raise InputError(f"{key} is in fp8, but the files lack its scales.")
