"""Each step's learning rate, and what else is due at it."""

import math
from fractions import Fraction

from megatrain.config.schema import OptimConfig


def learning_rate(optim: OptimConfig, step: int, steps: int) -> float:
    """`step` counts from 0. Warm-up and decay stop one step short of zero, so that no step is wasted."""
    assert optim.lr is not None
    warmup = share_of(steps, optim.warmup_ratio) if optim.warmup_ratio else optim.warmup_steps
    if step < warmup:
        return optim.lr * (step + 1) / warmup
    done = (step - warmup) / (steps - warmup)
    return optim.lr * {"constant": 1, "linear": 1 - done, "cosine": (1 + math.cos(math.pi * done)) / 2}[optim.schedule]


def share_of(steps: int, share: float) -> int:
    """The share is rounded up, allowing for floating point, which would otherwise make 0.07 of 100 come to 8."""
    return math.ceil(steps * Fraction(str(share)))


def is_due(step: int, every: int | None, steps: int) -> bool:
    """Whatever happens every so many steps also happens after the last."""
    return step == steps or (every is not None and step % every == 0)
