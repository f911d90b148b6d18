"""Counts the useful arithmetic of a step. Recomputing, padding and frozen weights' gradients earn nothing."""

from collections import Counter

from megatrain.batch import Batch
from megatrain.config.schema import Config
from megatrain.model.counting import active_weights, count
from megatrain.model.decoder import Decoder
from megatrain.system import Shared


class FlopCounter:
    """A weight costs a token 2 FLOPs in each of up to three products: forward, its input's gradient, and its own.

    Backward stops at the lowest layer that trains, and a frozen weight has no gradient of its own. Attention does two
    products, QK' and PV, for each pair of a token and one that it sees. That makes 4 FLOPs a pair and head dimension
    forward, and 8 backward. Logits are computed for targets only, and of a mixture only the chosen experts count.
    """

    def __init__(self, decoder: Decoder) -> None:
        config, layers = decoder.config, decoder.layers
        reached = [index >= decoder.lowest_trained for index in range(len(layers))]  # by the backward pass
        self._token_flops = sum(
            (4 if is_reached else 2) * active_weights(decoder, unit.entries) + 2 * active_weights(decoder, unit.trained)
            for unit, is_reached in zip(layers, reached, strict=True)
        )
        head = decoder.model.get_output_embeddings().weight
        head_trains = any(entry.placeholder is head for entry in decoder.head.trained)
        is_only_head = head_trains and decoder.trained_parameters == head.numel() and not decoder.embedding_trains
        self._target_flops = (6 if head_trains and not is_only_head else 4) * head.numel()

        window = getattr(config, "sliding_window", None)
        kinds = getattr(config, "layer_types", None) or ["sliding_attention"] * len(layers)
        reach = {"full_attention": None, "sliding_attention": window}
        size = count(decoder)
        width, self._tower = size.attention_width, size.tower
        self._image_token = decoder.tower.image_token if decoder.tower else None
        self._pair_flops: Counter[int | None] = Counter()  # by window
        self._forward_pair_flops: Counter[int | None] = Counter()
        for kind, is_reached in zip(kinds, reached, strict=False):
            if kind in reach:
                self._pair_flops[reach[kind]] += (12 if is_reached else 4) * width
                self._forward_pair_flops[reach[kind]] += 4 * width
        self._forward_flops = 2 * sum(active_weights(decoder, unit.entries) for unit in layers), 2 * head.numel()

    def count(self, batch: Batch, shared: Shared | None = None) -> int:
        """What was `shared` counts once."""
        text = _flops(batch, shared, self._token_flops, self._target_flops, self._pair_flops)
        return text + self._of_images(batch, backward=False) + self._of_images(batch, backward=True)

    def forward(self, batch: Batch, shared: Shared | None = None) -> int:
        """Of a forward pass alone, such as a teacher's, or the drawing of the batch's targets."""
        return _flops(batch, shared, *self._forward_flops, self._forward_pair_flops) + self._of_images(
            batch, backward=False
        )

    def _of_images(self, batch: Batch, backward: bool) -> int:
        """A picture that comes twice counts once."""
        tokens = {
            image.key: int((row[image.start : image.stop] == self._image_token).sum())
            for row, images in zip(batch.input_ids, batch.images or [], strict=False)
            for image in images
        }
        return round(sum(self._tower.flops(each, each, backward) for each in tokens.values()))


def _flops(batch: Batch, shared: Shared | None, of_token: int, of_target: int, of_pair: Counter[int | None]) -> int:
    prefixes, repeated_targets = shared or ((), 0)
    attention = sum(
        sign * flops * _pairs(length, min(length, window or length))
        for window, flops in of_pair.items()
        for sign, lengths in ((1, batch.lengths), (-1, prefixes))
        for length in lengths
    )
    tokens, targets = batch.tokens - sum(prefixes), batch.targets - repeated_targets
    return of_token * tokens + of_target * targets + attention


def paper_flops_per_token(decoder: Decoder, config: Config) -> int:
    """The paper counts every parameter. Its long-context table adds attention, the masked half included.

    The paper freezes nothing, so the products that freezing saves are taken off.
    """
    unreached = decoder.layers[: decoder.lowest_trained]
    reaches_embedding = decoder.embedding_trains or decoder.embedding is decoder.head
    below = unreached if reaches_embedding else [decoder.embedding, *unreached]
    forward_only = sum(entry.placeholder.numel() for unit in below for entry in unit.entries)
    flops = 4 * decoder.parameters - 2 * forward_only + 2 * decoder.trained_parameters
    if config.experiment != "long_context":
        return flops
    assert config.train.seq_len is not None
    return flops + (12 * len(decoder.layers) - 8 * len(unreached)) * decoder.config.hidden_size * config.train.seq_len


def _pairs(length: int, window: int) -> int:
    return window * (window + 1) // 2 + (length - window) * window
