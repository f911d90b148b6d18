"""The memory that a policy needs, on one rank."""

import math

from megatrain.model.size import CHUNK_PATCHES, DECODED_AHEAD_BYTES, ModelSize
from megatrain.planning.choices import needs_no_sum
from megatrain.planning.plan import Policy
from megatrain.planning.workload import Workload
from megatrain.state.buffers import (
    DISK_BUFFER_BYTES,
    DISK_CHUNK,
    DISK_SLOTS,
    DISK_THREADS,
    GRADIENT_BUFFERS,
    GROUP_SLOTS,
    STAGING_BUFFERS,
    UPDATE_CHUNK,
    WHOLE_TENSOR_BLOCK,
)

WORKSPACE_BYTES = 0.3e9  # of a GPU's libraries
_EXPERTS_BYTES = 0.2e9  # that the allocator reserves beside a layer of experts, whose tensors come in many sizes
_FINAL_NORM_BYTES = 28  # for each value of a loss slice's input. The norm is not compiled, and works in fp32
_TIED_HEAD_BYTES = 400_000_000  # that the allocator reserves beside a tied head, beyond its tensors


def input_bytes(work: Workload, policy: Policy) -> int:
    """One layer's input, for a whole gradient accumulation step."""
    return policy.accumulation_size * work.seq_len * work.size.hidden * work.element_bytes


def uncheckpointed_layer_bytes(work: Workload, policy: Policy) -> int:
    """The most that such a layer holds. Between depth-first groups, that includes its gradient's sum."""
    size, element = work.size.with_grouped_experts, work.element_bytes
    if policy.slice_tokens:
        per_token = element * (size.hidden + 1.04 * size.attention_width)
    else:
        # These are the inputs of products, so fp8 saves them in one byte each.
        derived = size.derived_width * (element if policy.selective_checkpointing else work.settings.fp8)
        per_token = size.saved_bytes(element, work.seq_len, work.compiled) - derived + _mask_bytes(work)
        per_token += size.attention_width * work.settings.fp8  # attention's output, once more as it was cast
    waiting = 4 * size.trained.largest_layer if policy.depth_first_size else 0
    rows = policy.depth_first_size or policy.accumulation_size
    return round(rows * work.seq_len * per_token) + waiting


def _mask_bytes(work: Workload) -> int:
    """For one token."""
    size = work.size
    masked = size.unfused_heads or (size.window is not None and work.seq_len >= size.window)
    return work.element_bytes * work.seq_len if masked else 0


def _image_bytes(work: Workload) -> float:
    """What waits for a mean token: its patches' pixels, rotary tables and outputs, and its features with a gradient."""
    tower, element = work.size.tower, work.element_bytes
    patch = element * (tower.pixels + tower.width * (tower.held_outputs + 0.5))
    return work.settings.image_share * (
        tower.patches_per_token * patch + tower.levels * work.size.hidden * (element + 4)
    )


def _decoded_bytes(work: Workload) -> float:
    """On the host: the images of two steps, in fp32 and with a mask of about that size."""
    tower, tokens = work.size.tower, work.settings.image_share * work.ranks * work.batch_size * work.seq_len
    return min(DECODED_AHEAD_BYTES, 2 * 8 * tokens * tower.patches_per_token * tower.pixels)


def _tower_block_bytes(work: Workload, policy: Policy) -> float:
    """For the largest chunk. An image that stays whole may fill a row."""
    tower = work.size.tower
    largest = max(CHUNK_PATCHES, tower.tile_patches or work.seq_len * tower.patches_per_token)
    patches = min(largest, policy.micro_batch_size * work.seq_len * tower.patches_per_token)
    return patches * work.element_bytes * tower.activation_width * (2.6 if tower.recomputed else 1)


def offloaded_bytes(work: Workload, policy: Policy) -> int:
    return math.ceil(policy.offloaded_layers / policy.checkpoint_interval) * input_bytes(work, policy)


def process_bytes(has_gpu: bool) -> float:
    """Python and PyTorch; with a GPU also the CUDA libraries and the compiler."""
    return 3.5e9 if has_gpu else 0.6e9


def resident_bytes(work: Workload, resident_units: int) -> float:
    """Without gradients."""
    weights, trained = (size.streamed(0)[0] - size.streamed(resident_units)[0] for size in work.sizes)
    return (work.element_bytes * weights + work.layout.update_only_bytes * trained) / work.ranks


def disk_bytes(work: Workload, policy: Policy) -> int:
    layout, element = work.layout, work.element_bytes
    weights, trained = (size.last(policy.weights_on_disk) for size in work.sizes)
    update_only = layout.update_only_bytes * work.size.trained.last(policy.optimizer_on_disk)
    streamed = element * (weights + layout.stores_gradient * trained)
    return int(update_only + streamed) // work.ranks + spilled_gradient_bytes(work, policy)


def spilled_gradient_bytes(work: Workload, policy: Policy) -> int:
    """Of the gradients that are on disk without their weights."""
    trained = work.size.trained
    spilled = max(0, trained.last(policy.gradients_on_disk) - trained.last(policy.weights_on_disk))
    return work.element_bytes * spilled // work.ranks


def host_bytes(work: Workload, policy: Policy) -> int:
    layout, element = work.layout, work.element_bytes
    (weights, _), (trained, largest) = (size.streamed(policy.resident_units) for size in work.sizes)
    state = element * (weights - trained) + layout.host_bytes * (trained - work.folded_away)
    state, largest = state / work.ranks - disk_bytes(work, policy), largest // work.ranks
    buffers = 64.0 * work.ranks * work.batch_size * work.seq_len + work.settings.reserved_host_bytes
    if not layout.stores_gradient and not layout.whole_tensors:
        buffers += GRADIENT_BUFFERS * element * largest
    if policy.uses_disk:
        buffers += DISK_THREADS * min(DISK_CHUNK, largest) * (layout.state_bytes + element)
    if policy.weights_on_disk or policy.gradients_on_disk or (policy.optimizer_on_disk and layout.whole_tensors):
        buffers += DISK_THREADS * DISK_BUFFER_BYTES
    if policy.expert_groups > 1:  # a layer is loaded here, in fp32
        buffers += 4 * work.size.largest_layer
    buffers += _decoded_bytes(work)
    return int(process_bytes(work.has_gpu) + buffers + state + offloaded_bytes(work, policy))


def _group_size(work: Workload, policy: Policy) -> int:
    """The weights of the largest group of experts, or 0 if layers stay whole."""
    return math.ceil(work.size.experts / policy.expert_groups) * work.size.expert_size * (policy.expert_groups > 1)


def _as_streamed(work: Workload, policy: Policy) -> ModelSize:
    """The parts of the units that are on the compute device all at once."""
    return work.size if policy.expert_groups == 1 else work.size.cores


def _buffer_bytes(work: Workload, policy: Policy) -> float:
    """On the compute device: the slots, the fp32 sum of a gradient, and what the update keeps there."""
    layout, settings, element = work.layout, work.settings, work.element_bytes
    size, without_slot = _as_streamed(work, policy), work.without_slot(policy.resident_units)
    in_slots = work.size if settings.reserved_device_bytes else size  # a teacher's reserve counts on whole layers
    weights = in_slots.streamed(without_slot)[1]
    streamed, gradient = size.trained.streamed(policy.resident_units)
    gradient //= work.ranks
    has_gradient_slots = layout.stores_gradient or not layout.whole_tensors
    buffers: float = element * (
        settings.weight_slots * weights + has_gradient_slots * settings.gradient_slots * gradient
    )
    buffers += element * GROUP_SLOTS * _group_size(work, policy) * (1 + size.experts_train)
    if policy.cached_layers:
        head = (size.head or size.embedding) * (without_slot < size.outer_units)
        buffers += element * (head + size.last(min(policy.cached_layers, size.units - without_slot)))
    if settings.ranks:  # a second sum is being reduced, and each has its own part beside it
        buffers += 4 * size.trained.streamed(0)[1] * (1 + 2 / work.ranks)
    if layout.whole_tensors:
        on_disk = size.trained.streamed(size.units - policy.optimizer_on_disk)[1]
        on_host = gradient * (policy.resident_units + policy.optimizer_on_disk < size.units)
        buffers += layout.update_only_bytes * (on_host + DISK_SLOTS * on_disk) + 4 * size.factors
    if work.shares_update and streamed:
        buffers += STAGING_BUFFERS * UPDATE_CHUNK * (layout.state_bytes + element)
    trained = size.trained
    if needs_no_sum(work, policy):
        return buffers + max(element * trained.largest_layer, 4 * max(trained.embedding, trained.head or 0))
    return buffers + 4 * trained.streamed(0)[1]


def idle_device_bytes(work: Workload, policy: Policy) -> int:
    """What stays on the compute device between steps. A teacher's slots do, so its reserve counts."""
    others = work.settings.reserved_device_bytes + (WORKSPACE_BYTES if work.has_gpu else 0)
    return int(resident_bytes(work, policy.resident_units) + 1.04 * _buffer_bytes(work, policy) + others)


def device_bytes(work: Workload, policy: Policy) -> int:
    """The allocator's peak on the compute device, erring on the high side."""
    size, element = work.size.with_grouped_experts, work.element_bytes
    trained = size.trained
    resident = (trained.streamed(0)[0] - trained.streamed(policy.resident_units)[0]) // work.ranks
    saved, mask = size.saved_bytes(element, work.seq_len, work.compiled), _mask_bytes(work)
    hidden, derived = element * size.hidden, element * size.derived_width * policy.selective_checkpointing

    accumulated_tokens, micro_tokens = policy.accumulation_size * work.seq_len, policy.micro_batch_size * work.seq_len
    recomputed = size.backward_layers - policy.uncheckpointed_layers
    inputs = math.ceil(recomputed / policy.checkpoint_interval) + min(policy.checkpoint_interval - 1, recomputed)
    carried = accumulated_tokens * (hidden + 2 * mask) + (2 * micro_tokens * hidden if policy.offloaded_layers else 0)
    carried += accumulated_tokens * size.linked_width * 2 * element  # with their gradients
    carried += round(accumulated_tokens * _image_bytes(work))
    activations = inputs * input_bytes(work, policy) - offloaded_bytes(work, policy)
    activations += policy.uncheckpointed_layers * uncheckpointed_layer_bytes(work, policy)
    head = trained.embedding if size.head is None else trained.head or 0
    if not work.layout.stores_gradient:
        held = activations + (0 if size.head else element * trained.embedding)  # a tied head's gradient waits
    elif policy.accumulation_size < work.batch_size:
        held = activations + element * resident
    else:
        # Resident gradients appear as activations go, so the peak is at the start of backward or at its end.
        held = max(activations + element * min(head, resident), element * resident)

    peak = size.peak_bytes(element, work.seq_len, work.compiled)
    beside_saved = peak - saved if size.measured else 0.6 * saved + derived
    # The experts' gradients go straight to their sum. In fp8, their weights are cast for either direction instead.
    of_weights = element * (size.largest_layer - (0 if size.measured else size.expert_weights))
    if not work.settings.fp8:  # frozen weights have no gradient, but they are cast
        of_weights = min(of_weights, element * trained.largest_layer)
    of_weights += size.expert_weights * (1 if needs_no_sum(work, policy) else 2) if work.settings.fp8 else 0
    if group := _group_size(work, policy):  # a group's gradient is added up in fp32
        of_weights = element * size.largest_core + 4 * group
    in_layer: float = (
        micro_tokens * ((peak if recomputed or not policy.uncheckpointed_layers else beside_saved) + mask) + of_weights
    )
    in_layer += micro_tokens * element * size.adapted_width // 4  # an adapter's result, before it is added
    in_layer += _EXPERTS_BYTES if size.expert_weights and work.has_gpu else 0
    if policy.slice_tokens:
        # A row's keys and values, their gradient from one slice and its fp32 sum, and the rotary tables.
        spanning = work.seq_len * (2 * size.key_width * (2 * element + 4) + 256 * element)
        in_layer = (
            policy.slice_tokens * ((peak if size.measured else 1.6 * saved) + 8 * size.attention_width)
            + spanning
            + of_weights
        )
    logit_bytes = 2 * element if work.compiled else 2 * element + 8
    in_head = policy.loss_slice * size.vocabulary * logit_bytes + 2 * micro_tokens * hidden
    if not (size.direct_head and work.has_gpu):  # summed directly, the head's gradient takes no room
        in_head += element * head
    elif not size.head:
        in_head += min(element * head, _TIED_HEAD_BYTES)
    in_embedding = element * trained.embedding  # its gradient, if that is dense
    working = max(in_layer, in_head, in_embedding, _tower_block_bytes(work, policy))
    if work.layout.whole_tensors:  # about five fp32 temporaries
        working = max(working, 20 * min(WHOLE_TENSOR_BLOCK, trained.streamed(0)[1]))
    # The allocator's rounding spares the resident state, which lies in a few large blocks.
    standing = _buffer_bytes(work, policy) + carried + held
    tensors = 1.04 * (standing + working)
    # Half of that allowance is for temporaries. Where little else is held, those of the final norm outgrow it.
    tensors = max(tensors, 1.02 * (standing + in_head) + policy.loss_slice * size.hidden * _FINAL_NORM_BYTES)
    loading = 4 * _as_streamed(work, policy).streamed(0)[1]  # it takes a unit in fp32, even a frozen one
    tensors = max(tensors, loading)
    workspaces = WORKSPACE_BYTES if work.has_gpu else 0
    return int(resident_bytes(work, policy.resident_units) + tensors + workspaces + work.settings.reserved_device_bytes)
