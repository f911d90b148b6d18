"""What the baselines take for a step, and each system for its host state.

The baselines' figures are fitted to the reference workload at batches 16 and 96, on a host with the default `Rates`.
Reflow's offloading is fitted to 7B too. Those of `zero3_tuned` and `fsdp` come from runs that recomputed every layer.
"""

from typing import NamedTuple

from megatrain.baselines.sizing import HOST_BYTES
from megatrain.model.decoder import Decoder
from megatrain.planning.memory import process_bytes
from megatrain.planning.timing import Rates, forward_flops
from megatrain.settings import Settings


class Peer(NamedTuple):
    seconds: float | None = None  # for a parameter in each step, whatever the batch; None if never measured
    flops: float | None = None  # operations a second, including the recomputed ones
    split_seconds: float = 0  # for a parameter in each further micro-batch, where `flops` does not include that

    def step_seconds(
        self, decoder: Decoder, settings: Settings, rates: Rates, uncheckpointed_layers: int, micro_batches: int = 1
    ) -> tuple[float, float]:
        """The seconds of a step's arithmetic, and those of offloading all state."""
        assert self.seconds and self.flops
        size, usual = decoder.size(), Rates()
        passes = 4 - uncheckpointed_layers / len(size.layers)  # backward counts as two
        token_flops = passes * forward_flops(size, settings.seq_len) + 6 * size.hidden * size.vocabulary
        arithmetic = settings.full_rows * settings.seq_len * token_flops / self.flops * usual.flops / rates.flops
        slowdown = (usual.updates / rates.updates) ** 0.5  # fitted: hosts differ less for the peers than for the engine
        each = self.seconds + (micro_batches - 1) * self.split_seconds
        return arithmetic, each * decoder.parameters * slowdown


PEERS = {
    "zero3": Peer(0.37e-9, 492e12),
    "zero3_tuned": Peer(0.53e-9, 690e12),
    "reflow": Peer(0.32e-9, 679e12, 0.037e-9),
    "fsdp": Peer(0.48e-9, 345e12),
    "fsdp_tuned": Peer(),
    "infinity": Peer(),
    "native": Peer(),
    "native_tuned": Peer(),
}
_ENGINE_BYTES = {"megatrain host": 14, "megatrain host, weights=bf16": 12}


def host_gb(parameters: int) -> dict[str, float]:
    """By system, with all state offloaded, for those whose host memory has been measured."""
    each = _ENGINE_BYTES | {name: HOST_BYTES[name.removesuffix("_tuned")] for name in PEERS if PEERS[name].seconds}
    return {system: (process_bytes(has_gpu=True) + size * parameters) / 1e9 for system, size in each.items()}
