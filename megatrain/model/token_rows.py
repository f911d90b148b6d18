"""Trains a few rows of a frozen embedding and head, as PEFT's `trainable_token_indices` does.

PEFT's own module copies the whole matrix in each pass, and computes all of its gradient. These hooks do neither.
"""

import copy
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional
from transformers import PreTrainedModel

from megatrain.errors import InputError, Unsupported
from megatrain.model.adapters import TOKEN_ROWS, Adapters, spelled_as
from megatrain.model.units import Entry


@dataclass(frozen=True)
class TokenRows:
    """`entry` takes the place of the rows `tokens` of `base`, in the embedding, the head, or both if they are tied."""

    name: str  # of the module
    base: Entry
    entry: Entry
    tokens: list[int]
    stored: int  # this many first ones come from the adapter that training goes on from


def train_rows(
    model: PreTrainedModel, entries: list[Entry], paths: dict[nn.Module, str], adapters: Adapters, new_rows: list[int]
) -> list[TokenRows]:
    embedding, head = model.get_input_embeddings(), model.get_output_embeddings()
    found = []
    for base in entries:
        modules = [module for module in (embedding, head) if (module, "weight") in base.owners]
        stored = adapters.token_rows.get(spelled_as(paths[modules[0]], adapters.token_rows), []) if modules else []
        if not modules or not (tokens := list(dict.fromkeys([*stored, *new_rows]))):
            continue
        rows, width = base.placeholder.shape
        if not 0 <= min(tokens) <= max(tokens) < rows:
            raise InputError(
                f"The adapter {adapters.source} trains the token {max(tokens):,}, but this model has {rows:,} tokens."
            )
        name = paths[modules[0]]
        entry = Entry(nn.Parameter(base.placeholder.new_empty((len(tokens), width))), [name + TOKEN_ROWS], adapts=base)
        for module in modules:
            _hook(module, entry, tokens, rows)
        found.append(TokenRows(name, base, entry, tokens, len(stored)))
    return found


def _hook(module: nn.Module, entry: Entry, tokens: list[int], rows: int) -> None:
    if not isinstance(module, nn.Embedding | nn.Linear):
        raise Unsupported(f"Single tokens cannot train in a {type(module).__name__}. Train without adapters.")
    module.register_parameter("trained_rows", entry.placeholder)
    entry.owners.append((module, "trained_rows"))
    if isinstance(module, nn.Embedding):
        places = torch.full((rows,), -1)
        places[tokens] = torch.arange(len(tokens))
        module.register_buffer("places_of_tokens", places, persistent=False)
        module.register_forward_hook(_look_up)
    else:
        module.register_buffer("trained_tokens", torch.tensor(tokens), persistent=False)
        module.register_forward_hook(_score)


def _look_up(embedding: Any, inputs: tuple[Tensor, ...], output: Tensor) -> Tensor:
    places = embedding.places_of_tokens[inputs[0]]
    # The module's own forward may scale or normalize, so it runs again with the trained rows as its table.
    small = copy.copy(embedding)
    vars(small).update(_parameters={"weight": embedding.trained_rows}, padding_idx=None)
    rows = type(embedding).forward(small, places.clamp(min=0)).to(output.dtype)
    return torch.where(places[..., None] >= 0, rows, output)


def _score(head: Any, inputs: tuple[Tensor, ...], logits: Tensor) -> Tensor:
    """Adding the difference in place needs no second tensor of the logits' size, forward or backward."""
    change = head.trained_rows - head.weight[head.trained_tokens]
    return logits.index_add_(-1, head.trained_tokens, functional.linear(inputs[0], change).to(logits.dtype))
