"""The kernels that an expert would give a baseline."""

import inspect
from typing import Any

from megatrain.baselines.plain import PlainModel, Setup
from megatrain.config.schema import TUNED_BASELINES, SystemConfig
from megatrain.errors import Unsupported


def compiles(system: SystemConfig) -> bool:
    """DeepSpeed's hooks gather each module's weights, which would break a layer's graph into pieces."""
    is_torch = system.name.startswith(("native", "fsdp"))
    return is_torch and system.name in TUNED_BASELINES and system.compile is not False


def tune(model: PlainModel, setup: Setup, system: SystemConfig) -> None:
    if system.liger and not setup.has_gpu:
        raise Unsupported(f"{system.name} uses Liger kernels, which need a GPU. system.liger=false runs without.")
    adapted = model.decoder.adapted
    if system.liger and adapted and adapted.token_rows:
        raise Unsupported("Liger's loss would leave out the new tokens' rows. system.liger=false runs without.")
    for low_rank in adapted.low_ranks if adapted and system.name in TUNED_BASELINES else []:
        low_rank.wrapper.cast_input_dtype_enabled = False  # PEFT would copy each input to fp32, and autocast back
    if system.liger:
        _apply_liger(model.module, loss_alone=compiles(system))
    for layer in model.decoder.templates if compiles(system) else []:
        layer.compile()


def _apply_liger(module: Any, loss_alone: bool) -> None:
    try:
        from liger_kernel.transformers import monkey_patch
    except ImportError as error:
        raise Unsupported('Liger kernels are not installed. Install the extra: pip install ".[liger]"') from error
    family = module.config.model_type
    if family not in monkey_patch.MODEL_TYPE_TO_APPLY_LIGER_FN:
        raise Unsupported(f"Liger has no kernels for {family!r}. system.liger=false runs without.")
    apply = monkey_patch.MODEL_TYPE_TO_APPLY_LIGER_FN[family]
    switches = [name for name, option in inspect.signature(apply).parameters.items() if option.default is True]
    apply(model=module, **{name: not loss_alone or name == "fused_linear_cross_entropy" for name in switches})
