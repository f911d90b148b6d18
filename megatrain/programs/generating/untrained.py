"""A model that only generates. It has its weights in host memory, and no gradients or optimizer state."""

from collections.abc import Iterable, Sequence

import torch
from transformers import PreTrainedConfig

from megatrain.errors import DoesNotFit
from megatrain.hardware.devices import DTYPES, check_gpu, choose_device, free_resources, on_device
from megatrain.hardware.ranks import ALONE
from megatrain.model import counting
from megatrain.model.adapters import StoredAdapter
from megatrain.model.adapting import check_source
from megatrain.model.decoder import Decoder
from megatrain.model.towers import SIGHTS
from megatrain.model.weights import open_weights
from megatrain.planning.memory import WORKSPACE_BYTES, process_bytes
from megatrain.planning.search import memory_budgets
from megatrain.planning.workload import compute_dtype
from megatrain.programs.generating.generator import Generator
from megatrain.programs.generating.request import Progress, checked_request
from megatrain.runtime.preparing import prepare
from megatrain.runtime.runtime import Runtime
from megatrain.settings import Settings
from megatrain.system import Reply


class Untrained:
    """Making one reads no weights. Of the settings, it takes the device, type, adapter, slots and budgets."""

    def __init__(self, model: PreTrainedConfig, settings: Settings) -> None:
        self._settings = settings
        self.device = device = choose_device(settings.device)
        has_gpu = device.type == "cuda"
        self.dtype_name = compute_dtype(settings.dtype, has_gpu)
        dtype = DTYPES[self.dtype_name]
        check_gpu(device, dtype)
        adapters = StoredAdapter(settings.adapter).adapters() if settings.adapter else None
        self.decoder = Decoder(model, dtype, frozen=["*"], adapters=adapters)
        if adapters:  # it may also hold parts of a tower, which replies to text do not depend on
            has_tower = model.model_type in SIGHTS
            check_source(
                (Decoder(model, dtype, adapters=adapters, vision="all") if has_tower else self.decoder).adapted
            )
        host_bytes, device_bytes = memory_budgets(settings, free_resources(device))
        host_bytes -= process_bytes(has_gpu)
        needed_bytes = sum(unit.size for unit in self.decoder.units) * dtype.itemsize
        if needed_bytes > host_bytes:
            raise DoesNotFit(
                f"The weights need {needed_bytes / 1e9:,.3g} GB of host memory, and {max(0, host_bytes) / 1e9:,.3g} GB "
                "is free."
            )
        device_bytes -= WORKSPACE_BYTES if has_gpu else 0
        self._runtime = Runtime(device, dtype, ALONE, settings.weight_slots, host_bytes, device_bytes)

    def load(self, weights: str | None, compiled: bool = False) -> None:
        """From a folder or hub repository, or else at random."""
        decoder = self.decoder
        router_loss = prepare(decoder, False, False, self.device, ALONE)
        with on_device(self.device):
            model = self._runtime.add_weights_only(decoder, open_weights(decoder, weights, self._settings.seed))
        self._generator = Generator(self._runtime, model, counting.count(decoder), compiled, router_loss)

    def generate(
        self,
        prompts: Iterable[Sequence[int]],
        max_tokens: int | Sequence[int],
        temperature: float = 1,
        top_p: float = 1,
        samples: int = 1,
        stop_tokens: Iterable[int] = (),
        seed: int | None = None,
        *,
        progress: Progress | None = None,
    ) -> list[Reply]:
        """As `Engine.generate`."""
        request = checked_request(self.decoder, prompts, max_tokens, temperature, top_p, samples, stop_tokens, seed)
        return self._generator.generate(request, self._runtime.spare_bytes, progress)

    def close(self) -> None:
        self._runtime.close()


def rows_in_a_call(device: torch.device) -> int:
    """For a long list of prompts. Rows run out at the end of a call, so it should hold several times those that run."""
    return 4096 if device.type == "cuda" else 256
