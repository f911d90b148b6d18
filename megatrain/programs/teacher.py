"""A second model that only goes forward. It streams through the student's slots, before the student's own pass."""

import os
from collections.abc import Iterator
from contextlib import contextmanager, nullcontext
from dataclasses import replace

import torch
from torch import Tensor
from transformers import PreTrainedConfig

from megatrain.batch import count_targets
from megatrain.data.vocabularies import Vocabulary
from megatrain.errors import Unsupported
from megatrain.model import counting, sharing
from megatrain.model.attention import packed_attention, packs_faster
from megatrain.model.decoder import Decoder
from megatrain.model.experts import group_experts
from megatrain.model.skeleton import load_config
from megatrain.model.weights import open_weights
from megatrain.programs.executor import Executor
from megatrain.programs.micro_batches import Division, InFlight
from megatrain.programs.passes import Passes
from megatrain.programs.score import forward_route
from megatrain.runtime.compiling import Kernels
from megatrain.runtime.routes import Bound, Visit
from megatrain.runtime.runtime import Runtime
from megatrain.settings import Settings
from megatrain.state.parts import fp32_parameters

_MICRO_BATCH_TOKENS = {"cuda": 8192, "cpu": 1024}
_MICRO_BATCHES_IN_A_PASS = 8  # enough arithmetic to hide the upload of a layer


class Teacher:
    """`model` is a folder or hub name, or a configuration, which gets random weights. Only `load` reads any."""

    def __init__(
        self,
        model: str | os.PathLike[str] | PreTrainedConfig,
        student: Decoder,
        settings: Settings,
        device: torch.device,
    ) -> None:
        if settings.ranks:
            raise Unsupported("Distillation runs on one GPU, so it cannot be used with ranks.")
        self._source = os.fspath(model) if isinstance(model, str | os.PathLike) else None
        config = load_config(model) if isinstance(model, str | os.PathLike) else model
        packs = settings.pack and packs_faster(config.get_text_config(), device, student.dtype)
        self.decoder = Decoder(config, student.dtype, settings.seq_len, packs, frozen=["*"])
        self.decoder.check_length(settings.seq_len)
        self._student, self._settings = student, replace(settings, pack=packs)
        self.size = counting.count(self.decoder)
        self._micro_batch_size = min(settings.full_rows, max(1, _MICRO_BATCH_TOKENS[device.type] // settings.seq_len))
        self._states = torch.empty((0, *self.decoder.structure.hidden_shape), dtype=self.decoder.dtype)

    def vocabulary(self) -> Vocabulary:
        return Vocabulary.of(self.decoder.vocabulary, self._source)

    def budgeted(self, settings: Settings) -> Settings:
        """The student's settings, with the teacher's memory set aside."""
        size, element, seq_len = self.size, self.decoder.dtype.itemsize, settings.seq_len
        weights, largest = size.streamed(0)
        slot_growth = settings.weight_slots * max(0, largest - max(unit.size for unit in self._student.layers))
        micro_tokens = self._micro_batch_size * seq_len
        in_flight = min(settings.full_rows * seq_len, _MICRO_BATCHES_IN_A_PASS * micro_tokens) * size.hidden
        in_pass = element * in_flight + micro_tokens * size.saved_bytes(element, seq_len, compiled=True)
        # Its pass is over by the time that its head stays on the device, beside the student's activations.
        on_device = element * slot_growth + max(in_pass, element * self.decoder.head.size)
        targets = settings.batch_size * seq_len  # shared tokens are kept once for each row
        return replace(
            settings,
            reserved_host_bytes=element * (weights + targets * size.hidden),
            reserved_device_bytes=int(1.04 * on_device),
        )

    def load(self, runtime: Runtime, compiled: bool) -> None:
        """Before the student is loaded. The student's plan holds the teacher's bytes, so the budgets stay whole."""
        decoder, settings = self.decoder, self._settings
        group_experts(decoder.model, False)
        shape = None if settings.pack else (self._micro_batch_size, settings.seq_len)
        self._kernels = Kernels(compiled and not self.size.loops, shape)
        self._can_share = not sharing.obstacle(decoder, dropout=False)
        budgets = runtime.host_bytes, runtime.device_bytes
        # With the student's seed, a teacher of the same shape would have nothing to teach.
        self._model = runtime.add_weights_only(decoder, open_weights(decoder, self._source, settings.seed + 1))
        runtime.host_bytes, runtime.device_bytes = budgets

    def last_states(self, executor: Executor, students: Division) -> Tensor:
        """The last layer's output at each of the batch's targets, row after row: (targets, hidden) on the host.

        The next call overwrites it. A copy from the GPU into fresh pages takes several times as long.
        """
        decoder, batch, rows = self.decoder, students.batch, self._micro_batch_size
        if batch.targets > len(self._states):
            self._states = self._states.new_empty((batch.targets, *self._states.shape[1:]))
        states = self._states[: batch.targets]
        of_row = states.split([*map(count_targets, batch.labels)])

        def keep(micro: InFlight, unit: Bound) -> None:
            passes.forward_dropping_input(micro, unit)
            positions = micro.positions if micro.merged is None else micro.positions[micro.merged]
            hidden = micro.inputs[len(decoder.layers)].flatten(0, 1)[positions]
            for row, part in zip(micro.rows, hidden.split([len(of_row[row]) for row in micro.rows]), strict=True):
                of_row[row].copy_(part)

        def embed(micro: InFlight, unit: Bound) -> None:
            # A token past the teacher's table is padding of the student's, which no text holds.
            micro.input_ids = micro.input_ids.where(micro.input_ids < decoder.vocabulary, 0)
            passes.embed(micro, unit)

        policy = replace(
            students.policy,
            micro_batch_size=rows,
            accumulation_size=_MICRO_BATCHES_IN_A_PASS * rows,
            depth_first_size=0,
            slice_tokens=0,
        )
        tree = students.tree if self._can_share else None
        settings = replace(self._settings, update_in_backward=False)  # which would forbid dividing the batch
        division = Division(batch, settings, policy, students.device, students.ranks, decoder.depends_on_width, tree)
        passes = Passes(decoder, self._kernels, (0, 0))
        _, *layers, last = forward_route(decoder, passes)
        route = [Visit(decoder.embedding, embed), *layers, last._replace(run=keep)]
        with packed_attention(decoder.model) if tree else nullcontext():
            executor.runtime.run(route, division.steps(), executor.watch)
        return states

    @contextmanager
    def head_on_device(self, runtime: Runtime) -> Iterator[None]:
        """It is needed at the same time as the student's head, so it takes no slot."""
        head, state = self.decoder.head, self._model.states[self.decoder.head]
        try:
            head.bind(state.weights.to(runtime.device), fp32_parameters(head, state, runtime.device, runtime.ranks))
            yield
        finally:
            head.unbind()
