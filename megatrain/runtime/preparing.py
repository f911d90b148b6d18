"""Gives a model's modules the arithmetic that the runtime computes them with."""

import torch

from megatrain.hardware.ranks import Ranks
from megatrain.model.decoder import Decoder
from megatrain.model.experts import group_experts
from megatrain.model.routers import RouterLoss, loss_coefficient
from megatrain.runtime import fp8_products
from megatrain.runtime.direct_sums import sum_directly
from megatrain.runtime.low_rank import compute_adapters


def prepare(decoder: Decoder, fp8: bool, compiled: bool, device: torch.device, ranks: Ranks) -> RouterLoss | None:
    """Returns what collects the routers' balancing loss, if the model has one."""
    group_experts(decoder.model, fp8)
    if decoder.adapted:
        compute_adapters(decoder.adapted)
    if decoder.embedding.table:  # a micro-batch then adds only its tokens' rows to the sum
        decoder.model.get_input_embeddings().sparse = True
    if fp8:
        fp8_products.convert(decoder)
    if compiled:
        for layer in decoder.templates:
            sum_directly(layer)
    if not loss_coefficient(decoder.model):
        return None
    return RouterLoss(decoder.model, decoder.experts, decoder.structure.chosen_experts, device, ranks)
