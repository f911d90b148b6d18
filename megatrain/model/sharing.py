"""Whether computing a shared prefix once is exact for a model, and how much rows must share for it to be faster."""

import re

from torch import nn

from megatrain.model.decoder import Decoder

_RANDOM = re.compile("dropout|drop_?(rate|prob|path)|pdrop|jitter|noise")


def obstacle(decoder: Decoder, dropout: bool) -> str | None:
    """Why equal beginnings may not have equal activations, if there is a reason. `dropout` says whether that is on."""
    if decoder.abilities.scan or any(isinstance(module, nn.Conv1d) for module in decoder.model.modules()):
        return "the model's recurrent or convolution layers cannot branch"
    if not decoder.abilities.replaceable_attention:
        return f"our attention is not tested in the model type {decoder.config.model_type!r}"
    if dropout and any(map(_draws_at_random, set(decoder.model.modules()) - decoder.emptied)):
        return "dropout gives each row masks of its own"
    return None


def least_saving(is_packed: bool, could_pack: bool) -> float:
    """The share of a step's tokens that must be saved. Padded rows have a faster attention than a packed line does.

    `could_pack` says whether the device has a fast kernel for such a line.
    """
    return 0.05 if is_packed else 0.2 if could_pack else 0.4


def _draws_at_random(module: nn.Module) -> bool:
    rates = [value for name, value in vars(module).items() if _RANDOM.search(name) and isinstance(value, float)]
    return any(rates) or (isinstance(module, nn.Dropout) and module.p > 0)
