"""Sends a batch through the model: divides it, chooses its route, and repeats it if memory runs out."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from functools import partial
from itertools import chain
from typing import NamedTuple

import numpy as np
import torch

from megatrain.batch import PADDING, Batch, split_for
from megatrain.hardware.devices import on_device
from megatrain.hardware.ranks import Ranks
from megatrain.model.decoder import Decoder
from megatrain.model.hybrid import suitable_kernels
from megatrain.model.routers import RouterLoss
from megatrain.model.seeds import own_random_state
from megatrain.programs.fitting import Fitting, is_out_of_memory
from megatrain.programs.passes import InFlight, Passes
from megatrain.programs.sliced_passes import SlicedPasses
from megatrain.runtime.models import Pipeline
from megatrain.runtime.runner import Runner, Visit, counting_visits, evaluation_visits, in_groups, visits
from megatrain.settings import Settings


class Outcome(NamedTuple):
    loss: float  # of the whole batch
    micro_batches: list[InFlight]  # this rank's


@dataclass
class Traversal:
    decoder: Decoder
    settings: Settings
    fitting: Fitting
    pipeline: Pipeline
    router_loss: RouterLoss | None
    ranks: Ranks
    device: torch.device
    _last_pass_scored: bool = False

    def run(self, batch: Batch, step: int, training: bool, watch: Callable[[Visit], None]) -> Outcome:
        """`step` seeds the dropout. A pass that changed no state can be repeated."""
        if (has_dropout := training and self.settings.dropout) != self.decoder.model.training:
            self.decoder.model.train(has_dropout)
        while True:
            try:
                with computing(self.device, self.decoder.dtype):
                    return self._attempt(batch, step, training, watch)
            except RuntimeError as error:
                if not is_out_of_memory(error) or self.pipeline.gradients.has_updated or not self.fitting.retreat():
                    raise
            self.fitting.free()

    def accumulation_steps(self, batch: Batch) -> list[list[InFlight]]:
        settings, policy, ranks = self.settings, self.fitting.plan.policy, self.ranks
        own, has_gpu = ranks.own_rows(batch.lengths), self.device.type == "cuda"
        parts = split_for(
            batch, settings, policy.micro_batch_size, has_gpu, policy.slice_tokens, own, self.decoder.depends_on_width
        )
        micro_batches = [
            InFlight.start(number * ranks.count + ranks.index, part, self.device, settings.seq_len)
            for number, part in enumerate(parts)
        ]
        if batch.weights is not None:
            for micro in micro_batches:
                weights = np.concatenate([batch.weights[row] for row in micro.rows])
                micro.weights = torch.from_numpy(weights).to(self.device)
        if settings.update_in_backward:  # a step that is larger than planned still cannot be divided
            return [micro_batches]
        return ranks.evened(in_groups(micro_batches, policy.accumulation_size * settings.seq_len))

    def _attempt(self, batch: Batch, step: int, training: bool, watch: Callable[[Visit], None]) -> Outcome:
        decoder, pipeline, policy, router_loss = self.decoder, self.pipeline, self.fitting.plan.policy, self.router_loss
        # The pass that a batch's weights came from is part of its step.
        if not (training and batch.weights is not None and self._last_pass_scored):
            pipeline.streams.timeline.clear()
        self._last_pass_scored = not training
        pipeline.gradients.has_updated = False
        self._prioritize_rows(batch)
        passes, steps = self._passes(batch, step), self.accumulation_steps(batch)
        route = visits(decoder, policy, passes) if training else evaluation_visits(decoder, passes)
        depth_first_tokens = policy.depth_first_size * self.settings.seq_len
        runner = Runner(pipeline.prefetcher, pipeline.gradients, pipeline.streams.timeline, self.ranks, watch)
        with pipeline.streaming():
            if router_loss:
                router_loss.reset(counting=training)
                if training and (len(steps) > 1 or depth_first_tokens):
                    runner._replace(watch=lambda _: None).run(steps, list(counting_visits(decoder, passes)))
                    router_loss.end_counting()
            runner.run(steps, list(route), depth_first_tokens)
        loss = self.ranks.add_up(passes.loss_sum).item() / (batch.targets if batch.weights is None else 1)
        return Outcome(loss + (router_loss.value() if router_loss else 0), list(chain(*steps)))

    def _passes(self, batch: Batch, step: int) -> Passes:
        policy, settings = self.fitting.plan.policy, self.settings
        scale = torch.tensor(1 / batch.targets, dtype=torch.float32, device=self.device)
        sliced = partial(SlicedPasses, slice_tokens=policy.slice_tokens, seq_len=settings.seq_len)
        return (sliced if policy.slice_tokens else Passes)(
            self.decoder,
            self.fitting.kernels,
            policy.loss_slice,
            (settings.seed, step),
            scale,
            self.pipeline.offloaded,
            self.router_loss,
        )

    def _prioritize_rows(self, batch: Batch) -> None:
        looked_up = np.zeros(self.decoder.vocabulary, dtype=bool)
        looked_up[np.concatenate([[PADDING], *batch.input_ids]).astype(int)] = True
        self.pipeline.optimizer.prioritize(self.decoder.embedding, looked_up)


@contextmanager
def computing(device: torch.device, dtype: torch.dtype) -> Iterator[None]:
    one_thread = torch.autograd.set_multithreading_enabled(False)  # handing over short graphs only costs time
    with one_thread, suitable_kernels(device, dtype), on_device(device), own_random_state(device), torch.enable_grad():
        yield
