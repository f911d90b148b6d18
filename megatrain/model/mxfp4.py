"""MXFP4, in which gpt-oss's experts are published: 4-bit values, and a power of two for each 32 of them."""

import torch
from torch import Tensor
from transformers import PreTrainedConfig
from transformers.integrations.mxfp4 import FP4_VALUES, convert_moe_packed_tensors

from megatrain.errors import InputError

GROUP = 32
PARAMETERS = ("experts.gate_up_proj", "experts.down_proj")
QUANTIZATION = {
    "quant_method": "mxfp4",
    "modules_to_not_convert": [
        "model.layers.*.self_attn",
        "model.layers.*.mlp.router",
        "model.embed_tokens",
        "lm_head",
    ],
}


def is_mxfp4(config: PreTrainedConfig) -> bool:
    quantization = dict(getattr(config, "quantization_config", None) or {})
    return config.model_type == "gpt_oss" and quantization.get("quant_method") == "mxfp4"


def check_packable(config: PreTrainedConfig) -> None:
    if config.model_type != "gpt_oss" or config.hidden_size % GROUP or config.intermediate_size % GROUP:
        raise InputError(f"export_mxfp4 is for gpt-oss models whose sizes are multiples of {GROUP}.")


def unpack(blocks: Tensor, scales: Tensor) -> Tensor:
    """The weights as (experts, inputs, outputs) in bf16, which holds every MXFP4 value exactly."""
    return convert_moe_packed_tensors(blocks, scales, dtype=torch.bfloat16, rows_per_chunk=2**20)


def pack(weights: Tensor) -> tuple[Tensor, Tensor]:
    """Blocks and scales, rounded to the nearest. Each group takes the least scale that reaches its largest value."""
    magnitudes = torch.tensor(FP4_VALUES[:8], device=weights.device)
    blocks, scales = [], []
    for expert in weights:
        groups = expert.T.float().unflatten(1, (-1, GROUP))
        exponents = (groups.abs().amax(dim=-1, keepdim=True) / magnitudes[-1]).log2().ceil().clamp(-126, 127)
        nearest = torch.bucketize(
            (groups.abs() / exponents.exp2()).contiguous(), (magnitudes[1:] + magnitudes[:-1]) / 2
        )
        codes = (nearest + 8 * (groups < 0)).to(torch.uint8)
        blocks.append(codes[..., 0::2] | (codes[..., 1::2] << 4))
        scales.append((exponents[..., 0] + 127).to(torch.uint8))
    return torch.stack(blocks), torch.stack(scales)
