"""A unit is one layer, the embedding or the head, with its parameters laid out in one flat array."""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field
from typing import NamedTuple

import torch
from torch import Tensor, nn

PARAMETER_ALIGNMENT = 128  # elements; the fast GPU kernels want aligned addresses
UNIT_ALIGNMENT = 1024  # elements; lets a norm be summed in long rows
SHARD_ALIGNMENT = 2048  # elements; in bf16 they fill a block on disk


@dataclass(eq=False)
class Entry:
    """One parameter. A tied one has several names, each an attribute of some module."""

    placeholder: nn.Parameter  # on the meta device; the modules hold it while no weights are bound
    names: list[str] = field(default_factory=list)
    owners: list[tuple[nn.Module, str]] = field(default_factory=list)
    idle: bool = False  # no gradient reaches it, so PyTorch's optimizers would leave it alone
    frozen: bool = False
    adapts: "Entry | None" = None  # the frozen parameter that this one is an adapter of

    @property
    def decays(self) -> bool:
        module, attribute = self.owners[0]
        is_norm = "Norm" in type(module).__name__ and not isinstance(module, nn.Embedding | nn.Linear)
        return self.placeholder.ndim > 1 and not (attribute.endswith("bias") or is_norm or self.idle)

    @property
    def is_grouped(self) -> bool:
        """Whether this is a stack of experts that our grouped products compute."""
        return self.placeholder.ndim == 3 and hasattr(self.owners[0][0], "has_gate")

    def dtype_under(self, dtype: torch.dtype) -> torch.dtype:
        """The parameter's type in a model of `dtype`. transformers keeps some, such as many routers, in fp32."""
        return torch.float32 if self.placeholder.dtype == torch.float32 else dtype

    def saved_dtype(self, dtype: torch.dtype) -> torch.dtype:
        """The type that an export takes it in. An adapter's masters are not rounded."""
        return torch.float32 if self.adapts else self.dtype_under(dtype)

    def assign(self, parameter: nn.Parameter) -> None:
        for module, attribute in self.owners:
            module._parameters[attribute] = parameter

    def fill(self, value: Tensor) -> nn.Parameter:
        """Expand one number to the parameter's shape, which takes no memory, and bind that."""
        parameter = nn.Parameter(value.to(self.dtype_under(value.dtype)).expand(self.placeholder.shape))
        self.assign(parameter)
        return parameter


def list_entries(model: nn.Module) -> list[Entry]:
    entries: dict[nn.Parameter, Entry] = {}
    for name, parameter in model.named_parameters(remove_duplicate=False):
        path, _, attribute = name.rpartition(".")
        entry = entries.setdefault(parameter, Entry(parameter))
        entry.names.append(name)
        entry.owners.append((model.get_submodule(path), attribute))
    return list(entries.values())


class Table(NamedTuple):
    """A matrix at the start of a unit, under weight decay, of which a pass reads only its tokens' rows."""

    rows: int
    width: int


class Unit:
    """The layout of a unit: parameters under weight decay, then the others that train, then frozen ones.

    The weights span all of it. The gradient and the optimizer's state end at `trained_size`.
    The trained and the frozen stretch each divide evenly among the `ranks`.
    Its `stacks` of experts lie at the two ends without padding, so that all the rest is one stretch, the `core`.
    """

    def __init__(self, name: str, entries: list[Entry], ranks: int | None = None) -> None:
        self.name = name
        self._alignment = SHARD_ALIGNMENT * ranks if ranks else UNIT_ALIGNMENT
        grouped = (entry for entry in entries if entry.is_grouped and entry.decays)
        self.stacks = [entry for entry in grouped if entry.placeholder.numel() % PARAMETER_ALIGNMENT == 0]
        trained = (entry for entry in entries if not entry.frozen)
        self.trained = sorted(trained, key=lambda entry: (entry not in self.stacks, not entry.decays))
        frozen = sorted((entry for entry in entries if entry.frozen), key=lambda entry: entry in self.stacks)
        self.entries = [*self.trained, *frozen]
        self.table: Table | None = None
        self.offsets: list[int] = []
        self.decayed_size = 0
        self.trained_size = self._lay_out(self.trained, 0)
        self.size = self._lay_out(frozen, self.trained_size)
        placed = list(zip(self.entries, self.offsets, strict=True))
        self._in_fp32 = [(entry, offset) for entry, offset in placed if entry.placeholder.dtype == torch.float32]
        start = sum(stack.placeholder.numel() for stack in self.stacks if not stack.frozen)
        stop = min((offset for entry, offset in placed if entry.frozen and entry in self.stacks), default=self.size)
        self.core = range(start, stop)

    def _lay_out(self, entries: list[Entry], end: int) -> int:
        for entry in entries:
            self.offsets.append(end)
            end = _round_up(end + entry.placeholder.numel(), PARAMETER_ALIGNMENT)
            if entry.decays and not entry.frozen:
                self.decayed_size = end
        return _round_up(end, self._alignment)

    def views(self, flat: Tensor) -> list[Tensor]:
        """Each parameter's view of the array. An array of `trained_size` has views only for those that train."""
        return list(self.views_from(0, flat).values())

    def views_from(self, start: int, flat: Tensor) -> dict[Entry, Tensor]:
        """The same for the parameters within an array that begins at `start`."""
        return {
            entry: flat[offset - start : offset - start + entry.placeholder.numel()].view(entry.placeholder.shape)
            for entry, offset in zip(self.entries, self.offsets, strict=True)
            if start <= offset <= start + len(flat) - entry.placeholder.numel()
            and (not entry.frozen or start + len(flat) > self.trained_size)
        }

    def named_views(self, flat: Tensor) -> Iterator[tuple[str, Tensor]]:
        return zip((entry.names[0] for entry in self.entries), self.views(flat), strict=True)

    def wider_than(self, dtype: torch.dtype) -> list[tuple[Entry, int]]:
        """The parameters that stay in fp32 in a model of that type, each with its offset."""
        return [(entry, offset) for entry, offset in self._in_fp32 if dtype != torch.float32]

    def bind(self, flat: Tensor, given: Mapping[Entry, Tensor] | None = None, start: int = 0) -> list[nn.Parameter]:
        """Point the unit's modules at `flat`, which begins at `start`, and return the parameters that they now hold.

        Those that are `given` take that value instead. Any other that stays in fp32 gets a widened copy of its part.
        """
        values = {**self.views_from(start, flat), **(given or {})}
        for entry, _ in self.wider_than(flat.dtype):
            values[entry] = values[entry].float()
        # `.data` drops the slot's version counter. A saved graph outlives several uploads into its slot, and
        # autograd would refuse it although the same weights are back by then.
        parameters = [nn.Parameter(values[entry].data) for entry in self.entries]
        for entry, parameter in zip(self.entries, parameters, strict=True):
            entry.assign(parameter)
        return parameters

    def bind_for_training(
        self, flat: Tensor, given: Mapping[Entry, Tensor] | None = None, start: int = 0
    ) -> list[nn.Parameter]:
        """As `bind`, but only the parameters that train get a gradient and are returned."""
        parameters = self.bind(flat, given, start)
        for parameter in parameters[len(self.trained) :]:
            parameter.requires_grad_(False)
        return parameters[: len(self.trained)]

    def unbind(self) -> None:
        for entry in self.entries:
            entry.assign(entry.placeholder)

    def poison(self, dtype: torch.dtype, device: torch.device) -> None:
        """Bind NaN, for a pass that runs this unit's modules but must not depend on their result."""
        nan = torch.full((), torch.nan, dtype=dtype, device=device)
        for entry in self.entries:
            entry.fill(nan)


def _round_up(size: int, multiple: int) -> int:
    return -(-size // multiple) * multiple
