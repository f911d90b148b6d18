"""Random state that depends on where in a run it is used, and not on what ran before."""

import hashlib
from contextlib import AbstractContextManager

import torch


def reseed(device: torch.device, *place: int) -> None:
    """Seed the device's generator from `place`, so that a recomputed layer draws the same dropout masks."""
    seed = int.from_bytes(hashlib.blake2b(repr(place).encode(), digest_size=8).digest())
    generator = torch.cuda.default_generators[device.index] if device.type == "cuda" else torch.default_generator
    generator.manual_seed(seed)


def own_random_state(device: torch.device) -> AbstractContextManager[None]:
    """Give the caller's random state back afterwards."""
    return torch.random.fork_rng(devices=[device] if device.type == "cuda" else [])
