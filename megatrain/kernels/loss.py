"""Each loss and its gradient in one function, which the compiler fuses into a few passes over the logits."""

import torch
from torch import Tensor


def cross_entropy(
    logits: Tensor, targets: Tensor, scale: Tensor, temperature: Tensor | None = None
) -> tuple[Tensor, Tensor]:
    """Each target's loss in fp32, and the gradient of the losses' scaled sum, in the logits' type.

    `logits` is (targets, vocabulary), and `scale` is one number or (targets, 1).
    """
    log_probabilities = _log_softmax(logits, temperature)
    scale = scale if temperature is None else scale / temperature
    losses = -log_probabilities.gather(1, targets[:, None])[:, 0]
    probabilities = log_probabilities.exp_()
    is_target = torch.arange(logits.shape[1], device=logits.device) == targets[:, None]
    return losses, probabilities.sub_(is_target.to(torch.int8)).mul_(scale).to(logits.dtype)


def kl_divergence(
    logits: Tensor, taught: Tensor, scale: Tensor, temperature: Tensor | None, reverse: bool
) -> tuple[Tensor, Tensor]:
    """As `cross_entropy`, for KL(teacher || student), or KL(student || teacher) if it is `reverse`.

    `taught` has the teacher's logits. Both distributions are over the tokens that both vocabularies have.
    """
    common = min(logits.shape[1], taught.shape[1])
    student, teacher = (_log_softmax(each[:, :common], temperature) for each in (logits, taught))
    scale = scale if temperature is None else scale / temperature
    if reverse:
        log_ratios = teacher.neg_().add_(student)
        probabilities = student.exp_()
        losses = (probabilities * log_ratios).sum(dim=-1)
        gradient = log_ratios.sub_(losses[:, None]).mul_(probabilities)
    else:
        probabilities = teacher.exp()
        losses = teacher.sub_(student).mul_(probabilities).sum(dim=-1)
        gradient = student.exp_().sub_(probabilities)
    return losses, torch.nn.functional.pad(gradient.mul_(scale).to(logits.dtype), (0, logits.shape[1] - common))


def _log_softmax(logits: Tensor, temperature: Tensor | None) -> Tensor:
    return (logits.float() if temperature is None else logits.float() / temperature).log_softmax(dim=-1)
