"""Shortens the tuning of fla-core's kernels for the gated delta rule.

On their first call on an H100, they compile and time about 150 configurations, one after another. Here each kernel
keeps one or two of those that fla-core allows on the device. If it allows none of them, it tunes as it would have.
"""

import os
from collections.abc import Callable
from functools import partial
from importlib import import_module
from typing import Any

_LARGEST_HEAD = 128  # for larger ones, the kept configurations may need more shared memory than a GPU has

_USUAL = {"num_warps": 4, "num_stages": 2}
_STATE_TILES = [{"BV": 32, **_USUAL}, {"BV": 64, **_USUAL}]  # few rows favour the first, and many the second

# Four warps are the fewest that can use Hopper's fastest products. Compiled for it, these spill the fewest registers.
_KEPT: dict[str, list[dict[str, int]]] = {
    "modules.norm.l2norm.l2norm_fwd_kernel": [{"BT": 32, "num_warps": 8}],
    "modules.norm.l2norm.l2norm_bwd_kernel": [{"BT": 32, "num_warps": 8}],
    "ops.utils.cumsum.chunk_local_cumsum_scalar_kernel": [{"num_warps": 2}],
    "ops.common.chunk_delta_h.chunk_gated_delta_rule_fwd_kernel_h_blockdim64": _STATE_TILES,
    "ops.common.chunk_delta_h.chunk_gated_delta_rule_bwd_kernel_dhu_blockdim64": _STATE_TILES,
    "ops.common.chunk_o.chunk_fwd_kernel_o": [{"BK": 64, "BV": 64}, {"BK": 128, "BV": 128}],
    "ops.common.chunk_o.chunk_bwd_kernel_dv_local": [_USUAL],
    "ops.gated_delta_rule.chunk_fwd_intra.chunk_gated_delta_rule_fwd_kernel_intra_sub_chunk": [
        {"BK": 64, "num_stages": 2}
    ],
    "ops.gated_delta_rule.chunk_fwd_intra.chunk_gated_delta_rule_fwd_kernel_inter_solve": [
        {"BK": 64, "BV": 64, **_USUAL},
        {"BK": 64, "BV": 64, "num_warps": 2, "num_stages": 1},
    ],
    "ops.gated_delta_rule.chunk_fwd_wy.chunk_gated_delta_rule_fwd_kernel_wy": [_USUAL],
    "ops.gated_delta_rule.chunk_bwd_wy.chunk_gated_delta_rule_bwd_kernel_wy_dqkg": [
        {"BK": 64, "num_warps": 4, "num_stages": 1}
    ],
}


def shorten_tuning() -> None:
    """For the rest of the process. Whoever has given fla-core configurations of their own keeps them."""
    if os.environ.get("FLA_CACHE_MODE", "disabled") != "disabled":
        return
    for path, kept in _KEPT.items():
        module, _, name = f"fla.{path}".rpartition(".")
        tuner = getattr(import_module(module), name)
        while not hasattr(tuner, "early_config_prune"):  # Triton's other decorators may be around the tuner
            tuner = tuner.fn
        tuner.early_config_prune = partial(_prune, kept, tuner.early_config_prune)


def _prune(
    kept: list[dict[str, int]],
    own_rule: Callable[..., list[Any]] | None,
    configs: list[Any],
    positional: dict[str, Any],
    /,
    **arguments: Any,
) -> list[Any]:
    allowed = own_rule(configs, positional, **arguments) if own_rule else configs
    if max(arguments.get(size, 0) for size in "KV") > _LARGEST_HEAD:
        return allowed
    chosen = [config for config in allowed if any(each.items() <= config.all_kwargs().items() for each in kept)]
    return chosen or allowed
