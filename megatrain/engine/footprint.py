"""The memory and the relative time that a way of running a step needs. Plain arithmetic, without PyTorch."""

import math
from dataclasses import dataclass


@dataclass(frozen=True)
class ModelSize:
    """What planning needs to know of a model. Units are counted in elements."""

    embedding: int
    layers: tuple[int, ...]
    head: int | None  # None when tied to the embedding
    hidden: int
    vocabulary: int
    activation_width: int  # inputs plus outputs of one layer's matrices
    unfused_heads: int  # attention heads whose scores are written to memory
    window: int | None  # of sliding attention; rows this long need a mask

    def saved_bytes(self, element_bytes: int, seq_len: int, compiled: bool) -> float:
        """What a layer saves for one token. At 14B that is 0.83 times its matrices' widths compiled, and 1.27 eager."""
        return (0.9 if compiled else 1.6) * element_bytes * self.activation_width + 10 * self.unfused_heads * seq_len

    def by_residence(self) -> list[int]:
        """Units in the order in which they move to the GPU.

        Taking the embedding and the head first shrinks the slots to a layer's size. Taking early layers next lets
        the forward pass start while the CPU is still updating the later ones.
        """
        return [self.embedding, *([] if self.head is None else [self.head]), *self.layers]


@dataclass(frozen=True)
class Workload:
    size: ModelSize
    batch_size: int
    seq_len: int
    element_bytes: int
    has_gpu: bool
    compiled: bool
    slots: int  # for weights and gradients together


@dataclass(frozen=True)
class Policy:
    resident_units: int  # how many of `ModelSize.by_residence` keep their state on the compute device
    micro_batch_size: int
    wave_size: int
    checkpoint_interval: int
    kept_layers: int
    loss_slice: int  # targets whose logits exist at once


def host_bytes(work: Workload, policy: Policy) -> int:
    # Python, PyTorch and the batch; with a GPU also the CUDA libraries and the compiler's workers.
    process_bytes = (6e9 if work.has_gpu else 0.6e9) + 64 * work.batch_size * work.seq_len
    return int(process_bytes + (12 + work.element_bytes) * sum(work.size.by_residence()[policy.resident_units :]))


def device_bytes(work: Workload, policy: Policy) -> int:
    """The peak on the compute device, erring on the high side."""
    size, element = work.size, work.element_bytes
    units = size.by_residence()
    resident, streamed = sum(units[: policy.resident_units]), units[policy.resident_units :]
    buffers = work.slots * element * max(streamed, default=0) + 4 * max(units)

    saved = size.saved_bytes(element, work.seq_len, work.compiled)
    masked = size.unfused_heads or (size.window is not None and work.seq_len >= size.window)
    mask = element * work.seq_len if masked else 0
    hidden = element * size.hidden

    wave_tokens = policy.wave_size * work.seq_len
    recomputed = len(size.layers) - policy.kept_layers
    inputs = math.ceil(recomputed / policy.checkpoint_interval) + min(policy.checkpoint_interval, recomputed)
    carried = wave_tokens * (hidden + 2 * mask)
    activations = wave_tokens * (inputs * hidden + policy.kept_layers * (saved + hidden + mask))
    head = size.head or size.embedding
    if policy.wave_size < work.batch_size:
        kept = activations + element * resident
    else:
        # Resident gradients appear as activations go, so the peak is at the start of backward or at its end.
        kept = max(activations + element * min(head, resident), element * resident)

    micro_tokens = policy.micro_batch_size * work.seq_len
    in_layer = micro_tokens * (1.6 * saved + mask) + element * max(size.layers)
    logit_bytes = 3 * element if work.compiled else 2 * element + 10
    in_head = policy.loss_slice * size.vocabulary * logit_bytes + element * head + 2 * micro_tokens * hidden
    tensors = 12 * resident + buffers + carried + kept + max(in_layer, in_head)
    # The allocator's rounding; with a GPU also the libraries' kernels and workspaces.
    return int(1.02 * tensors + (1.5e9 if work.has_gpu else 0))


def relative_seconds(work: Workload, policy: Policy) -> float:
    """A step's time at the rates of a Hopper GPU and a 16-core host. It only ranks policies, and is never reported."""
    flops, link_bytes, updates = (6e14, 3e10, 2.3e9) if work.has_gpu else (1e11, 1e10, 3e8)
    size = work.size
    streamed = sum(size.by_residence()[policy.resident_units :])
    waves = math.ceil(work.batch_size / policy.wave_size)
    micro_batches = math.ceil(work.batch_size / policy.micro_batch_size)
    tokens = work.batch_size * work.seq_len + 256 * micro_batches  # summing gradients costs like 256 more tokens
    forward = 2 * sum(size.layers) * tokens / waves / flops
    recomputed = 1 - policy.kept_layers / len(size.layers)
    refilled = recomputed * (1 - 1 / policy.checkpoint_interval)
    backward = forward * (2 + 0.8 * recomputed + refilled)
    transfer, update = work.element_bytes * streamed / link_bytes, streamed / updates
    first_wave = max(forward, transfer, update) + max(backward, transfer * (1 + refilled))
    later_wave = max(forward, transfer) + max(backward, transfer * (2 + refilled))
    return first_wave + (waves - 1) * later_wave + 0.1 * update  # no update hides entirely
