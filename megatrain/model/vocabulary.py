"""Gives new tokens their rows in the embedding and the head.

The model's configuration carries them, so they reach the engine, the baselines, a checkpoint and an export alike.
"""

from dataclasses import replace
from functools import partial
from typing import NamedTuple

import torch
from torch import Tensor, nn
from transformers import PreTrainedConfig, PreTrainedModel

from megatrain.model.tensor_files import Stored

_FIELD = "megatrain_new_tokens"  # of the text configuration
# The distance to the nearest row, over its own length. SmolLM2-135M's marks have 0.02, and after chat tuning 0.12.
_TWIN_DISTANCE = 0.03
_SIZES = ("vocab_size", "vocab_size_per_layer_input")


class NewToken(NamedTuple):
    text: str
    row: int
    like: list[int]  # it starts as the mean of these tokens' rows
    is_known: bool = False  # the tokenizer had it, so it keeps its row unless that was never trained


def add_tokens(config: PreTrainedConfig, tokens: list[NewToken]) -> None:
    """Spare rows are used first. A size that suits fast matrix products grows to one that does too."""
    text = config.get_text_config()
    stored_rows = text.vocab_size
    setattr(text, _FIELD, {"stored_rows": stored_rows, "tokens": [list(token) for token in tokens]})
    if (needed := 1 + max(token.row for token in tokens)) > stored_rows:
        for key in _SIZES:
            if getattr(text, key, None) == stored_rows:
                setattr(text, key, needed if stored_rows % 8 else -(-needed // 64) * 64)


def new_tokens(config: PreTrainedConfig) -> list[NewToken]:
    return [NewToken(*fields) for fields in getattr(config.get_text_config(), _FIELD, {}).get("tokens", [])]


def new_rows(config: PreTrainedConfig) -> list[int]:
    """The rows of the embedding and the head that must train, even where the others are frozen."""
    return sorted(token.row for token in new_tokens(config))


def forget_new_tokens(config: PreTrainedConfig) -> None:
    """For weights that have their trained rows already. The size stays."""
    vars(config.get_text_config()).pop(_FIELD, None)


def with_new_rows(model: PreTrainedModel, tensors: dict[str, Stored]) -> dict[str, Stored]:
    """The source's tensors, by the model's names. Those with a row for each token are read with the new ones."""
    if not (tokens := new_tokens(model.config)):
        return tensors
    stored_rows = getattr(model.config.get_text_config(), _FIELD)["stored_rows"]
    by_token = {model.get_input_embeddings(), model.get_output_embeddings()}
    by_token |= {module for name, module in model.named_modules() if name.endswith("embed_tokens_per_layer")}
    grown = {parameter for module in by_token if isinstance(module, nn.Module) for parameter in module.parameters()}
    tensors = dict(tensors)
    for name, parameter in model.named_parameters(remove_duplicate=False):
        if parameter in grown and name in tensors and (stored := tensors[name]).shape[:1] == [stored_rows]:
            shape = [len(parameter), *stored.shape[1:]]
            tensors[name] = replace(stored, shape=shape, read=partial(_grown, stored, len(parameter), tokens))
    return tensors


def _grown(stored: Stored, rows: int, tokens: list[NewToken]) -> Tensor:
    """A mean of rows gets a logit no higher than the highest of theirs, so the model's predictions hardly move."""
    old = stored.read()  # (stored rows, hidden), or (stored rows,) for a bias
    mean = sum(some.sum(dim=0, dtype=torch.float32) for some in old.split(4096)) / len(old)
    table = old.new_empty(rows, *old.shape[1:])
    table[: len(old)], table[len(old) :] = old, mean
    for token in tokens:
        if not token.is_known or token.row >= len(old) or _is_untrained(old, token.row):
            like = [row for row in token.like if row < len(old)]
            table[token.row] = old[like].float().mean(dim=0) if like else mean
    return table


def _is_untrained(table: Tensor, row: int) -> bool:
    """Tokens that pretraining never saw all got the same gradient, so their rows are twins that no head tells apart."""
    if table.dim() == 1:
        return False
    own = table[row].float()
    distances = torch.cat([(some.float() - own).norm(dim=1) for some in table.split(4096)])
    return int((distances <= _TWIN_DISTANCE * own.norm()).sum()) > 1
