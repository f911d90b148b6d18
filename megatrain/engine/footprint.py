"""The memory and the time that a way of running a step needs. Plain arithmetic, without PyTorch."""

import math
from collections import Counter
from dataclasses import dataclass
from functools import cached_property
from itertools import accumulate

SMALLEST_SLICE = 4096  # tokens, unless it is set by hand
UPDATE_CHUNK = 2**22  # elements in a part: long against the hand-over, yet so few that all threads share a layer
STAGING_BUFFERS = 3  # for the GPU's share of the update: one uploading, one downloading and one between


@dataclass(frozen=True)
class ModelSize:
    """What planning needs to know of a model. Units are counted in elements."""

    embedding: int
    layers: tuple[int, ...]
    head: int | None  # None when tied to the embedding
    hidden: int
    vocabulary: int
    activation_width: int  # inputs plus outputs of the matrices that a token meets in one layer
    unfused_heads: int  # attention heads whose scores are written to memory
    window: int | None  # of sliding attention that needs a mask once rows are this long
    active: tuple[int, ...] = ()  # for each layer, the weights of the matrices that a token meets
    attention_width: int = 0  # heads times their size
    key_width: int = 0  # the same for keys
    router_loss: bool = False
    sliceable: bool = False
    derived_width: int = 0  # of `activation_width`: the outputs of norms and of the activation function
    direct_head: bool = False  # whether a GPU multiplies the head's gradient straight into its fp32 sum

    def saved_bytes(self, element_bytes: int, seq_len: int, compiled: bool) -> float:
        """What a layer saves for one token. Compiled, matrices that read the same input share it."""
        width = self.activation_width - 3 * self.hidden if compiled else 1.6 * self.activation_width
        return element_bytes * max(width, 0.7 * self.activation_width) + 10 * self.unfused_heads * seq_len

    def by_residence(self) -> list[int]:
        """Units in the order in which they move to the GPU.

        Taking the embedding and the head first shrinks the slots to a layer's size. Taking early layers next lets
        the forward pass start while the CPU is still updating the later ones.
        """
        return [self.embedding, *([] if self.head is None else [self.head]), *self.layers]

    def streamed(self, resident_units: int) -> tuple[int, int]:
        """The sum and the largest of the units that are not resident."""
        return self._tails[max(0, len(self._tails) - 1 - resident_units)]

    @property
    def outer_units(self) -> int:
        """How many units come before the layers in `by_residence`."""
        return 1 if self.head is None else 2

    @cached_property
    def largest_layer(self) -> int:
        return max(self.layers)

    @cached_property
    def active_weights(self) -> int:
        return sum(self.active[: len(self.layers)] or self.layers)

    @cached_property
    def _tails(self) -> list[tuple[int, int]]:
        units = [0, *reversed(self.by_residence())]
        return list(zip(accumulate(units), accumulate(units, max), strict=True))


@dataclass(frozen=True)
class Workload:
    size: ModelSize
    batch_size: int
    seq_len: int
    element_bytes: int
    has_gpu: bool
    compiled: bool
    slots: int  # for weights and gradients together
    state_bytes: int = 12  # for a parameter's weight and moments
    fold: int | None = None
    shares_update: bool = False  # whether the GPU updates a share of the host's state
    overlaps_update: bool = True  # with the next forward pass
    overlaps_uploads: bool = True  # with arithmetic, which takes a second weight slot
    lends_state: bool = True  # to the GPU between two steps, if it shares the update

    @cached_property
    def folded_away(self) -> int:
        """Elements that share another layer's host state."""
        return sum(size * max(0, count - (self.fold or count)) for size, count in Counter(self.size.layers).items())


@dataclass(frozen=True)
class Policy:
    resident_units: int  # how many of `ModelSize.by_residence` keep their state on the compute device
    micro_batch_size: int
    wave_size: int
    checkpoint_interval: int
    kept_layers: int
    loss_slice: int  # targets whose logits exist at once
    offloaded_layers: int = 0  # the inputs that this many first layers keep wait in host memory
    slice_tokens: int = 0  # of a long row, computed at once; a kept layer then keeps only its attention's output
    lean: bool = False  # kept layers recompute their norms and activation function, which takes no product
    trip_size: int = 0  # rows that go through the kept layers and the head and back at once; 0 is the whole wave


def input_bytes(work: Workload, policy: Policy) -> int:
    """One layer's input for a whole wave."""
    return policy.wave_size * work.seq_len * work.size.hidden * work.element_bytes


def kept_layer_bytes(work: Workload, policy: Policy) -> int:
    """What one layer that is not recomputed holds at most. Between round trips, that includes its gradient's sum."""
    size, element = work.size, work.element_bytes
    if policy.slice_tokens:
        per_token = element * (size.hidden + 1.04 * size.attention_width)
    else:
        derived = element * size.derived_width * policy.lean
        per_token = size.saved_bytes(element, work.seq_len, work.compiled) - derived + _mask_bytes(work)
    waiting = 4 * size.largest_layer if policy.trip_size else 0
    return round((policy.trip_size or policy.wave_size) * work.seq_len * per_token) + waiting


def _mask_bytes(work: Workload) -> int:
    """For one token."""
    size = work.size
    masked = size.unfused_heads or (size.window is not None and work.seq_len >= size.window)
    return work.element_bytes * work.seq_len if masked else 0


def shelf_bytes(work: Workload, policy: Policy) -> int:
    return math.ceil(policy.offloaded_layers / policy.checkpoint_interval) * input_bytes(work, policy)


def may_lend(work: Workload, policy: Policy) -> bool:
    is_plain = policy.checkpoint_interval == 1 and not policy.offloaded_layers and not policy.slice_tokens
    is_whole = policy.wave_size >= work.batch_size and not policy.trip_size
    return work.shares_update and work.lends_state and is_plain and is_whole


def process_bytes(has_gpu: bool) -> float:
    """Python and PyTorch; with a GPU also the CUDA libraries and the compiler."""
    return 3.5e9 if has_gpu else 0.6e9


def host_bytes(work: Workload, policy: Policy) -> int:
    stored = work.size.streamed(policy.resident_units)[0] - work.folded_away
    state = (work.state_bytes + work.element_bytes) * stored
    return int(process_bytes(work.has_gpu) + 64 * work.batch_size * work.seq_len + state + shelf_bytes(work, policy))


def device_bytes(work: Workload, policy: Policy) -> int:
    """The allocator's peak on the compute device, erring on the high side."""
    size, element = work.size, work.element_bytes
    (total, largest), (streamed, largest_streamed) = size.streamed(0), size.streamed(policy.resident_units)
    resident = total - streamed
    buffers = work.slots * element * largest_streamed + 4 * largest
    buffers += STAGING_BUFFERS * UPDATE_CHUNK * (work.state_bytes + element) if work.shares_update and streamed else 0
    if may_lend(work, policy) and streamed and not policy.kept_layers:
        buffers += element * size.largest_layer  # fitted: with loans and no kept layer, the allocator reserves more

    saved, mask = size.saved_bytes(element, work.seq_len, work.compiled), _mask_bytes(work)
    hidden, derived = element * size.hidden, element * size.derived_width * policy.lean

    wave_tokens, micro_tokens = policy.wave_size * work.seq_len, policy.micro_batch_size * work.seq_len
    recomputed = len(size.layers) - policy.kept_layers
    inputs = math.ceil(recomputed / policy.checkpoint_interval) + min(policy.checkpoint_interval - 1, recomputed)
    carried = wave_tokens * (hidden + 2 * mask) + (2 * micro_tokens * hidden if policy.offloaded_layers else 0)
    activations = inputs * input_bytes(work, policy) - shelf_bytes(work, policy)
    activations += policy.kept_layers * kept_layer_bytes(work, policy)
    head = size.head or size.embedding
    if policy.wave_size < work.batch_size:
        kept = activations + element * resident
    else:
        # Resident gradients appear as activations go, so the peak is at the start of backward or at its end.
        kept = max(activations + element * min(head, resident), element * resident)

    in_layer = (
        micro_tokens * ((1.64 * saved if recomputed else 0.6 * saved + derived) + mask) + element * size.largest_layer
    )
    if policy.slice_tokens:
        # A row's keys and values, their gradient from one slice and its fp32 sum, and the rotary tables.
        spanning = work.seq_len * (2 * size.key_width * (2 * element + 4) + 256 * element)
        in_layer = (
            policy.slice_tokens * (1.6 * saved + 8 * size.attention_width) + spanning + element * size.largest_layer
        )
    logit_bytes = 2 * element if work.compiled else 2 * element + 8
    in_head = policy.loss_slice * size.vocabulary * logit_bytes + 2 * micro_tokens * hidden
    # Summed directly, the head's gradient takes no room. A tied head keeps that room: fitted to a run with loans.
    in_head += 0 if size.direct_head and size.head and work.has_gpu else element * head
    working = max(in_layer, in_head, element * size.embedding)  # the last is the embedding's gradient
    tensors = work.state_bytes * resident + buffers + carried + kept + working
    return int(1.04 * tensors + (0.3e9 if work.has_gpu else 0))  # the allocator's rounding, and libraries' workspaces


@dataclass(frozen=True)
class Rates:
    """Each a second. The defaults were measured on an H100 and an H200, beside the faster of their 16-core hosts."""

    flops: float = 700e12  # in large matrix products
    link_bytes: float = 41e9  # each way at once
    updates: float = 4.8e9  # parameters of the host's state, beside the transfers
    memory_bytes: float = 2.8e12  # on the GPU


@dataclass(frozen=True)
class Pace:
    """Seconds of a steady step, and of the three kinds of work that overlap in it."""

    step: float
    arithmetic: float
    update: float
    transfers: float

    @property
    def limit(self) -> str:
        waiting = self.step > 1.15 * self.arithmetic
        return "GPU arithmetic" if not waiting else "CPU update" if 3 * self.update > self.transfers else "transfers"


def forward_flops(size: ModelSize, seq_len: int) -> int:
    """For one token through all layers, in a full row."""
    return 2 * size.active_weights + 2 * len(size.layers) * size.attention_width * seq_len


def pace(work: Workload, policy: Policy, rates: Rates, spared: float = 0) -> Pace:
    """The forward pass does not wait for the host's update of the first `spared` parameters."""
    size, element, depth = work.size, work.element_bytes, len(work.size.layers)
    streamed = size.streamed(policy.resident_units)[0]
    waves = math.ceil(work.batch_size / policy.wave_size)
    tokens = work.batch_size * work.seq_len / waves
    recomputed = 1 - policy.kept_layers / depth
    refilled = recomputed * (1 - 1 / policy.checkpoint_interval)

    # Between its products, a layer moves its activations through memory about one and a half times.
    moved = (1.5 if work.compiled else 6) * element * size.activation_width * depth
    products = tokens * (forward_flops(size, 0) / rates.flops + moved / rates.memory_bytes)
    # Against the rate of a matrix product, attention reaches 0.85 forward and 0.6 backward.
    attention = tokens * (forward_flops(size, work.seq_len) - forward_flops(size, 0)) / rates.flops
    if policy.slice_tokens:  # computing the past's keys and values, and merging blocks of attention
        products, attention = 1.05 * products, (1 + 800 / policy.slice_tokens) * attention
    forward = products + attention / 0.85
    head = tokens * size.vocabulary * (6 * size.hidden / rates.flops + 3 * element / rates.memory_bytes)
    micro_batches = math.ceil(policy.wave_size / policy.micro_batch_size)
    micro_batches *= math.ceil(work.seq_len / (policy.slice_tokens or work.seq_len))
    summing = (8 + element) * (micro_batches + 1) * size.streamed(0)[0] / rates.memory_bytes
    # Recomputing leaves out a layer's last product.
    again = 0.73 * products * (1 if policy.slice_tokens else recomputed) + recomputed * attention / 0.85
    backward = 2 * products + 2 * attention / 0.6 + again + refilled * forward + head + summing

    weights, shelved = element * streamed / rates.link_bytes, shelf_bytes(work, policy) / rates.link_bytes
    update = (streamed - spared) / rates.updates
    # Nothing hides the first unit's update.
    start = 0 if policy.resident_units else max(0, size.embedding - spared) / rates.updates
    forward_link, backward_link = max(weights, shelved), weights * (1 + refilled) + shelved
    trips = math.ceil(policy.wave_size / (policy.trip_size or policy.wave_size))
    counting = waves if size.router_loss and waves * trips > 1 else 0  # forward passes that only count experts' tokens
    arithmetic = waves * (forward + backward) + counting * forward
    later = (1 - 1 / trips) * (1 - recomputed) * forward  # in further trips, too late in the step to hide the update
    if trips > 1:
        waits = trips * _trip_wait(work, policy, rates, layer_seconds=forward / depth / trips)
        forward, backward = forward - later, backward + later + waits
    if not work.overlaps_uploads:
        forward, backward = forward + weights, backward + weights * (1 + refilled)
    step = max(start + forward, forward_link, update) if work.overlaps_update else update + max(forward, forward_link)
    step += max(backward, backward_link) + counting * later
    step += (waves - 1 + counting) * max(forward, forward_link) + (waves - 1) * max(backward, backward_link + weights)
    return Pace(
        step, arithmetic, update, (waves + counting) * forward_link + waves * backward_link + (waves - 1) * weights
    )


def _trip_wait(work: Workload, policy: Policy, rates: Rates, layer_seconds: float) -> float:
    """For one round trip's uploads. Each hides behind just one layer's pass, which takes twice as long backward."""
    size, outer = work.size, work.size.outer_units
    hidden = layer_seconds if work.overlaps_uploads else 0
    layer = work.element_bytes * size.largest_layer / rates.link_bytes
    head = work.element_bytes * (size.head or size.embedding) / rates.link_bytes if policy.resident_units < outer else 0
    streamed = min(policy.kept_layers, len(size.layers) + outer - policy.resident_units) + bool(head)
    evicted = max(0, streamed - 1 - work.overlaps_uploads)  # at either end of a trip, the slots still hold what is next
    return evicted * (max(0, layer - hidden) + max(0, layer - 2 * hidden)) + max(0, head - hidden)


def relative_seconds(work: Workload, policy: Policy) -> float:
    """Ranks policies. It assumes a slow host, since too little memory for the update costs more than too much."""
    rates = Rates(link_bytes=3e10, updates=2.3e9) if work.has_gpu else Rates(1e11, 1e10, 3e8, 2e10)
    times = pace(work, policy, rates)
    unhidden = 0.1 * times.update + 0.5 * shelf_bytes(work, policy) / rates.link_bytes  # neither hides entirely
    # Round trips bring smaller micro-batches and more visits, so a gain within this model's error does not choose them.
    return (1.02 if policy.trip_size else 1) * times.step + unhidden
