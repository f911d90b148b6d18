"""The weights that adapters start from, and the model that they make with their base."""

from collections.abc import Iterable, Iterator

import torch
from torch import Tensor

from megatrain.model.adapters import StoredAdapter
from megatrain.model.adapting import Adapted
from megatrain.model.seeds import seed_at
from megatrain.model.units import Entry


def start_adapters(adapted: Adapted, views: dict[Entry, Tensor], seed: int, stored: StoredAdapter | None) -> None:
    """Fill the adapters among one unit's zeroed `views`. The base's must be filled already.

    A new adapter starts as in PEFT: A is uniform within one over the root of its inputs, and B is zero.
    """
    for number, low_rank in enumerate(adapted.low_ranks):
        if low_rank.base not in views:
            continue
        if stored:
            for entry in (low_rank.down, low_rank.up):
                views[entry].copy_(stored.read(entry.names[0]))
        else:  # on the CPU, so that every device gets the same start
            shape, generator = low_rank.down.placeholder.shape, torch.Generator().manual_seed(seed_at(seed, -1, number))
            views[low_rank.down].copy_((2 * torch.rand(shape, generator=generator) - 1) / shape[1] ** 0.5)
    for entry in adapted.whole:
        if stored and entry in views and entry.names[0] in stored.shapes:
            views[entry].copy_(stored.read(entry.names[0]))
    for rows in adapted.token_rows:
        if rows.base in views:
            views[rows.entry].copy_(views[rows.base][rows.tokens])
            if stored and rows.stored:
                views[rows.entry][: rows.stored].copy_(stored.read(rows.entry.names[0]))


def merged(adapted: Adapted, weights: Iterable[tuple[str, Tensor]]) -> Iterator[tuple[str, Tensor]]:
    """The base's weights with the adapters added. An adapter must come before its base, as it does in a unit."""
    low_ranks = {each.base.names[0]: each for each in adapted.low_ranks}
    token_rows = {each.base.names[0]: each for each in adapted.token_rows}
    of_adapters = {entry.names[0] for entry in adapted.entries}
    waiting: dict[str, Tensor] = {}
    for name, tensor in weights:
        if name in of_adapters:
            waiting[name] = tensor
            continue
        if low_rank := low_ranks.get(name):
            tensor = low_rank.merge(tensor, waiting.pop(low_rank.down.names[0]), waiting.pop(low_rank.up.names[0]))
        elif rows := token_rows.get(name):
            tokens = torch.tensor(rows.tokens, device=tensor.device)
            tensor = tensor.index_copy(0, tokens, waiting.pop(rows.entry.names[0]).to(tensor))
        yield name, tensor
        del tensor  # before the next is made
