"""What every program over the trained model needs: its passes and micro-batches under the plan, and retreats."""

from collections import ChainMap
from collections.abc import Callable
from contextlib import nullcontext
from dataclasses import dataclass, field
from typing import TypeVar

import numpy as np
import torch
from torch import Tensor

from megatrain.batch import PADDING, Batch
from megatrain.model import sharing
from megatrain.model.attention import packed_attention, packs_faster
from megatrain.model.routers import RouterLoss
from megatrain.planning.memory import idle_device_bytes
from megatrain.planning.plan import Policy
from megatrain.programs.fitting import Fitting, is_out_of_memory
from megatrain.programs.generating.generator import Generator
from megatrain.programs.generating.request import Progress, Request
from megatrain.programs.head import Head
from megatrain.programs.image_passes import ImagePasses
from megatrain.programs.micro_batches import Division
from megatrain.programs.passes import Passes
from megatrain.programs.prefixes import Tree
from megatrain.programs.sliced_passes import SlicedPasses
from megatrain.runtime.models import TrainedModel
from megatrain.runtime.routes import Visit
from megatrain.runtime.runtime import Runtime
from megatrain.settings import Settings
from megatrain.system import Reply

T = TypeVar("T")


@dataclass
class Executor:
    runtime: Runtime
    model: TrainedModel
    fitting: Fitting
    settings: Settings
    router_loss: RouterLoss | None
    watch: Callable[[Visit], None]
    _obstacles: dict[bool, str | None] = field(default_factory=dict)
    _generator: Generator | None = None

    def __post_init__(self) -> None:
        self._planned_bytes = self.fitting.plan.device_bytes  # what the runtime set aside, even after a retreat

    @property
    def policy(self) -> Policy:
        return self.fitting.plan.policy

    def execute(self, program: Callable[[Division], T], batch: Batch, dropout: bool = False) -> T:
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
            division = self.division(batch, dropout)
            try:
                with (
                    self.runtime.computing(),
                    packed_attention(model.decoder.model) if division.tree else nullcontext(),
                ):
                    return program(division)
            except RuntimeError as error:
                if not is_out_of_memory(error) or model.gradients.has_updated or not self.fitting.retreat():
                    raise
            self.fitting.free()

    def generate(self, request: Request, progress: Progress | None) -> list[Reply]:
        """In the memory that a step's activations take, and any that the plan left. The update must have ended."""
        work, plan = self.fitting.work, self.fitting.plan
        self.model.gradients.expect([])  # frees the resident ones
        self._generator = self._generator or Generator(
            self.runtime, self.model, work.size, plan.compiled, self.router_loss
        )
        free_bytes = self.runtime.spare_bytes + self._planned_bytes - idle_device_bytes(work, plan.policy)
        return self._generator.generate(request, free_bytes, progress)

    def division(self, batch: Batch, dropout: bool = False) -> Division:
        runtime, one_width = self.runtime, self.model.decoder.depends_on_width
        return Division(
            batch, self.settings, self.policy, runtime.device, runtime.ranks, one_width, self._tree(batch, dropout)
        )

    def sharing_obstacle(self, dropout: bool) -> str | None:
        """Why no prefix is computed only once, whatever the rows."""
        if self.policy.slice_tokens:
            return "rows go through a layer in slices"
        if dropout not in self._obstacles:
            self._obstacles[dropout] = sharing.obstacle(self.model.decoder, dropout)
        return self._obstacles[dropout]

    def passes(self, batch: Batch, step: int) -> Passes:
        """`step` seeds the dropout."""
        decoder, slice_tokens = self.model.decoder, self.policy.slice_tokens
        common = (decoder, self.fitting.kernels, (self.settings.seed, step), self.model.offloaded, self.router_loss)
        if decoder.tower:
            return ImagePasses(*common, tower=decoder.tower, batch=batch)
        if slice_tokens:
            return SlicedPasses(*common, slice_tokens=slice_tokens, seq_len=self.settings.seq_len)
        return Passes(*common)

    def head(self, batch: Batch, step: int) -> Head:
        seed = (self.settings.seed, step)
        return Head(self.model.decoder, self.fitting.kernels, batch, self.policy.loss_slice, seed, self.runtime.device)

    def whole_loss(self, head: Head, batch: Batch) -> float:
        return self.runtime.ranks.add_up(head.loss_sum).item() / (batch.targets if batch.weights is None else 1)

    def every_row(self, own: dict[int, Tensor], batch: Batch) -> list[Tensor]:
        """From each rank's log-probabilities. A row without a target has none."""
        by_row = ChainMap(*self.runtime.ranks.gather(own))
        return [by_row.get(row, torch.zeros(0)) for row in range(len(batch.lengths))]

    def _tree(self, batch: Batch, dropout: bool) -> Tree | None:
        """Unless the settings decide, a batch is computed as a tree if it shares enough for that to be faster."""
        settings = self.settings
        if settings.share_prefixes is False or self.sharing_obstacle(dropout):
            return None
        could_pack = settings.pack or packs_faster(self.model.decoder.config, self.runtime.device, self.runtime.dtype)
        tree, least = Tree.of(batch), sharing.least_saving(settings.pack, could_pack)
        return tree if settings.share_prefixes or tree.tokens <= (1 - least) * tree.row_tokens else None

    def _prioritize_rows(self, batch: Batch) -> None:
        """The running update takes first the embedding's rows that this batch looks up."""
        decoder = self.model.decoder
        looked_up = np.zeros(decoder.vocabulary, dtype=bool)
        looked_up[np.concatenate([[PADDING], *batch.input_ids]).astype(int)] = True
        self.model.optimizer.prioritize(decoder.embedding, looked_up)
