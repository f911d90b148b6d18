"""Draws one token for each row of logits, from two uniform numbers that the caller supplies."""

import numpy as np
import torch
from torch import Tensor, nn

_BLOCK = 128  # tokens. A draw picks a block and then a token in it, so no long fp32 sum loses the unlikely ones


def draw(logits: Tensor, uniform: Tensor, temperature: float, top_p: float) -> tuple[Tensor, Tensor]:
    """`logits` is (rows, vocabulary), and `uniform` (2, rows) in [0, 1). Returns tokens and their log-probabilities.

    Those are taken at the temperature, before `top_p` cuts the distribution. At temperature 0 they are the model's own.
    """
    if temperature not in (0, 1):
        logits = logits.to(torch.float32, copy=True).sub_(logits.amax(dim=1, keepdim=True)).div_(temperature)
    probabilities = logits.softmax(dim=1, dtype=torch.float32)
    if temperature:
        tokens = _in_two_steps(_nucleus(probabilities, top_p) if top_p < 1 else probabilities, uniform)
    else:
        tokens = logits.argmax(dim=1)
    return tokens, probabilities.gather(1, tokens[:, None])[:, 0].log()


def bytes_for_each_logit(temperature: float, top_p: float) -> int:
    """The most that `draw` holds, with the logits themselves. Sorting also makes indices, and copies of both."""
    return 56 if temperature and top_p < 1 else 20


def _nucleus(probabilities: Tensor, top_p: float) -> Tensor:
    """Keeps the fewest likeliest tokens that reach `top_p`, and any that tie with the last of them."""
    # NumPy sorts many times faster on a CPU.
    rising = probabilities.sort().values if probabilities.is_cuda else torch.from_numpy(np.sort(probabilities.numpy()))
    dropped = (rising.cumsum(dim=1) <= 1 - top_p).sum(dim=1, keepdim=True).clamp(max=rising.shape[1] - 1)
    return probabilities.masked_fill(probabilities < rising.gather(1, dropped), 0)


def _in_two_steps(weights: Tensor, uniform: Tensor) -> Tensor:
    rows, vocabulary = weights.shape
    if vocabulary % _BLOCK:
        weights = nn.functional.pad(weights, (0, -vocabulary % _BLOCK))
    blocks = weights.view(rows, -1, _BLOCK)
    block = _pick(blocks.sum(dim=2), uniform[0])
    within = _pick(blocks[torch.arange(rows, device=weights.device), block], uniform[1])
    return (block * _BLOCK + within).clamp(max=vocabulary - 1)


def _pick(weights: Tensor, uniform: Tensor) -> Tensor:
    """A column with a weight of zero is never picked."""
    sums = weights.double().cumsum(dim=1)
    return (sums <= uniform[:, None] * sums[:, -1:]).sum(dim=1).clamp(max=weights.shape[1] - 1)
