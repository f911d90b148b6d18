"""Any transformers decoder, seen as an embedding, a chain of layers and a head."""

from collections import defaultdict
from collections.abc import Sequence
from contextlib import AbstractContextManager, nullcontext
from dataclasses import asdict
from itertools import chain
from typing import Any

import torch
from torch import Tensor, nn
from transformers import PreTrainedConfig

from megatrain.errors import InputError, Unsupported
from megatrain.model import counting, routers
from megatrain.model.adapters import Adapters
from megatrain.model.adapting import Adapted, adapt, check_source
from megatrain.model.attention import choose_attention
from megatrain.model.experts import is_stack_of_experts
from megatrain.model.families import abilities_of
from megatrain.model.freezing import freeze
from megatrain.model.positions import tabled_positions
from megatrain.model.probe import Structure, probe
from megatrain.model.size import ModelSize
from megatrain.model.skeleton import build_skeleton, find_layers, refuse, remove_parameters
from megatrain.model.stand_ins import Arguments, Handler, StandIns
from megatrain.model.tower import Tower
from megatrain.model.towers import SIGHTS, check_sees_images
from megatrain.model.units import Entry, Table, Unit, list_entries
from megatrain.model.vocabulary import new_rows
from megatrain.settings import Settings


class Decoder:
    """A weightless model and its units. When the head is tied to the embedding, the two are one unit.

    Parameters that text never reaches are left out, or are its `tower` if `vision` says which of them train.
    Given the rows' `seq_len`, and whether they are `packed` or `sliced`, it gets the attention that suits them.
    Parameters whose names match a glob of `frozen` do not train. With `adapters`, only those do.
    """

    def __init__(
        self,
        config: PreTrainedConfig,
        dtype: torch.dtype,
        seq_len: int | None = None,
        packed: bool = False,
        sliced: bool = False,
        frozen: Sequence[str] = (),
        ranks: int | None = None,
        adapters: Adapters | None = None,
        vision: str | None = None,
    ) -> None:
        if vision:
            check_sees_images(config)
        self.dtype, self.given_config = dtype, config
        self.model = build_skeleton(config, dtype, with_tower=bool(vision))
        self.config = self.model.config.get_text_config()
        self.abilities = abilities_of(self.config)
        stack = find_layers(self.model)
        if seq_len is not None:
            two_way = bool(vision) and SIGHTS[config.model_type].two_way
            choose_attention(self.model, stack, seq_len, packed, sliced, two_way)
        # With its layers taken out, a model would fail to compute its own router loss.
        self._options = {"output_router_logits": False} if hasattr(self.config, "output_router_logits") else {}
        self.templates = list(stack)
        self._stand_ins = StandIns(stack)

        layer_of = {module: index for index, layer in enumerate(stack) for module in layer.modules()}
        entries: dict[int | None, list[Entry]] = defaultdict(list)
        for entry in list_entries(self.model):
            places = {layer_of.get(module) for module, _ in entry.owners}
            if len(places) > 1:
                refuse(config, f"{entry.names[0]} is shared between layers")
            entries[places.pop()].append(entry)
        layers = [entries[index] for index in range(len(stack))]

        def probed(outer: list[Entry]) -> Structure:
            return probe(self.model, stack, outer, layers, dtype, packed, **self._options)

        self.structure = structure = probed(entries[None])
        outer = [entry for entry in entries[None] if entry in structure.before or entry in structure.after]
        self.left_out = [entry for entry in entries[None] if entry not in outer]
        self.emptied: set[nn.Module] = set()
        self.tower = tower = Tower(self.model, self.left_out, vision) if vision else None
        if tower:
            self.left_out = []
        elif self.left_out:
            self.emptied = remove_parameters(self.model, {entry.placeholder for entry in self.left_out})
            probed(outer)  # refuses a model that reads them without a gradient
        if not all(parameter.requires_grad for parameter in self.model.parameters()):
            refuse(config, "its configuration freezes large parts of it")
        for entry in structure.idle:
            entry.idle = True
        if sliced and tower:
            raise Unsupported("Rows with images cannot be computed in slices. Leave out system.slice_tokens.")
        if sliced and structure.linked_width:
            raise Unsupported(f"Rows cannot be computed in slices for the model type {config.model_type!r}.")
        self.adapted: Adapted | None = None
        if adapters:
            whole = [entry for entry in tower.entries if not entry.frozen] if tower else []
            self.adapted = adapt(self.model, stack, list(chain(outer, *layers)), adapters, new_rows(config), whole)
            groups = {entry: group for group in (outer, *layers) for entry in group}
            for entry in self.adapted.entries:
                assert entry.adapts
                groups[entry.adapts].append(entry)
                for side in (structure.before, structure.after):
                    side.update([entry] if entry.adapts in side else [])
        freeze(list(chain(outer, tower.entries if tower else self.left_out, *layers)), frozen)
        if tower:
            tower.make_units(ranks)

        self.layers = [Unit(f"layer {index}", layer, ranks) for index, layer in enumerate(layers)]
        stacks = (entry.placeholder for layer in layers for entry in layer if is_stack_of_experts(entry))
        self.experts = max(map(len, stacks), default=0)  # in a layer
        # Experts that do not go through transformers' interface hide their choice from the probe.
        structure.chosen_experts = structure.chosen_experts or getattr(self.config, "num_experts_per_tok", None) or 0
        if routers.loss_coefficient(self.model):
            routers.check_loss(config, self.experts, structure.chosen_experts)
        # An indexer picks the keys with the top scores, and `topk` breaks their ties differently at each padded width.
        self.depends_on_width = any("Indexer" in type(module).__name__ for module in stack.modules())
        if structure.before & structure.after:
            self.embedding = self.head = Unit("embedding", outer, ranks)
        else:
            self.embedding = Unit("embedding", [entry for entry in outer if entry in structure.before], ranks)
            self.head = Unit("head", [entry for entry in outer if entry in structure.after], ranks)
        self.text_units = list(dict.fromkeys([self.embedding, *self.layers, self.head]))
        seeing = tower.units if tower else []
        self.units = [*seeing, *self.text_units]  # in forward order
        self.by_residence = list(dict.fromkeys([self.embedding, self.head, *seeing, *self.layers]))  # see `ModelSize`
        self.parameters = sum(entry.placeholder.numel() for unit in self.units for entry in unit.entries)
        self.trained_parameters = sum(entry.placeholder.numel() for unit in self.units for entry in unit.trained)
        # Backward goes no lower than it must.
        self.embedding_trains = any(entry in structure.before for entry in self.embedding.trained)
        input_trains = self.embedding_trains or (tower and tower.trains)
        training = (index for index, unit in enumerate(self.layers) if input_trains or unit.trained)
        self.lowest_trained = next(training, len(self.layers))
        table = self.model.get_input_embeddings().weight
        self.vocabulary = len(table)
        only_looked_up = self.head is not self.embedding and self.abilities.sparse_embedding  # a head reads every row
        if only_looked_up and self.embedding_trains and self.embedding.trained[0].placeholder is table:
            self.embedding.table = Table(*table.shape)
        # The matrix that makes the logits, if the head is known to use it just once.
        last = self.model.get_output_embeddings()
        self.projection = last if type(last) is nn.Linear and self.abilities.direct_head else None

    @classmethod
    def of(cls, config: PreTrainedConfig, dtype: torch.dtype, settings: Settings, sliced: bool = False) -> "Decoder":
        """The one that trains under these settings."""
        rows = (settings.seq_len, settings.pack, sliced or bool(settings.slice_tokens))
        decoder = cls(config, dtype, *rows, settings.freeze, settings.ranks, Adapters.of(settings), settings.tower)
        check_source(decoder.adapted)
        decoder.check_length(settings.seq_len)
        return decoder

    def size(self) -> ModelSize:
        """What the plan for training it needs to know."""
        if not self.trained_parameters:
            raise InputError("model.freeze matches every parameter, so nothing would train.")
        return counting.count(self)

    @property
    def adapter_fields(self) -> dict[str, Any] | None:
        """What a checkpoint needs to build the same adapters again."""
        return asdict(self.adapted.adapters) if self.adapted else None

    @property
    def has_experts(self) -> bool:
        return self.experts > 0

    def check_length(self, seq_len: int) -> None:
        """Refuse rows that would run past a table of positions."""
        limit = tabled_positions(self.model)
        if limit and seq_len > limit:
            raise InputError(f"This model has {limit:,} positions, so seq_len cannot be {seq_len:,}.")

    def embed(self, input_ids: Tensor, **packing: Any) -> tuple[Tensor, list[Arguments]]:
        """The first layer's input, and every layer's other arguments. The embedding must be bound."""
        mask = torch.ones_like(input_ids)  # some models build no causal mask unless they are given a padding mask
        inputs = {"input_ids": input_ids, "attention_mask": mask, "use_cache": False, **self._options, **packing}
        with self._without_tower():
            recorded = self._stand_ins.record(lambda: self.model(**inputs), self._as_layer_output)
        return recorded.inputs[0], recorded.arguments

    def logits(self, hidden: Tensor, **inputs: Any) -> Tensor:
        """Logits for a list of the last layer's output vectors. The head must be bound."""
        if self.head is not self.embedding:
            self.embedding.poison(self.dtype, hidden.device)
        # Rows of one token make the masks and positions, which are computed and thrown away, almost free.
        no_padding = int(getattr(self.config, "pad_token_id", None) == 0)  # some models warn of padding without a mask
        unused = hidden.new_full((len(hidden), 1), no_padding, dtype=torch.long)
        output = self._as_layer_output(hidden.unsqueeze(1))
        logits = self.run(lambda *_: output, input_ids=unused, use_cache=False, **inputs).logits
        if self.head is not self.embedding:
            self.embedding.unbind()
        return logits.reshape(len(hidden), -1)

    def run(self, layers: Handler, **inputs: Any) -> Any:
        """The model's own forward, with `layers` called in the place of each layer."""
        with self._without_tower(), self._stand_ins.answering(layers):
            return self.model(**inputs, **self._options)

    def _without_tower(self) -> AbstractContextManager[None]:
        return self.tower.detached() if self.tower else nullcontext()

    def _as_layer_output(self, hidden: Tensor) -> Any:
        length = self.structure.output_length
        return hidden if length is None else (hidden, *[None] * (length - 1))
