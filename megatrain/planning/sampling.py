"""How drawing a step's replies shares the GPU between weights and keys, and the time that it takes."""

import math
from typing import NamedTuple

from megatrain.planning.memory import idle_device_bytes
from megatrain.planning.plan import Policy
from megatrain.planning.timing import ONE_WAY, QUEUEING_SECONDS, Rates, forward_flops
from megatrain.planning.workload import Workload

MOST_ROWS_AT_ONCE = {"cuda": 1024, "cpu": 128}  # more is no faster

_PASS_BYTES = 3e9  # about what its activations and logits take
_MEMORY_OVER_LINK = 40  # a GPU's memory is about so many times as fast as its link to the host
_SMALL_KERNELS_SECONDS = 4e-5  # of a layer in a CUDA graph, beside its products and its attention
_LOGIT_TRAFFIC = 20  # bytes that move for each logit when a token is drawn


class Rounds(NamedTuple):
    """A call's rows run in so many parts, and each part reads all weights for every token."""

    parts: float
    streamed_bytes: float = 0  # of those weights, which then come over the link

    def cost(self, weights_bytes: float) -> float:
        """In readings of weights that are on the GPU. With any that stream, no CUDA graph can be replayed."""
        return self.parts * (2 + _MEMORY_OVER_LINK * self.streamed_bytes / weights_bytes if self.streamed_bytes else 1)


class Call(NamedTuple):
    """One call of `generate`, in which no reply ends early."""

    prompts: int
    prompt_tokens: float  # in the mean
    samples: int
    reply_tokens: int
    is_paged: bool  # or else each sample computes its prompt, and no CUDA graph is replayed


def sampling_cost(work: Workload, policy: Policy, budget_bytes: float) -> float:
    """Ranks policies by the room that they leave to `generate`."""
    if not (work.settings.cache_tokens and work.has_gpu):
        return 0
    return round(_rounds(work, policy, budget_bytes).cost(_weights_bytes(work)))


def sampling_seconds(work: Workload, policy: Policy, rates: Rates, budget_bytes: float, call: Call) -> float:
    size, all_rows = work.size, call.prompts * call.samples
    rounds, streamed = _rounds(work, policy, budget_bytes)
    rounds = max(rounds, math.ceil(all_rows / MOST_ROWS_AT_ONCE["cuda"]))
    rows, head = all_rows / rounds, size.vocabulary * size.hidden

    # One token for each of the rows. Reading the weights and multiplying them overlap only in part.
    read = work.element_bytes * (min(sum(size.layers), rows * size.active_weights) + head) / rates.memory_bytes
    products = math.hypot(read, 2 * rows * (size.active_weights + head) / rates.flops)
    moved = _key_bytes(work) * (call.prompt_tokens + call.reply_tokens / 2) + _LOGIT_TRAFFIC * size.vocabulary
    token = products + rows * moved / rates.memory_bytes + len(size.layers) * _SMALL_KERNELS_SECONDS
    if streamed or not call.is_paged:
        token = max(token, len(size.layers) * QUEUEING_SECONDS, ONE_WAY * streamed / rates.link_bytes)

    prompt_tokens = (call.prompts if call.is_paged else all_rows) * call.prompt_tokens
    prompts = prompt_tokens * forward_flops(size, round(call.prompt_tokens)) / rates.flops
    upload = ONE_WAY * max(0, _weights_bytes(work, policy.resident_units) - streamed) / rates.link_bytes
    return upload + prompts + rounds * call.reply_tokens * token


def _rounds(work: Workload, policy: Policy, budget_bytes: float) -> Rounds:
    """The faster of two ways: the keys take what the weights leave, or the weights what the keys leave."""
    rows, free = work.settings.batch_size, max(1, budget_bytes - idle_device_bytes(work, policy) - _PASS_BYTES)
    weights = 1.04 * _weights_bytes(work, policy.resident_units)
    cache = 1.15 * _key_bytes(work) * work.settings.cache_tokens / work.ranks  # pages are not full
    parts = max(1, min(rows, math.ceil(cache / free)))
    ways = [Rounds(parts, max(0, weights - max(0, free - cache / parts)))]
    if free - weights > cache / rows:
        ways.append(Rounds(max(1, math.ceil(cache / (free - weights)))))
    return min(ways, key=lambda way: way.cost(_weights_bytes(work)))


def _weights_bytes(work: Workload, resident_units: int = 0) -> int:
    return work.element_bytes * work.size.streamed(work.without_slot(resident_units))[0]


def _key_bytes(work: Workload) -> int:
    """One token's keys and values, in all layers."""
    return 2 * (len(work.size.layers) - work.size.other_layers) * work.size.key_width * work.element_bytes
