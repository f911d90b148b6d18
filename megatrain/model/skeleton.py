"""Builds a transformers model without weights, and refuses the kinds that the engine cannot train."""

import copy
import itertools
import os
import re
from pathlib import Path
from typing import NoReturn

import torch
from torch import nn
from transformers import (
    MODEL_FOR_CAUSAL_LM_MAPPING,
    MODEL_FOR_MULTIMODAL_LM_MAPPING,
    AutoConfig,
    AutoModelForCausalLM,
    AutoModelForMultimodalLM,
    PreTrainedConfig,
    PreTrainedModel,
)

from megatrain.config.adapter_folder import ADAPTER_CONFIG
from megatrain.errors import InputError, Unsupported, first_line
from megatrain.model.fp8 import STATED_IN, is_fp8
from megatrain.model.hub import described, fetch, is_local, name_and_revision
from megatrain.model.mxfp4 import is_mxfp4

_MOST_FIXED = 2**26  # parameters that become buffers, which stay on the compute device


def load_config(path: str | os.PathLike[str]) -> PreTrainedConfig:
    """The configuration in a Hugging Face folder or hub repository. No code of the model's own is run."""
    name = os.fspath(path)
    if is_local(name) and not (Path(name) / "config.json").is_file():
        raise InputError(f"{name} is not a model folder: there is no config.json in it.")
    try:
        repository, revision = name_and_revision(name)
        return AutoConfig.from_pretrained(repository, revision=revision, trust_remote_code=False)
    except Exception as error:  # a damaged config can fail anywhere in its class's validation
        if "config.json" in str(error) and _is_adapter(name):
            raise InputError(f"{name} is an adapter. Give it as model.adapter, and its base as model.path.") from error
        if "trust_remote_code" in str(error):
            raise Unsupported(f"{name} needs code of its own, which MegaTrain never runs.") from error
        raise InputError(f"Cannot load the model {described(name)}: {first_line(error)}") from error


def _is_adapter(source: str) -> bool:
    try:
        return bool(fetch(source, ADAPTER_CONFIG, _raise_exceptions_for_missing_entries=False))
    except (OSError, ValueError):
        return False


def with_depth(config: PreTrainedConfig, layers: int) -> PreTrainedConfig:
    """The same model with another number of layers. Per-layer lists repeat their pattern."""
    changed = copy.deepcopy(config)
    text = changed.get_text_config()
    depth = text.num_hidden_layers
    own = text.to_dict().get("per_layer_config")
    for key, value in vars(text).items():
        if "layer" in key and isinstance(value, list) and len(value) == depth:
            value[:] = itertools.islice(itertools.cycle(value), layers)
    text.num_hidden_layers = layers
    if own:
        by_layer = {int(layer): fields for layer, fields in own.items()}
        text.per_layer_config = {layer: by_layer[layer % depth] for layer in range(layers) if layer % depth in by_layer}
    if borrowing := getattr(text, "num_kv_shared_layers", 0):  # the last ones, which have no keys of their own
        text.num_kv_shared_layers = max(0, borrowing + layers - depth)
    return changed


def refuse(config: PreTrainedConfig, reason: str) -> NoReturn:
    raise Unsupported(f"The model type {config.model_type!r} is not supported: {reason}.")


def without_quantization(config: PreTrainedConfig) -> PreTrainedConfig:
    """A copy of the configuration without quantization. MXFP4 and fp8 weights are dequantized as they are read."""
    config, is_readable = copy.deepcopy(config), is_mxfp4(config) or is_fp8(config)
    for part in (config, config.get_text_config()):
        statements = [vars(part).pop(key, None) for key in STATED_IN]
        if any(statements) and not is_readable:
            refuse(config, "its weights are quantized, and not in fp8 or gpt-oss's MXFP4")
    return config


def build_skeleton(config: PreTrainedConfig, dtype: torch.dtype, with_tower: bool = False) -> PreTrainedModel:
    """The model in training mode, with real buffers on the CPU and parameters on the meta device.

    Its class is the one that `AutoModelForCausalLM` loads, or the multimodal one if that has none or `with_tower`.
    """
    is_causal = type(config) in MODEL_FOR_CAUSAL_LM_MAPPING and not with_tower
    auto, classes = AutoModelForCausalLM, MODEL_FOR_CAUSAL_LM_MAPPING
    if not is_causal:
        auto, classes = AutoModelForMultimodalLM, MODEL_FOR_MULTIMODAL_LM_MAPPING
    if type(config) not in classes or config.is_encoder_decoder:
        refuse(config, "it is not a decoder-only language model")
    config = without_quantization(config)
    text = config.get_text_config()
    if getattr(text, "layerdrop", 0):
        refuse(config, "it drops layers at random (layerdrop)")
    attention = for_text(config, usual_attention(classes[type(config)], text))
    try:
        with torch.device("meta"):
            model = auto.from_config(config, dtype=dtype, attn_implementation=attention, trust_remote_code=False)
    except Exception as error:  # a model's constructor can fail anywhere, or need another package
        refuse(config, f"transformers cannot build it ({first_line(error)[:200]})")
    try:
        model.get_input_embeddings().weight  # noqa: B018
    except (AttributeError, NotImplementedError):
        refuse(config, "it has no table of token embeddings")
    _keep_in_fp32(model, dtype)
    _make_buffers(model)
    return model.train()


def for_text(config: PreTrainedConfig, attention: str) -> str | dict[str, str]:
    """How to tell transformers of the text model's attention, and leave any tower its own."""
    if (text := config.get_text_config()) is config:
        return attention
    return {"": attention, **{key: attention for key in config.sub_configs if getattr(config, key) is text}}


def usual_attention(kind: type[PreTrainedModel], text: PreTrainedConfig) -> str:
    """PyTorch's fused attention knows no cap on the scores."""
    return "sdpa" if kind._supports_sdpa and not getattr(text, "attn_logit_softcapping", None) else "eager"


def _keep_in_fp32(model: PreTrainedModel, dtype: torch.dtype) -> None:
    """Make fp32 the parameters that `from_pretrained` would. One that its module declares as fp32 is so already."""
    patterns = [pattern.replace("*", ".*") for pattern in model._get_dtype_plan(dtype)]
    for name, tensor in itertools.chain(model.named_parameters(remove_duplicate=False), model.named_buffers()):
        if tensor.is_floating_point() and any(re.search(pattern, name) for pattern in patterns):
            tensor.data = tensor.data.float()


def _make_buffers(model: PreTrainedModel) -> None:
    """Create the real buffers. A parameter that the model does not train, such as a router's bias, becomes one."""
    fixed = sum(parameter.numel() for parameter in model.parameters() if not parameter.requires_grad)
    for module in model.modules():
        for name, parameter in list(module.named_parameters(recurse=False)):
            if not parameter.requires_grad and fixed <= _MOST_FIXED:
                module._buffers[name] = module._parameters.pop(name)
        for name, buffer in module.named_buffers(recurse=False, remove_duplicate=False):
            module._buffers[name] = torch.zeros_like(buffer, device="cpu")
    # This is how transformers itself computes buffers after building on the meta device.
    for module, owner in owners(model).items():
        if next(module.buffers(), None) is not None:
            owner._init_weights(module)


def owners(model: PreTrainedModel) -> dict[nn.Module, PreTrainedModel]:
    """For each module, the innermost model around it, which knows how to initialise it."""
    return {
        module: owner for owner in model.modules() if isinstance(owner, PreTrainedModel) for module in owner.modules()
    }


def text_model(model: PreTrainedModel) -> PreTrainedModel:
    """The innermost model that is built from the text configuration."""
    config = model.config.get_text_config()
    found = [module for module in model.modules() if isinstance(module, PreTrainedModel) and module.config is config]
    return found[-1] if found else model


def remove_parameters(model: nn.Module, removed: set[nn.Parameter]) -> set[nn.Module]:
    """Modules that are left without any lose their buffers too. Returns those, with all that they contain."""
    had_some = [module for module in model.modules() if next(module.parameters(), None) is not None]
    for module in model.modules():
        module._parameters.update({name: None for name, value in module._parameters.items() if value in removed})
    emptied = {inner for module in had_some if next(module.parameters(), None) is None for inner in module.modules()}
    for module in emptied:
        module._buffers.update(dict.fromkeys(module._buffers))
    return emptied


def move_buffers(model: nn.Module, device: torch.device) -> None:
    for module in model.modules():
        for name, buffer in module.named_buffers(recurse=False, remove_duplicate=False):
            module._buffers[name] = buffer.to(device)


def find_layers(model: PreTrainedModel) -> nn.ModuleList:
    depth = getattr(model.config.get_text_config(), "num_hidden_layers", None)
    modules = text_model(model).modules()
    stacks = [module for module in modules if isinstance(module, nn.ModuleList) and len(module) == depth]
    if not stacks:
        refuse(model.config, "it has no single stack of layers")
    return max(stacks, key=lambda stack: sum(parameter.numel() for parameter in stack.parameters()))
