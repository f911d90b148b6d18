"""The cross-entropy and its gradient in one function, which the compiler fuses into two passes over the logits."""

import torch
from torch import Tensor


def cross_entropy(logits: Tensor, targets: Tensor, scale: Tensor) -> tuple[Tensor, Tensor]:
    """Each target's loss in fp32, and the gradient of the losses' scaled sum, in the logits' type.

    `logits` is (targets, vocabulary), and `scale` is one number or (targets, 1).
    """
    log_probabilities = logits.float().log_softmax(dim=-1)
    losses = -log_probabilities.gather(1, targets[:, None])[:, 0]
    probabilities = log_probabilities.exp_()
    is_target = torch.arange(logits.shape[1], device=logits.device) == targets[:, None]
    return losses, probabilities.sub_(is_target.to(torch.int8)).mul_(scale).to(logits.dtype)
