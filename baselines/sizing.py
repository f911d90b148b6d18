"""Estimates a baseline's micro-batch and how little it need recompute. If memory runs out, the run starts again."""

import math
from dataclasses import replace
from typing import NamedTuple

from megatrain.baselines.plain import Setup
from megatrain.baselines.tuning import compiles
from megatrain.baselines.zero_config import BUCKET, PREFETCH
from megatrain.config.schema import SystemConfig
from megatrain.hardware.devices import free_resources
from megatrain.hardware.machine import Resources
from megatrain.model.decoder import Decoder
from megatrain.planning.memory import process_bytes
from megatrain.planning.search import even_share, largest

INFINITY_DISK_BYTES = 16  # for each parameter
ZERO_STATE_BYTES = 16  # a master weight, a gradient and two moments, which `offload_ratio` moves together
# Host memory for each parameter, with all state offloaded. `infinity` counts its weights, but not its buffers.
HOST_BYTES = {"zero3": 21.7, "reflow": 15.7, "fsdp": 20.8, "infinity": 2, "native": 0}

_CPU_TOKENS = 4096  # more at once is no faster on a CPU
_WORKSPACE_BYTES = 2e9
# Each further micro-batch takes as long as recomputing every layer for this many tokens.
_NATIVE_SPLIT_TOKENS = 4096  # it casts the weights and adds the gradients
_NATIVE_LIGER_SPLIT_TOKENS = 12288  # and Liger's loss adds to the head's fp32 gradient for each of dozens of chunks
_ADAPTER_SPLIT_TOKENS = 1024  # with a frozen base, only launching the kernels is left. This one is assumed
_REFLOW_SPLIT_TOKENS = 12288  # it sends the gradients to the host
_REFLOW_SLACK_BYTES = 5.5e9  # its allocator reserves this beyond the estimate, with several micro-batches
_USUAL_SHARE = 0.85  # with uneven rows, a usual step has this share of the largest step's tokens
_BACKWARD_SHARE = 0.64  # a layer's backward pass needs this share of its saved activations on top of them
_INPUTS_IN_FLIGHT = 3  # how many of the layer inputs that DeepSpeed offloads are on the GPU at once
_TILE_TOKENS = 32768


def size_baseline(setup: Setup, decoder: Decoder, system: SystemConfig, free: Resources | None = None) -> "Sizing":
    """`free` describes the machine, if it is not this one."""
    free = free or free_resources(setup.device)
    if free.is_unified:  # the GPU gets what the host's state leaves of their one memory
        sharing = max(free.ranks, len(setup.ranks.neighbours))
        whole_bytes = min(free.host_bytes, (setup.settings.host_gb or math.inf) * 1e9)
        left_bytes = (whole_bytes - host_bytes(decoder, system)) / sharing
        setup = replace(setup, gpu_bytes=max(1, int(min(setup.gpu_bytes or math.inf, left_bytes))))
    size = {"native": size_native, "fsdp": size_fsdp}.get(system.name.removesuffix("_tuned"), size_zero)
    return size(setup, decoder, system)


def host_bytes(decoder: Decoder, system: SystemConfig, weights_on_gpu: bool = False) -> float:
    moved = ZERO_STATE_BYTES * (1 - system.offload_ratio)
    moved += decoder.dtype.itemsize if moved and weights_on_gpu else 0
    return process_bytes(has_gpu=True) + (HOST_BYTES[system.name.removesuffix("_tuned")] - moved) * decoder.parameters


def free_gpu_bytes(setup: Setup) -> float:
    return min(_uncapped_gpu_bytes(setup), (setup.settings.gpu_gb or float("inf")) * 1e9) - _WORKSPACE_BYTES


def _uncapped_gpu_bytes(setup: Setup) -> float:
    return setup.gpu_bytes or free_resources(setup.device).gpu_bytes or 0


class _Token(NamedTuple):
    """The bytes of activations that one token takes."""

    layer: float  # what a layer saves if it is not recomputed
    logits: float
    input: float  # one layer's input
    depth: int

    @classmethod
    def of(cls, setup: Setup, decoder: Decoder, system: SystemConfig, residual_bytes: int) -> "_Token":
        size = decoder.size()
        # Liger's layers save about as much as compiled ones.
        layer = size.saved_bytes(setup.dtype.itemsize, setup.settings.seq_len, system.liger or compiles(system))
        # The stock loss holds three fp32 values a logit at once. Liger's holds a chunk about the hidden state's size.
        logits = 8 * size.hidden if system.liger else 12 * size.vocabulary
        return cls(layer, logits, residual_bytes * size.hidden, len(size.layers))

    def peak(self, uncheckpointed: int = 0) -> float:
        """The most that a backward pass holds at once."""
        inputs = (self.depth - uncheckpointed + 2) * self.input
        if not uncheckpointed:
            return inputs + max(self.layer, self.logits)
        return inputs + uncheckpointed * self.layer + max(_BACKWARD_SHARE * self.layer, self.logits)


def micro_batch_size(setup: Setup, spare_bytes: float, bytes_per_token: float) -> int:
    settings = setup.settings
    if settings.micro_batch_size:
        return min(settings.micro_batch_size, settings.batch_size)
    tokens = spare_bytes / bytes_per_token if setup.has_gpu else _CPU_TOKENS
    most = min(int(tokens // settings.seq_len), setup.micro_batch_limit or settings.full_rows, settings.full_rows)
    return even_share(settings.full_rows, max(1, most))


class Sizing(NamedTuple):
    rows: int  # in a micro-batch
    most_rows: int  # the most that would fit if every layer were recomputed
    gpu_bytes: float
    uncheckpointed_layers: int = 0
    sums_on_gpu: bool = False  # whether FSDP sums its micro-batches' gradients on the GPU
    weights_on_gpu: bool = False  # only ZeRO uses this field and the next two
    offloads_inputs: bool = False
    tile_tokens: int = 0  # how many tokens go through an MLP at once; 0 means all


def size_zero(setup: Setup, decoder: Decoder, system: SystemConfig) -> Sizing:
    widest = max(entry.placeholder.numel() for unit in decoder.units for entry in unit.entries)
    element = setup.dtype.itemsize
    # The bucket, the largest parameter's gradient, and the state that stays here.
    fixed_bytes: float = element * (BUCKET + 2 * widest)
    fixed_bytes += ZERO_STATE_BYTES * (1 - system.offload_ratio) * decoder.parameters / setup.ranks.count
    token = _Token.of(setup, decoder, system, element)
    weight_bytes = element * decoder.parameters
    if system.name == "reflow":
        sizing = _fastest(setup, fixed_bytes + weight_bytes, token, _REFLOW_SPLIT_TOKENS, _REFLOW_SLACK_BYTES)
        return sizing._replace(weights_on_gpu=True)
    with_weights = _sized(setup, fixed_bytes + weight_bytes, token)
    # DeepSpeed copies masters on the GPU to weights on the host so slowly that keeping state there does not pay.
    has_room = not setup.has_gpu or with_weights.most_rows > 0
    if system.offload_ratio < 1 and has_room:
        return with_weights._replace(weights_on_gpu=True)
    # Only offloaded weights are fetched as copies. One rank uses those on the GPU in place.
    fixed_bytes += element * (PREFETCH + widest)
    sizing = _sized(setup, fixed_bytes, token, recomputes_all=system.name == "zero3")
    is_too_long = sizing.most_rows < 1 if setup.has_gpu else setup.settings.seq_len > _CPU_TOKENS
    return (
        _for_long_rows(setup, decoder, fixed_bytes, token) if is_too_long and system.name == "zero3_tuned" else sizing
    )


def _for_long_rows(setup: Setup, decoder: Decoder, fixed_bytes: float, token: _Token) -> Sizing:
    """Offloading the inputs hides behind the arithmetic. Tiles compute each MLP once more, so they come last."""
    token = token._replace(depth=_INPUTS_IN_FLIGHT)
    sizing = _sized(setup, fixed_bytes, token, recomputes_all=True)._replace(offloads_inputs=True)
    can_tile = decoder.abilities.plain_layers and all(hasattr(layer, "mlp") for layer in decoder.templates)
    if (setup.has_gpu and sizing.most_rows > 0) or not can_tile or setup.ranks.count > 1:  # ranks would differ in tiles
        return sizing
    size = decoder.size()
    in_mlp = 3 * setup.dtype.itemsize * (size.derived_width - 2 * size.hidden)
    tiled = _sized(setup, fixed_bytes, token._replace(layer=token.layer - in_mlp), recomputes_all=True)
    return tiled._replace(offloads_inputs=True, tile_tokens=_TILE_TOKENS if setup.has_gpu else _CPU_TOKENS // 2)


def size_fsdp(setup: Setup, decoder: Decoder, system: SystemConfig) -> Sizing:
    size = decoder.size()
    # The root's weights, and its gradient in two precisions; the same for two layers.
    fixed_bytes = 8 * (size.embedding + (size.head or 0) + 2 * max(size.layers))
    token = _Token.of(setup, decoder, system, setup.dtype.itemsize)
    sizing = _sized(setup, fixed_bytes, token)
    # Sending every micro-batch's gradient to the CPU and adding it there is several times slower.
    has_room = not setup.has_gpu or 4 * decoder.parameters < (free_gpu_bytes(setup) - fixed_bytes) / 2
    if sizing.rows < setup.settings.full_rows and has_room:
        return _sized(setup, fixed_bytes + 4 * sum(size.layers), token)._replace(sums_on_gpu=True)
    return sizing


def size_native(setup: Setup, decoder: Decoder, system: SystemConfig) -> Sizing:
    trained, element = decoder.trained_parameters, setup.dtype.itemsize
    fixed_bytes = 18 * trained  # weights, gradients and two moments in fp32, and autocast's weights
    fixed_bytes += element * (decoder.parameters - trained)
    token = _Token.of(setup, decoder, system, residual_bytes=element if decoder.adapted else 4)
    if not setup.has_gpu:
        return _sized(setup, fixed_bytes, token)._replace(uncheckpointed_layers=token.depth)
    split_tokens = _NATIVE_LIGER_SPLIT_TOKENS if system.liger else _NATIVE_SPLIT_TOKENS
    return _fastest(setup, fixed_bytes, token, _ADAPTER_SPLIT_TOKENS if decoder.adapted else split_tokens)


def _fastest(setup: Setup, fixed_bytes: float, token: _Token, split_tokens: int, slack_bytes: float = 0) -> Sizing:
    """For a system that moves no weights, smaller micro-batches can cost less than the recomputing that they save."""
    setup = replace(setup, gpu_bytes=_uncapped_gpu_bytes(setup))  # or each option would ask the GPU again
    settings = setup.settings
    rows = settings.full_rows
    is_uneven = rows < replace(settings, batch_tokens=None).full_rows
    tokens = rows * settings.seq_len * (_USUAL_SHARE if is_uneven else 1)

    def extra_tokens(sizing: Sizing) -> float:
        recomputed = 1 - sizing.uncheckpointed_layers / token.depth
        return math.ceil(rows / sizing.rows) * split_tokens + recomputed * tokens

    limits = range(_sized(setup, fixed_bytes, token).rows, 0, -1)
    setups = (replace(setup, micro_batch_limit=limit) for limit in limits)
    return min((_sized(each, fixed_bytes, token, slack_bytes=slack_bytes) for each in setups), key=extra_tokens)


def _sized(
    setup: Setup, fixed_bytes: float, token: _Token, recomputes_all: bool = False, slack_bytes: float = 0
) -> Sizing:
    """The largest micro-batch first. What memory it leaves goes to layers that are not recomputed."""
    spare_bytes, seq_len = free_gpu_bytes(setup) - fixed_bytes, setup.settings.seq_len
    rows = micro_batch_size(setup, spare_bytes, token.peak())
    most = token.depth if setup.uncheckpointed_limit is None else setup.uncheckpointed_limit
    room_bytes = spare_bytes - slack_bytes if rows < setup.settings.full_rows else spare_bytes
    layers = largest(0 if recomputes_all else most, lambda count: rows * seq_len * token.peak(count) <= room_bytes)
    gpu_bytes = _WORKSPACE_BYTES + fixed_bytes + rows * seq_len * token.peak(layers)
    return Sizing(rows, int(spare_bytes // (seq_len * token.peak())), gpu_bytes, layers)
