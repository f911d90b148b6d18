"""Estimates the largest micro-batch that a baseline fits. If it runs out of memory even so, the run starts again."""

from megatrain.baselines.plain import Setup
from megatrain.engine.engine import free_resources
from megatrain.engine.footprint import ModelSize
from megatrain.engine.plan import even_share

_CPU_TOKENS = 4096  # more at once is no faster on a CPU
_WORKSPACE_BYTES = 2e9


def free_gpu_bytes(setup: Setup) -> float:
    free_bytes = free_resources(setup.device).gpu_bytes or 0
    return min(free_bytes, (setup.settings.gpu_gb or float("inf")) * 1e9) - _WORKSPACE_BYTES


def token_bytes(setup: Setup, size: ModelSize, *, recomputes: bool, fused_loss: bool, residual_bytes: int) -> float:
    """The activation memory of one token at the peak of a backward pass."""
    layer = size.saved_bytes(setup.dtype.itemsize, setup.settings.seq_len, compiled=False)
    # The stock loss holds three fp32 values a logit at once. Liger's holds a chunk about the hidden state's size.
    logits = 8 * size.hidden if fused_loss else 12 * size.vocabulary
    if recomputes:
        return (len(size.layers) + 2) * residual_bytes * size.hidden + max(layer, logits)
    return len(size.layers) * layer + logits


def micro_batch_size(setup: Setup, spare_bytes: float, bytes_per_token: float) -> int:
    settings = setup.settings
    if settings.micro_batch_size:
        return min(settings.micro_batch_size, settings.batch_size)
    tokens = spare_bytes / bytes_per_token if setup.has_gpu else _CPU_TOKENS
    most = min(int(tokens // settings.seq_len), setup.micro_batch_limit or settings.batch_size, settings.batch_size)
    return even_share(settings.batch_size, max(1, most))
