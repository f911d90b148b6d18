"""The DeepSpeed configuration of each ZeRO baseline. docs/baselines.md gives the reasons."""

import math
from typing import Any

import torch

from megatrain.baselines.plain import Setup
from megatrain.config.schema import SystemConfig

BUCKET = 400_000_000  # elements
PREFETCH = 500_000_000


def zero_config(
    system: SystemConfig, setup: Setup, rows: int, parameters: int, weights_on_gpu: bool = False
) -> dict[str, Any]:
    """`rows` is the micro-batch size."""
    on_host = {"device": "cpu", "pin_memory": setup.has_gpu}
    zero: dict[str, Any] = {
        "stage": 3,
        "overlap_comm": True,
        "contiguous_gradients": True,
        "reduce_bucket_size": min(BUCKET, parameters),
        # Partial offloading moves whole sub-groups, so a small model needs smaller ones.
        "sub_group_size": min(BUCKET, parameters // 10),
        "stage3_prefetch_bucket_size": PREFETCH,
        "offload_param": on_host,
        "offload_optimizer": {**on_host, "ratio": system.offload_ratio},
    }
    if system.name == "reflow":
        zero["reflow"] = {}
    if weights_on_gpu or system.name == "reflow":
        del zero["offload_param"]
    if system.name == "infinity":
        on_disk = {"device": "nvme", "nvme_path": str(setup.scratch), "pipeline_read": True, "pipeline_write": True}
        zero["offload_optimizer"] = {**on_host, **on_disk, "buffer_count": 12}
    return {
        "train_micro_batch_size_per_gpu": rows,
        "gradient_accumulation_steps": math.ceil(setup.settings.batch_size / setup.ranks.count / rows),
        "gradient_clipping": setup.settings.clip,
        "bf16": {"enabled": setup.dtype == torch.bfloat16},
        "zero_optimization": zero,
        **({"aio": {"queue_depth": 32, "intra_op_parallelism": 4}} if system.name == "infinity" else {}),
    }
