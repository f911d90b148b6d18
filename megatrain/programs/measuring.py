"""Measures the memory of a model's layers on the compute device, for families that the plan has no formula for."""

from collections.abc import Callable
from typing import Any, NamedTuple
from weakref import WeakKeyDictionary

import torch
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

from megatrain.batch import Batch, pack, split
from megatrain.model.decoder import Decoder
from megatrain.model.routers import RouterLoss
from megatrain.model.size import Measured
from megatrain.programs.micro_batches import InFlight
from megatrain.programs.passes import Passes
from megatrain.runtime.compiling import Kernels
from megatrain.runtime.gradients import ignore
from megatrain.runtime.routes import Bound


class Trial(NamedTuple):
    """One micro-batch through one layer of each kind. With the plan's shape, training reuses its compiled graphs."""

    decoder: Decoder
    kernels: Kernels
    router_loss: RouterLoss | None
    device: torch.device
    packed: bool
    saves: bool  # whether to measure an uncheckpointed layer too. If not, one is taken to need the peak

    def measure(self, rows: int, length: int) -> Measured:
        decoder, structure, device = self.decoder, self.decoder.structure, self.device
        batch = Batch([[1] * length] * rows)
        limits: dict[str, Any] = {"most_rows": rows, "most_tokens": rows * length}
        [part] = pack(batch, **limits) if self.packed else split(batch, **limits, seq_len=length, align=1)
        micro = InFlight.start(0, part, device, length)
        passes = Passes(decoder, self.kernels, (0, 0), None, self.router_loss)
        found = []
        try:
            for entry in decoder.embedding.entries:
                entry.fill(torch.ones((), dtype=decoder.dtype, device=device))
            passes.embed(micro, Bound(-1, [], ignore))
            hidden = torch.randn_like(micro.inputs.pop(0))
            for layer, unit in enumerate(decoder.layers):
                is_new, writes = structure.kinds[layer] == layer, structure.wiring.written.get(layer)
                if is_new or writes:
                    weights = torch.empty(unit.size, dtype=decoder.dtype, device=device).normal_(0, 0.02)
                    bound = Bound(layer, unit.bind_for_training(weights), ignore)
                    if writes:  # for later layers to read
                        micro.inputs = {layer: hidden}
                        passes.forward(micro, bound)
                    if is_new:
                        found.append(
                            self._measure_layer(passes, micro, bound, hidden, weights[: unit.trained_size].nbytes)
                        )
                    unit.unbind()
                    del weights, bound
        finally:
            for unit in decoder.units:
                unit.unbind()
        saved, peak = (max(column) / (rows * length) for column in zip(*found, strict=True))
        return Measured(saved, peak, length)

    def _measure_layer(
        self, passes: Passes, micro: InFlight, bound: Bound, hidden: torch.Tensor, gradient_bytes: int
    ) -> tuple[int, int]:
        """The peak leaves out the parameters' gradients, which do not grow with the tokens."""

        gradient = hidden.clone()

        def run(one_pass: Callable[[InFlight, Bound], None]) -> None:
            micro.inputs, micro.gradient = {bound.layer: hidden}, gradient
            one_pass(micro, bound)

        for _ in range(2 if self.device.type == "cuda" else 1):  # at first, kernels take memory to tune themselves
            saved = 0
            if self.saves:
                saved, _ = _allocated(self.device, lambda: run(passes.forward_saving))
                passes.backward_from_saved(micro, bound)
            _, peak = _allocated(self.device, lambda: run(passes.backward))
        peak = max(saved, peak - gradient_bytes)
        return saved or peak, peak


def _allocated(device: torch.device, work: Callable[[], None]) -> tuple[int, int]:
    """The bytes that `work` leaves allocated, and the most that it had at once."""
    if device.type == "cuda":
        torch.cuda.reset_peak_memory_stats(device)
        before = torch.cuda.memory_allocated(device)
        work()
        return torch.cuda.memory_allocated(device) - before, torch.cuda.max_memory_allocated(device) - before
    with _Counting() as counting:
        work()
    return sum(counting.live.values()), counting.peak


class _Counting(TorchDispatchMode):
    """Follows the memory of the tensors that operators make, since the CPU's allocator keeps no count."""

    def __init__(self) -> None:
        super().__init__()
        self.live: WeakKeyDictionary[torch.UntypedStorage, int] = WeakKeyDictionary()
        self.peak = 0

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result = func(*args, **kwargs)
        if made := _storages(result) - _storages((args, kwargs)):
            self.live.update({storage: storage.nbytes() for storage in made})
            self.peak = max(self.peak, sum(self.live.values()))
        return result


def _storages(values: Any) -> set[torch.UntypedStorage]:
    tensors = (value for value in tree_leaves(values) if isinstance(value, torch.Tensor))
    parts = ((tensor._indices(), tensor._values()) if tensor.is_sparse else (tensor,) for tensor in tensors)
    return {part.untyped_storage() for each in parts for part in each}
