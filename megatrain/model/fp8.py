"""fp8 checkpoints: 8-bit floats, with a scale for each tensor, each row or each block."""

import re
from typing import Any

import torch
from torch import Tensor
from transformers import PreTrainedConfig

STATED_IN = ("quantization_config", "compression_config", "quantization")  # keys of config.json
# These follow a tensor's name. Despite the first one's name, all multiply the tensor.
SCALES = ("_scale_inv", "_scale", "_weight_scale")
FOR_INFERENCE = re.compile(
    r"[._](activation_scale|input_scale_ub|(input|output|q|k|v|kv|prob)_(scale|zero_point)|quantizer\._amax)$"
)


def is_fp8(config: PreTrainedConfig) -> bool:
    quantization = _quantization(config)
    method = quantization.get("quant_method")
    if "quant_algo" in quantization or method == "modelopt":
        return is_modelopt_fp8(quantization)
    if method == "compressed-tensors" or "config_groups" in quantization:
        kinds = {(weights.get("type"), weights.get("num_bits")) for weights in _weight_schemes(quantization)}
        is_naive = quantization.get("format") == "naive-quantized" and kinds == {("float", 8)}
        is_float = is_naive or quantization.get("format") == "float-quantized"
        return is_float and not quantization.get("transform_config")
    return method in ("fp8", "fbgemm_fp8")


def is_modelopt_fp8(statement: dict[str, Any]) -> bool:
    """ModelOpt names no algorithm where only the cache of keys is quantized. The tensors are checked in any case."""
    algorithm = statement.get("quantization", statement).get("quant_algo") or "FP8"
    return algorithm.upper().startswith(("FP8", "MXFP8", "MIXED"))


def block_shape(config: PreTrainedConfig) -> list[int] | None:
    quantization = _quantization(config)
    shapes = [
        quantization.get("weight_block_size"),
        *(each.get("block_structure") for each in _weight_schemes(quantization)),
    ]
    return next((list(shape) for shape in shapes if shape), None)


def dequantize(values: Tensor, scales: Tensor, block: list[int] | None) -> Tensor:
    """The scaled values in fp32. Raises ValueError if the scales do not divide the values into blocks."""
    scales = (scales.float() - 127).exp2() if scales.dtype == torch.uint8 else scales.float()  # those are exponents
    if scales.numel() == 1:
        return values.float().mul_(scales.flatten()[0])
    if values.ndim == 2 and scales.ndim == 4 and scales.shape[1::2] == (1, 1):  # ModelOpt's blocks
        scales = scales[:, 0, :, 0]
    scales = scales.reshape(*scales.shape, *[1] * (values.ndim - scales.ndim))
    if scales.ndim < 2 or scales.shape[:-2] != values.shape[:-2]:
        raise ValueError
    height, width = (
        _block_length(values.shape[side], scales.shape[side], block[side] if block else None) for side in (-2, -1)
    )
    result = values.float()
    by_row = scales.repeat_interleave(height, dim=-2)[..., : values.shape[-2], :]
    for columns, factors in zip(result.split(width, dim=-1), by_row.split(1, dim=-1), strict=True):
        columns.mul_(factors)
    return result


def _block_length(length: int, blocks: int, stated: int | None) -> int:
    """The last block may be short, and then only the stated length can tell."""
    if stated and -(-length // stated) == blocks:
        return stated
    if length % blocks:
        raise ValueError
    return length // blocks


def _weight_schemes(quantization: dict[str, Any]) -> list[dict[str, Any]]:
    return [group.get("weights") or {} for group in (quantization.get("config_groups") or {}).values()]


def _quantization(config: PreTrainedConfig) -> dict[str, Any]:
    found = (getattr(part, key, None) for part in (config, config.get_text_config()) for key in STATED_IN)
    stated: Any = next(filter(None, found), {})
    if isinstance(stated, str):
        return {"quant_method": stated}
    stated = dict(stated)
    return stated | (stated.get("quantization_config") or stated.get("quantization") or {})  # older files nest it
