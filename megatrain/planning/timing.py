"""The time that a policy's step takes."""

import math
from dataclasses import dataclass, replace

from megatrain.model.size import ModelSize
from megatrain.planning.choices import needs_no_sum, spreads_disk
from megatrain.planning.memory import disk_bytes, offloaded_bytes, spilled_gradient_bytes
from megatrain.planning.plan import Policy
from megatrain.planning.workload import Workload

_WHOLE_TENSOR_TRAFFIC = 24  # bytes of GPU memory that Adafactor moves for a parameter
_FP8_TIME = 0.61  # of a dense layer's products and casts, against bf16
_FP8_EXPERTS_TIME = 0.82  # the same for a layer of experts, whose weights' gradient stays in bf16
_TOWER_ATTENTION_TIME = 3.3  # of a matrix product's for as many FLOPs, with Qwen3-VL's narrow heads on an H100
_IDLE_ROWS = 200  # that each expert costs in every micro-batch, however few tokens it gets
_FP8_TRAFFIC = 6  # bytes that move to cast a weight for a forward and a backward pass
QUEUEING_SECONDS = 8e-4  # that Python takes to queue a layer's forward pass for a GPU. Backward takes twice as long
ONE_WAY = 0.8  # of a copy's time while another runs in the opposite direction
_UPDATE_ALONE = 0.8  # of its time beside the transfers, with which it shares the host's memory


@dataclass(frozen=True)
class Rates:
    """Each a second. The defaults were measured on an H100 and an H200, beside the faster of their 16-core hosts."""

    flops: float = 700e12  # in large matrix products
    link_bytes: float = 41e9  # each way at once
    updates: float = 4.8e9  # parameters of the host's state with fp32 moments, beside the transfers
    memory_bytes: float = 2.8e12  # on the GPU
    disk_bytes: float = 2.3e9  # read or written
    peer_bytes: float = 200e9  # that a rank receives from the others. This one is assumed
    int8_speed_up: float = 1.4  # of `updates`, with int8 moments


CPU_RATES = Rates(flops=1e11, link_bytes=1e10, updates=3e8, memory_bytes=2e10)  # of a few cores without a GPU


@dataclass(frozen=True)
class StepTime:
    """Seconds of a steady step, and of the kinds of work that overlap in it."""

    step: float
    arithmetic: float
    update: float
    transfers: float
    disk: float = 0.0

    @property
    def limit(self) -> str:
        waiting = self.step > 1.15 * self.arithmetic
        if waiting and 2 * self.disk > self.step - self.arithmetic:
            return "disk"
        return "GPU arithmetic" if not waiting else "CPU update" if 3 * self.update > self.transfers else "transfers"


def forward_flops(size: ModelSize, seq_len: int) -> int:
    """For one token through all layers, in a full row."""
    return 2 * size.active_weights + 2 * (len(size.layers) - size.other_layers) * size.attention_width * seq_len


def step_time(work: Workload, policy: Policy, rates: Rates, deferred: float = 0) -> StepTime:
    """The forward pass does not wait for the host's update of `deferred` parameters."""
    size, layout, settings = work.size, work.layout, work.settings
    streamed, updated = (each.streamed(policy.resident_units)[0] / work.ranks for each in work.sizes)
    depth, sharing = len(size.layers), work.ranks_on_host
    updates = rates.updates * (rates.int8_speed_up if settings.moments == "int8" else 1)
    rates = replace(rates, updates=updates / sharing, disk_bytes=rates.disk_bytes / sharing)
    accumulations = math.ceil(work.batch_size / policy.accumulation_size)
    groups = policy.groups
    # Forward passes that only count the experts' tokens.
    counting = accumulations if size.router_loss and accumulations * groups > 1 else 0
    forward, backward = _arithmetic(work, policy, rates, tokens=_computed_tokens(work, policy) / accumulations)
    kernels = _WHOLE_TENSOR_TRAFFIC * size.trained.streamed(0)[0] / rates.memory_bytes if layout.whole_tensors else 0
    arithmetic = accumulations * (forward + backward) + counting * forward + kernels
    if settings.update_in_backward:  # they then run beside the transfers
        backward, kernels = backward + kernels, 0

    # What each pass moves over the link, and what it waits for whatever the link's rate.
    weights, offloaded = (
        work.element_bytes * streamed / rates.link_bytes,
        offloaded_bytes(work, policy) / rates.link_bytes,
    )
    uploads = size.backward_layers / depth + _refilled(work, policy)  # of each layer, in backward
    uploads -= policy.cached_layers / depth
    # After an update in backward on the device, the slots still hold the first units that stream.
    is_kept = layout.whole_tensors and settings.update_in_backward
    kept = settings.weight_slots * work.element_bytes * size.largest_layer / rates.link_bytes if is_kept else 0
    forward_link, backward_link = max(weights - kept, offloaded), weights * uploads + offloaded
    forward_link *= ONE_WAY if layout.whole_tensors else 1  # no update shares the link or the host's memory with it
    gathered, summed = (each.streamed(0)[0] * (1 - 1 / work.ranks) / rates.peer_bytes for each in work.sizes)
    forward_link = max(forward_link, work.element_bytes * gathered)
    backward_link = max(backward_link, work.element_bytes * gathered * uploads + 4 * summed)
    later = (1 - 1 / groups) * policy.uncheckpointed_layers / depth * forward  # too late to hide the update
    if groups > 1:
        waits = groups * _depth_first_wait(work, policy, rates, layer_seconds=forward / depth / groups)
        forward, backward = forward - later, backward + later + waits
    if policy.expert_groups > 1:  # each product fetches them anew, and each gradient but the first comes back
        parts = _micro_batches(work, policy)
        forward_link = parts * weights
        backward_link = (parts * (uploads + 1) + (parts - 1) * size.experts_train) * weights
        forward, backward = forward + forward_link, backward + backward_link
    elif settings.weight_slots == 1:
        forward, backward = forward + weights, backward + weights * uploads
    disk_pass = work.element_bytes * size.last(policy.weights_on_disk) / work.ranks / rates.disk_bytes
    first_forward, forward = forward + disk_pass, max(forward, forward_link) + disk_pass
    backward = max(backward, backward_link) + (uploads + 1) * disk_pass
    # Gradients on disk are written behind their own layers' backward passes. Further accumulation steps also read them.
    spilled = spilled_gradient_bytes(work, policy) / rates.disk_bytes
    behind = backward * min(1, policy.gradients_on_disk / depth)
    first_writing, later_writing = max(0, spilled - behind), max(0, 2 * spilled - behind)

    # The first forward and backward pass, with the update.
    disk_update = 2 * disk_bytes(work, policy) / rates.disk_bytes - spilled  # all but those are read and written
    update = max((updated - deferred) / rates.updates, disk_update)
    hidden = min(backward, disk_update) * spreads_disk(work, policy)
    if layout.whole_tensors:
        moved = layout.update_only_bytes * updated / rates.link_bytes + 2 * weights * layout.stores_gradient
        disk_update -= 2 * disk_pass * (not layout.stores_gradient)  # backward has the weights anyway
        step, update = forward + backward + kernels + moved + disk_update - hidden, 0
    elif settings.update_in_backward:
        step = forward + max(backward + disk_update - hidden, updated / rates.updates)
    elif settings.overlap_update:
        first = (
            0 if policy.resident_units else max(0, size.trained.embedding - deferred) / work.ranks
        )  # nothing hides it
        step = max(first / rates.updates + first_forward, forward, update) + backward
    else:
        step = max(_UPDATE_ALONE * update, disk_update) + forward + backward

    # Further accumulation steps also fetch the gradient so far.
    fetched = work.element_bytes * updated / rates.link_bytes
    step += counting * (forward + later) + (accumulations - 1) * (forward + max(backward, backward_link + fetched))
    step += first_writing + (accumulations - 1) * later_writing
    transfers = (
        (accumulations + counting) * forward_link + accumulations * backward_link + (accumulations - 1) * fetched
    )
    on_disk = disk_update + (uploads + 2) * disk_pass + (2 * accumulations - 1) * spilled
    return StepTime(step, arithmetic, update, transfers, on_disk)


def scoring_seconds(work: Workload, policy: Policy, rates: Rates) -> float:
    """For a full step's rows, in a pass that only scores them."""
    size, tokens = work.size, _computed_tokens(work, policy)
    head = 2 * tokens * size.vocabulary * size.hidden / rates.flops
    uploads = ONE_WAY * work.element_bytes * size.streamed(policy.resident_units)[0] / work.ranks / rates.link_bytes
    return max(_arithmetic(work, policy, rates, tokens)[0] + head, uploads)


def _computed_tokens(work: Workload, policy: Policy) -> float:
    """In a full step. Each micro-batch repeats the prefix that the rows share."""
    tokens, prefix = work.batch_size * work.seq_len, work.settings.prefix_tokens
    if not prefix or policy.micro_batch_size >= work.batch_size:
        return tokens
    return tokens * work.settings.repeating(policy.micro_batch_size * work.seq_len) / work.settings.repeating()


def _micro_batches(work: Workload, policy: Policy) -> int:
    """In a gradient accumulation step. Each slice of a row counts."""
    slices = math.ceil(work.seq_len / (policy.slice_tokens or work.seq_len))
    return slices * math.ceil(policy.accumulation_size / policy.micro_batch_size)


def _refilled(work: Workload, policy: Policy) -> float:
    """The share of the layers that run once more in backward, only to get the other inputs of a block back."""
    return _recomputed(work, policy) * (1 - 1 / policy.checkpoint_interval)


def _recomputed(work: Workload, policy: Policy) -> float:
    return (work.size.backward_layers - policy.uncheckpointed_layers) / len(work.size.layers)


def _arithmetic(work: Workload, policy: Policy, rates: Rates, tokens: float) -> tuple[float, float]:
    """The seconds of one forward pass and of one backward pass."""
    size, element, depth = work.size, work.element_bytes, len(work.size.layers)
    recomputed, differentiated = _recomputed(work, policy), size.backward_layers / depth
    trained = sum(size.trained.layers) / sum(size.layers)
    # Between its products, a layer moves its activations through memory about one and a half times.
    moved = _moved_bytes(work) * size.activation_width * depth
    products = tokens * (forward_flops(size, 0) / rates.flops + moved / rates.memory_bytes)
    micro_batches = _micro_batches(work, policy)
    products += micro_batches * 2 * _IDLE_ROWS * size.expert_weights * depth / rates.flops if work.has_gpu else 0
    is_fp8 = work.settings.fp8 and not size.has_experts
    products *= _FP8_TIME if is_fp8 else _FP8_EXPERTS_TIME if work.settings.fp8 else 1
    # Against the rate of a matrix product, attention reaches 0.85 forward and 0.6 backward.
    attention = tokens * (forward_flops(size, work.seq_len) - forward_flops(size, 0)) / rates.flops
    if policy.slice_tokens:  # computing the past's keys and values, and merging blocks of attention
        products, attention = 1.05 * products, (1 + 800 / policy.slice_tokens) * attention
    # An adapter is too narrow for its arithmetic to count. It reads its matrix's input, and adds to the output.
    adapters = tokens * (1.5 if work.compiled else 2.5) * element * size.adapted_width * depth / rates.memory_bytes
    queueing = work.has_gpu * QUEUEING_SECONDS * micro_batches * depth
    forward = max(products + attention / 0.85 + adapters, queueing)
    trained_head = size.trained.embedding if size.head is None else size.trained.head or 0
    head_flops = 6 if trained_head >= size.vocabulary * size.hidden / 2 else 4
    head = tokens * size.vocabulary * (head_flops * size.hidden / rates.flops + 3 * element / rates.memory_bytes)
    sum_bytes = 2 * element if needs_no_sum(work, policy) else (8 + element) * (micro_batches + 1)  # for a parameter
    summing = sum_bytes * size.trained.streamed(0)[0] / rates.memory_bytes
    casts = 1.5 * recomputed + policy.groups * (differentiated - recomputed)
    summing += work.settings.fp8 * _FP8_TRAFFIC * casts * sum(size.layers) / rates.memory_bytes
    # Recomputing leaves out a layer's last product.
    again = 0.73 * products * (differentiated if policy.slice_tokens else recomputed) + recomputed * attention / 0.85
    gradients = (differentiated + trained) * products + differentiated * 2 * attention / 0.6
    # Without the weights' gradients, the activations' still move. The adapters' two gradients read both sides again.
    gradients += (differentiated - trained) * tokens * moved / rates.memory_bytes + (1.7 + recomputed) * adapters
    in_layers = max(gradients + again, queueing * (2 * differentiated + recomputed))
    backward = in_layers + _refilled(work, policy) * forward + head + summing
    tower_forward, tower_backward = _tower_arithmetic(work, rates, tokens * work.settings.image_share)
    return forward + tower_forward, backward + tower_backward


def _moved_bytes(work: Workload) -> float:
    """In the GPU's memory, for each value of a forward pass's activations."""
    return (1.5 if work.compiled else 6) * work.element_bytes


def _tower_arithmetic(work: Workload, rates: Rates, tokens: float) -> tuple[float, float]:
    """The same for that many image tokens. The plan assumes one image a row."""
    tower, of_image = work.size.tower, work.settings.image_share * work.seq_len
    blocks = max(0, len(work.size.tower_units) - 1)
    moved = _moved_bytes(work) * tower.activation_width * blocks * tokens * tower.patches_per_token
    forward, backward = (
        tower.flops(tokens, of_image, is_backward, _TOWER_ATTENTION_TIME) / rates.flops for is_backward in (False, True)
    )
    forward += moved / rates.memory_bytes
    return forward, backward + tower.recomputed * (forward + 2 * moved / rates.memory_bytes)


def _depth_first_wait(work: Workload, policy: Policy, rates: Rates, layer_seconds: float) -> float:
    """For one group's uploads. Each hides behind just one layer's pass, which takes twice as long backward."""
    if policy.cached_layers >= policy.uncheckpointed_layers:
        return 0
    size, outer, double_buffered = work.size, work.size.outer_units, work.settings.weight_slots > 1
    hidden = layer_seconds if double_buffered else 0
    each = work.element_bytes * (1 / rates.link_bytes + (work.ranks - 1) / rates.peer_bytes) / work.ranks
    without_slot = work.without_slot(policy.resident_units)
    layer, head = each * size.largest_layer, each * (size.head or size.embedding) * (without_slot < outer)
    streamed = min(policy.uncheckpointed_layers, size.units - without_slot) + bool(head)
    evicted = max(0, streamed - 1 - double_buffered)  # at either end, the slots still hold what comes next
    return evicted * (max(0, layer - hidden) + max(0, layer - 2 * hidden)) + max(0, head - hidden)


def relative_seconds(work: Workload, policy: Policy) -> float:
    """Ranks policies. It assumes a slow host and slow links, since that errs at the lower cost."""
    updates = 4.3e9 if work.shares_update else 2.3e9
    rates = Rates(link_bytes=3e10, updates=updates, peer_bytes=2e10) if work.has_gpu else CPU_RATES
    times = step_time(work, policy, replace(rates, int8_speed_up=1))  # which a CPU without AVX-512 may not give
    unhidden = 0.1 * (times.update + offloaded_bytes(work, policy) / rates.link_bytes)  # neither hides entirely
    # Depth-first order brings smaller micro-batches and more visits, so a gain within our error does not choose it.
    return (1.02 if policy.depth_first_size else 1) * times.step + unhidden


def deferred_parameters(work: Workload, policy: Policy) -> float:
    """Those whose update a full step does not wait for: the embedding's rows that it does not look up."""
    size = work.size
    if size.head is None or policy.resident_units or work.settings.ranks or not work.settings.overlap_update:
        return 0
    return size.trained.embedding * math.exp(
        -work.batch_size * work.seq_len / size.vocabulary
    )  # text repeats more tokens
