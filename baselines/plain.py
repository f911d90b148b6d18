"""What every baseline shares: an ordinary transformers model with the engine's weights, and its micro-batches."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn
from transformers import PreTrainedConfig

from megatrain.batch import IGNORED, Batch, split_for
from megatrain.errors import Unsupported
from megatrain.hardware.ranks import ALONE, Ranks
from megatrain.kernels.attention.backends import fastest_attention
from megatrain.model.adapters import Adapters
from megatrain.model.adapting import check_source
from megatrain.model.attention import packed_arguments
from megatrain.model.decoder import Decoder
from megatrain.model.hybrid import suitable_kernels
from megatrain.model.routers import loss_coefficient
from megatrain.model.skeleton import move_buffers
from megatrain.model.units import Unit
from megatrain.model.weights import open_weights
from megatrain.settings import Settings


@dataclass(frozen=True)
class Setup:
    model: PreTrainedConfig
    weights: str | None  # None for a random start
    settings: Settings
    device: torch.device
    dtype: torch.dtype
    scratch: Path  # an empty folder on disk, removed after the run
    micro_batch_limit: int | None  # set when a larger micro-batch has run out of memory
    gpu_bytes: float | None = None  # set when planning for a GPU that is not there, or for the least of several
    ranks: Ranks = ALONE
    uncheckpointed_limit: int | None = None  # set when more such layers have run out of memory

    @property
    def has_gpu(self) -> bool:
        return self.device.type == "cuda"


class PlainModel:
    """Its parameters have the type `stored`, and get their values from `load`. It has the engine's attention."""

    def __init__(self, setup: Setup, stored: torch.dtype) -> None:
        self._setup = setup
        adapters = Adapters.of(setup.settings)
        self.decoder = Decoder(setup.model, stored, setup.settings.seq_len, setup.settings.pack, adapters=adapters)
        check_source(self.decoder.adapted)
        self.module = self.decoder.model
        # A random start runs the model's initialisation, which would draw again for the units already in place.
        self._donor = self.decoder if setup.weights else Decoder(setup.model, stored, adapters=adapters)
        self._weights = open_weights(self._donor, setup.weights, setup.settings.seed)

    def load(self) -> Iterator[tuple[Unit, list[nn.Parameter]]]:
        """Put one unit at a time on the compute device, so that the caller can offload it before the next."""
        for unit, donated in zip(self.decoder.units, self._donor.units, strict=True):
            master = torch.zeros(unit.size, dtype=torch.float32, device=self._setup.device)
            self._weights.fill(donated, master)
            # The libraries want one type for all parameters that train. A frozen base has that of the arithmetic.
            parameters = [
                nn.Parameter(
                    view.to(self._setup.dtype if entry.frozen else self.decoder.dtype, copy=True), not entry.frozen
                )
                for entry, view in zip(unit.entries, unit.views(master), strict=True)
            ]
            del master
            for entry, parameter in zip(unit.entries, parameters, strict=True):
                entry.assign(parameter)
            yield unit, parameters
        move_buffers(self.module, self._setup.device)
        torch.manual_seed(self._setup.settings.seed + self._setup.ranks.index)  # for dropout

    def recompute_layers(self, uncheckpointed: int) -> None:
        """Every layer is recomputed, apart from that many at the end."""
        layers = self.decoder.templates
        if uncheckpointed < len(layers):
            self.module.gradient_checkpointing_enable(gradient_checkpointing_kwargs={"use_reentrant": False})
            for layer in layers[len(layers) - uncheckpointed :]:
                vars(layer)["gradient_checkpointing"] = False

    def adamw_arguments(self) -> tuple[list[dict[str, Any]], dict[str, Any]]:
        """The parameter groups and options that make an AdamW equal the engine's."""
        settings = self._setup.settings
        groups: dict[bool, list[nn.Parameter]] = {True: [], False: []}
        for unit in self.decoder.units:
            for entry in unit.trained:
                groups[entry.decays].append(getattr(*entry.owners[0]))
        return (
            [
                {"params": group, "weight_decay": settings.weight_decay if decays else 0.0}
                for decays, group in groups.items()
                if group
            ],
            {"lr": settings.lr, "betas": (settings.beta1, settings.beta2), "eps": settings.eps},
        )

    def micro_batches(self, batch: Batch, rows: int) -> Iterator[tuple[dict[str, Any], float, bool]]:
        """Each micro-batch's arguments, its share of the step's targets, and whether it is the last.

        The caller's forward and backward passes run with the attention kernel that the engine would choose.
        The libraries average over the ranks, so shares add up to the number of ranks.
        """
        settings, device, ranks = self._setup.settings, self._setup.device, self._setup.ranks
        if batch.weights is not None:
            raise Unsupported("Only the engine takes a batch with weights.")
        own = split_for(
            batch,
            settings,
            rows,
            self._setup.has_gpu,
            own=ranks.own_rows(batch.lengths),
            one_width=self.decoder.depends_on_width,
        )
        # Every rank must make as many passes. One that has run out of rows makes them on two tokens that count nothing.
        idle = split_for(Batch([[1, 1]]), settings, rows, self._setup.has_gpu)
        parts = own + idle * (ranks.most(len(own)) - len(own))
        for number, part in enumerate(parts):
            tensors: dict[str, Any] = {
                name: torch.from_numpy(getattr(part, name)).to(device) for name in ("input_ids", "labels")
            }
            if part.packed:
                tensors |= packed_arguments(part.lengths, settings.seq_len, device)
            if loss_coefficient(self.module):  # the mask keeps padding out of its loss
                tensors["attention_mask"] = torch.from_numpy(part.real()).to(device, torch.long)
                tensors["output_router_logits"] = self.module.training
            targets = int((part.labels[:, 1:] != IGNORED).sum())
            share = targets / batch.targets * ranks.count if number < len(own) else 0.0
            attention = fastest_attention(device, fixed_shape=part.input_ids.shape == (rows, settings.seq_len))
            with attention, suitable_kernels(device, self._setup.dtype):
                yield {**tensors, "use_cache": False}, share, number == len(parts) - 1

    @torch.no_grad()
    def evaluate(self, forward: Callable[..., Any], batch: Batch, rows: int) -> float:
        self.module.eval()
        loss = sum(forward(**inputs).loss.item() * share for inputs, share, _ in self.micro_batches(batch, rows))
        self.module.train()
        return self.whole_loss(torch.tensor(loss, dtype=torch.float64))

    def whole_loss(self, own: Tensor) -> float:
        """The whole step's loss, given this rank's losses weighted by their shares of the targets."""
        return self._setup.ranks.add_up(own.cpu()).item() / self._setup.ranks.count

    def named_parameters(self) -> Iterator[tuple[str, nn.Parameter]]:
        return ((entry.names[0], getattr(*entry.owners[0])) for unit in self.decoder.units for entry in unit.entries)


def set_learning_rate(optimizer: Any, lr: float) -> None:
    for group in optimizer.param_groups:
        group["lr"] = lr
