"""What every program over the trained model needs: its passes and micro-batches under the plan, and retreats."""

from collections import ChainMap
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from typing import TypeVar

import numpy as np
import torch
from torch import Tensor

from megatrain.batch import PADDING, Batch
from megatrain.model.routers import RouterLoss
from megatrain.planning.plan import Policy
from megatrain.programs.fitting import Fitting, is_out_of_memory
from megatrain.programs.head import Head
from megatrain.programs.micro_batches import Division
from megatrain.programs.passes import Passes
from megatrain.programs.sliced_passes import SlicedPasses
from megatrain.runtime.models import TrainedModel
from megatrain.runtime.routes import Visit
from megatrain.runtime.runtime import Runtime
from megatrain.settings import Settings

T = TypeVar("T")


@dataclass
class Executor:
    runtime: Runtime
    model: TrainedModel
    fitting: Fitting
    settings: Settings
    router_loss: RouterLoss | None
    watch: Callable[[Visit], None]

    @property
    def policy(self) -> Policy:
        return self.fitting.plan.policy

    def execute(self, program: Callable[[], T], batch: Batch, dropout: bool = False) -> T:
        """If the GPU runs out of memory before any state has changed, the program runs again under a smaller plan."""
        model = self.model
        if dropout != model.decoder.model.training:
            model.decoder.model.train(dropout)
        while True:
            self.runtime.streams.timeline.clear()
            model.gradients.has_updated = False
            self._prioritize_rows(batch)
            if self.router_loss:
                self.router_loss.reset(counting=False)
            try:
                with self.runtime.computing():
                    return program()
            except RuntimeError as error:
                if not is_out_of_memory(error) or model.gradients.has_updated or not self.fitting.retreat():
                    raise
            self.fitting.free()

    def division(self, batch: Batch) -> Division:
        runtime, decoder = self.runtime, self.model.decoder
        return Division(batch, self.settings, self.policy, runtime.device, runtime.ranks, decoder.depends_on_width)

    def passes(self, step: int) -> Passes:
        """`step` seeds the dropout."""
        sliced = partial(SlicedPasses, slice_tokens=self.policy.slice_tokens, seq_len=self.settings.seq_len)
        return (sliced if self.policy.slice_tokens else Passes)(
            self.model.decoder, self.fitting.kernels, (self.settings.seed, step), self.model.offloaded, self.router_loss
        )

    def head(self, batch: Batch, step: int) -> Head:
        seed = (self.settings.seed, step)
        return Head(self.model.decoder, self.fitting.kernels, batch, self.policy.loss_slice, seed, self.runtime.device)

    def whole_loss(self, head: Head, batch: Batch) -> float:
        return self.runtime.ranks.add_up(head.loss_sum).item() / (batch.targets if batch.weights is None else 1)

    def every_row(self, own: dict[int, Tensor], batch: Batch) -> list[Tensor]:
        """From each rank's log-probabilities. A row without a target has none."""
        by_row = ChainMap(*self.runtime.ranks.gather(own))
        return [by_row.get(row, torch.zeros(0)) for row in range(len(batch.lengths))]

    def _prioritize_rows(self, batch: Batch) -> None:
        """The running update takes first the embedding's rows that this batch looks up."""
        decoder = self.model.decoder
        looked_up = np.zeros(decoder.vocabulary, dtype=bool)
        looked_up[np.concatenate([[PADDING], *batch.input_ids]).astype(int)] = True
        self.model.optimizer.prioritize(decoder.embedding, looked_up)
