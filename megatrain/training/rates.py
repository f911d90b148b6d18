"""The learning rate of each step."""

import math

from megatrain.config import OptimConfig


def learning_rate(optim: OptimConfig, step: int, steps: int) -> float:
    """`step` counts from 0. Warm-up and decay stop one step short of zero, so that no step is wasted."""
    assert optim.lr is not None
    if step < optim.warmup_steps:
        return optim.lr * (step + 1) / optim.warmup_steps
    done = (step - optim.warmup_steps) / (steps - optim.warmup_steps)
    return optim.lr * {"constant": 1, "linear": 1 - done, "cosine": (1 + math.cos(math.pi * done)) / 2}[optim.schedule]
