"""Sends the layers' matrix products through torchao's tensorwise fp8.

Each tensor is scaled by its own largest value, with no history, so a recomputed layer gives the same bits.
"""

from importlib.util import find_spec

import torch
from torch import nn

from megatrain.errors import Unsupported
from megatrain.model.decoder import Decoder
from megatrain.model.experts import is_grouped

_ALIGNMENT = 16  # of a matrix's sides, for the fp8 kernels
_LEFT_ALONE = {"gate", "router", "lora_A", "lora_B"}


def check_available(device: torch.device) -> None:
    if device.type != "cuda" or torch.cuda.get_device_capability(device) < (8, 9):
        name = torch.cuda.get_device_name(device) if device.type == "cuda" else "CPU"
        raise Unsupported(f"fp8 needs an Ada, Hopper or newer GPU, such as an RTX 4090 or an H100, and not the {name}.")
    if find_spec("torchao") is None:
        raise Unsupported('fp8 needs torchao. Install the extra: pip install ".[fp8]"')


def convert(decoder: Decoder) -> None:
    """Every plain linear module of a layer, but for routers and adapters. Stacks of experts have their own form."""
    from torchao.float8 import Float8LinearConfig, convert_to_float8_training

    config = Float8LinearConfig(pad_inner_dim=True)  # a weight's gradient sums over any number of tokens
    converted: dict[nn.Module, nn.Module] = {}
    for layer in decoder.templates:
        suitable = {name: module for name, module in layer.named_modules() if _suits(module, name)}
        convert_to_float8_training(layer, module_filter_fn=_suits, config=config)
        converted |= {module: layer.get_submodule(name) for name, module in suitable.items()}
    if not converted and not any(is_grouped(entry) for unit in decoder.layers for entry in unit.entries):
        raise Unsupported(
            f"fp8 needs linear modules whose sides are multiples of {_ALIGNMENT}, and this model has none."
        )
    for entry in (entry for unit in decoder.layers for entry in unit.entries):
        entry.owners = [(converted.get(module, module), attribute) for module, attribute in entry.owners]


def _suits(module: nn.Module, name: str) -> bool:
    is_aligned = type(module) is nn.Linear and not any(side % _ALIGNMENT for side in module.weight.shape)
    return is_aligned and not _LEFT_ALONE.intersection(name.split("."))
