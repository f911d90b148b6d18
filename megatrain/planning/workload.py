"""What is to be planned, for one rank: a model, a batch, and the settings that hold whatever the policy."""

from collections import Counter
from dataclasses import dataclass
from functools import cached_property

from megatrain.model.size import ModelSize
from megatrain.settings import Settings
from megatrain.state.layout import ITEM_BYTES, Layout

_LARGE_LAYER = 2_000_000  # parameters; below this, launching kernels takes longer than running them


def compute_dtype(chosen: str | None, has_gpu: bool) -> str:
    return chosen or ("bf16" if has_gpu else "fp32")


@dataclass(frozen=True)
class Workload:
    size: ModelSize
    settings: Settings
    layout: Layout
    has_gpu: bool
    ranks_on_host: int = 1

    @cached_property
    def ranks(self) -> int:
        return self.settings.ranks or 1

    def without_slot(self, resident_units: int) -> int:
        """How many units need no slot. A rank has only a part of a resident unit, and gathers the rest in one."""
        return 0 if self.settings.ranks else resident_units

    @cached_property
    def batch_size(self) -> int:
        return self.settings.full_rows

    @cached_property
    def seq_len(self) -> int:
        return self.settings.seq_len

    @cached_property
    def sizes(self) -> tuple[ModelSize, ModelSize]:
        """Of the weights, and of those among them that train."""
        return self.size, self.size.trained

    @cached_property
    def element_bytes(self) -> int:
        return ITEM_BYTES[self.layout.dtype]

    @cached_property
    def compiled(self) -> bool:
        return self._is_large and not self.size.loops if self.settings.compile is None else self.settings.compile

    @cached_property
    def shares_update(self) -> bool:
        """Whether the GPU updates a share of the host's state."""
        if self.layout.whole_tensors:  # it does all of the update
            return False
        is_worth_it = self._is_large and not self.settings.has_adapters  # the CPU updates those in no time
        return is_worth_it if self.settings.share_update is None else self.settings.share_update

    @cached_property
    def folded_away(self) -> int:
        """Elements that share another layer's host state."""
        fold = self.settings.fold
        return sum(size * max(0, count - (fold or count)) for size, count in Counter(self.size.layers).items())

    @property
    def _is_large(self) -> bool:
        return self.has_gpu and self.size.largest_layer >= _LARGE_LAYER
