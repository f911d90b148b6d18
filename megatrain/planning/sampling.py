"""The time that drawing a step's replies takes."""

import math
from typing import NamedTuple

from megatrain.planning.memory import generating_bytes, generating_rounds, key_bytes
from megatrain.planning.plan import Policy
from megatrain.planning.timing import ONE_WAY, QUEUEING_SECONDS, Rates, forward_flops
from megatrain.planning.workload import Workload

MOST_ROWS_AT_ONCE = {"cuda": 1024, "cpu": 128}  # more is no faster
FEWEST_ROWS_BESIDE_WEIGHTS = 16  # with room for fewer, it is faster to stream the weights and run many rows

_SMALL_KERNELS_SECONDS = 4e-5  # of a layer in a CUDA graph, beside its products and its attention
_LOGIT_TRAFFIC = 20  # bytes that move for each logit when a token is drawn


class Call(NamedTuple):
    """One call of `generate`, in which no reply ends early."""

    prompts: int
    prompt_tokens: float  # in the mean
    samples: int
    reply_tokens: int
    is_paged: bool  # or else each sample computes its prompt, and no CUDA graph is replayed


def sampling_seconds(work: Workload, policy: Policy, rates: Rates, budget_bytes: float, call: Call) -> float:
    size, all_rows = work.size, call.prompts * call.samples
    free, weights, cache = generating_bytes(work, policy, budget_bytes)
    rounds, streamed = max(1, generating_rounds(work, policy, budget_bytes)), 0.0
    if all_rows / rounds < min(all_rows, FEWEST_ROWS_BESIDE_WEIGHTS):
        rounds = max(1, min(all_rows, math.ceil(cache / max(1, free))))
        streamed = max(0, weights - max(0, free - cache / rounds))
    rounds = max(rounds, math.ceil(all_rows / MOST_ROWS_AT_ONCE["cuda"]))
    rows, head = all_rows / rounds, size.vocabulary * size.hidden

    # One token for each of the rows. Reading the weights and multiplying them overlap only in part.
    read = work.element_bytes * (min(sum(size.layers), rows * size.active_weights) + head) / rates.memory_bytes
    products = math.hypot(read, 2 * rows * (size.active_weights + head) / rates.flops)
    moved = key_bytes(work) * (call.prompt_tokens + call.reply_tokens / 2) + _LOGIT_TRAFFIC * size.vocabulary
    token = products + rows * moved / rates.memory_bytes + len(size.layers) * _SMALL_KERNELS_SECONDS
    if streamed or not call.is_paged:
        token = max(token, len(size.layers) * QUEUEING_SECONDS, ONE_WAY * streamed / rates.link_bytes)

    prompt_tokens = (call.prompts if call.is_paged else all_rows) * call.prompt_tokens
    prompts = prompt_tokens * forward_flops(size, round(call.prompt_tokens)) / rates.flops
    return ONE_WAY * (weights - streamed) / rates.link_bytes + prompts + rounds * call.reply_tokens * token
