"""Learns how a model uses its parameters, and checks that its layers can be run one at a time.

One forward pass of six tokens on the CPU does it, without weights: a single number stands in for each parameter, and
products with it are imitated. Autograd's graph then shows what depends on what.
"""

import math
from collections.abc import MutableMapping
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils._pytree import tree_leaves
from transformers import PreTrainedModel

from megatrain.errors import MegaTrainError, Unsupported, first_line
from megatrain.model.attention import Window, packed_arguments
from megatrain.model.experts import computing_experts
from megatrain.model.hybrid import Calls, noting_calls, short_chunks
from megatrain.model.imitation import Imitation, imitate_experts
from megatrain.model.links import Wiring
from megatrain.model.skeleton import refuse
from megatrain.model.stand_ins import Arguments, StandIns
from megatrain.model.units import Entry

NEEDS_MEDIA = "it cannot run without an image or sound"

_PLAIN_VALUES = (Tensor, Window, bool, int, float, str, type(None))
_NOT_CAUSAL = "its attention is not causal"
_SHARES_STATE = "its layers share state besides the hidden state"


@dataclass
class Structure:
    before: set[Entry] = field(default_factory=set)  # what the layers' inputs depend on
    after: set[Entry] = field(default_factory=set)  # what turns the last layer's output into logits
    idle: set[Entry] = field(default_factory=set)  # in a layer, and no gradient reaches them
    kinds: list[int] = field(default_factory=list)  # for each layer, the first one that is like it
    wiring: Wiring = field(default_factory=Wiring)
    output_length: int | None = None  # of the tuple that a layer returns; None for a bare tensor
    hidden_shape: tuple[int, ...] = ()  # of one token's state, which in a few families is several vectors
    hidden_in_fp32: bool = False  # between layers, which some models have even in bf16
    linked_width: int = 0  # values for each token that reach layers beside the hidden state
    chosen_experts: int = 0  # for each token
    kernels: Calls = field(default_factory=Calls)

    @property
    def hidden_size(self) -> int:
        return math.prod(self.hidden_shape)


def probe(
    model: PreTrainedModel,
    stack: nn.ModuleList,
    outer: list[Entry],
    layers: list[list[Entry]],
    dtype: torch.dtype,
    packed: bool,
    **options: Any,
) -> Structure:
    """`outer` lists the parameters outside `stack`, and `layers` those in it. `options` go to the model's forward.

    If the model is to take `packed` rows, the probe's two rows lie end to end, and must not see each other.
    """
    if any(getattr(module, "is_causal", True) is False for module in stack.modules()):
        refuse(model.config, _NOT_CAUSAL)
    try:
        return _Probe(model, stack, outer, layers, dtype, packed).run(options)
    except MegaTrainError:
        raise
    except Exception as error:  # arbitrary model code ran, in a way that its authors did not plan for
        if "pixel_values" in str(error) or "input_features" in str(error):
            refuse(model.config, NEEDS_MEDIA)
        refuse(model.config, f"it cannot be run on text, a layer at a time ({first_line(error)[:200]})")
    finally:
        for entry in (*outer, *(entry for layer in layers for entry in layer)):
            entry.assign(entry.placeholder)


class _Probe:
    def __init__(
        self,
        model: PreTrainedModel,
        stack: nn.ModuleList,
        outer: list[Entry],
        entries: list[list[Entry]],
        dtype: torch.dtype,
        packed: bool,
    ) -> None:
        self.packed, self.shape = packed, (1, 6) if packed else (2, 3)
        self.model, self.stack, self.outer, self.entries = model, stack, outer, entries
        self.layers = list(stack)
        self.imitation = Imitation(dtype)
        self.leading, self.trailing = self.imitation.fill(outer), dict[Tensor, Entry]()
        self.structure = Structure(kinds=_kinds(model, self.layers))
        self.outputs: list[Tensor] = []
        self.shared: dict[Any, Any] = {}

    def run(self, options: dict[str, Any]) -> Structure:
        tokens = torch.zeros(self.shape, dtype=torch.long)
        if self.packed:
            options = options | packed_arguments([3, 3], 3, torch.device("cpu"))
        with (
            torch.random.fork_rng(devices=[]),
            torch.enable_grad(),
            short_chunks(self.stack),
            computing_experts(self.model, self.experts),
            StandIns(self.stack).answering(self.visit),
            noting_calls() as self.structure.kernels,
            self.imitation,
        ):
            logits = self.model(input_ids=tokens, attention_mask=tokens + 1, use_cache=False, **options).logits
        if len(self.outputs) != len(self.layers):
            refuse(self.model.config, "it does not run each layer once, in order")
        leaves = _leaves(logits) - {self.outputs[-1]}
        if not leaves <= self.trailing.keys():
            refuse(self.model.config, "its head reads more than the last layer's output")
        self.structure.after = {self.trailing[leaf] for leaf in leaves}
        return self.structure

    def visit(self, index: int, hidden: Tensor, arguments: Arguments) -> Any:
        config, structure = self.model.config, self.structure
        if index != len(self.outputs):
            refuse(config, "it does not run each layer once, in order")
        if index > 0 and not _is_whole_view(hidden, self.outputs[-1]):
            refuse(config, "it changes the hidden state between layers")
        if hidden.shape[:2] != self.shape:
            refuse(config, "it does not keep one hidden state for each token")
        if index == 0:
            structure.hidden_shape = tuple(hidden.shape[2:])
            structure.before = {self.leading[leaf] for leaf in _leaves(hidden)}
        self.read_arguments(index, arguments)
        first = structure.kinds[index]
        if first == index or structure.wiring.shared is not None:
            self.try_layer(index, hidden, arguments)
        else:
            alike = zip(self.entries[index], self.entries[first], strict=True)
            structure.idle |= {entry for entry, tried in alike if tried in structure.idle}
        if index == len(self.layers) - 1:
            self.trailing = self.imitation.fill(self.outer)
        self.outputs.append(torch.zeros_like(hidden, requires_grad=True))
        if (length := structure.output_length) is None:
            return self.outputs[-1]
        # Fresh tensors fill the tuple, so that a layer which is handed one of them is noticed.
        return (self.outputs[-1], *[torch.zeros_like(hidden, requires_grad=True)] * (length - 1))

    def read_arguments(self, index: int, arguments: Arguments) -> None:
        structure, wiring = self.structure, self.structure.wiring
        for place, value in arguments.items():
            if isinstance(value, MutableMapping) and not value and wiring.shared in (None, place):
                wiring.shared = place
            elif isinstance(value, Tensor) and value.requires_grad and _leaves(value) <= self.leading.keys():
                wiring.learned.setdefault(index, []).append(place)
                structure.before |= {self.leading[leaf] for leaf in _leaves(value)}
                structure.linked_width += value.numel() // 6
            elif _is_state(value):
                refuse(self.model.config, _SHARES_STATE)

    def try_layer(self, index: int, hidden: Tensor, arguments: Arguments) -> None:
        layer, structure, wiring = self.layers[index], self.structure, self.structure.wiring
        own, earlier = self.imitation.fill(self.entries[index]), dict(self.shared)
        versions = [(buffer, buffer._version) for buffer in layer.buffers()]

        def run(changed_tokens: slice, shared: dict[Any, Any]) -> Any:
            torch.default_generator.manual_seed(0)
            inputs = torch.randn_like(hidden)
            inputs[:, changed_tokens] *= -3
            args, kwargs = arguments if wiring.shared is None else arguments.with_value(wiring.shared, shared)
            return layer(inputs.requires_grad_().clone(), *args, **kwargs)

        def reaches(changed_tokens: slice, others: slice) -> bool:
            # With gradients too, or attention may take a kernel that rounds otherwise.
            changed = _hidden(run(changed_tokens, dict(earlier)))
            return not torch.allclose(_hidden(output)[:, others], changed[:, others], 1e-4, 1e-4, equal_nan=True)

        output = run(slice(0), self.shared)
        if structure.kinds[index] == index:
            if reaches(slice(-1, None), slice(-1)):
                refuse(self.model.config, _NOT_CAUSAL)
            if self.packed and reaches(slice(3), slice(3, None)):
                raise Unsupported(
                    f"Rows cannot be packed for the model type {self.model.config.model_type!r}: they see each other "
                    f"in layer {index}. Set data.pack=false."
                )
        if any(buffer._version != version for buffer, version in versions):
            refuse(self.model.config, "its layers change their buffers as they run, which recomputing would repeat")
        structure.hidden_in_fp32 |= torch.float32 in (hidden.dtype, _hidden(output).dtype)
        structure.output_length = None if isinstance(output, Tensor) else len(output)
        written = {key: value for key, value in self.shared.items() if value is not earlier.get(key)}
        tensors = tree_leaves(written)
        if not all(isinstance(tensor, Tensor) for tensor in tensors):
            refuse(self.model.config, _SHARES_STATE)
        wiring.written[index] = list(written)
        structure.linked_width += sum(tensor.numel() for tensor in tensors) // 6
        reached = _leaves(_hidden(output), *tensors)
        structure.idle |= {entry for stand_in, entry in own.items() if stand_in not in reached}

    def experts(self, experts: nn.Module, hidden: Tensor, chosen: Tensor, shares: Tensor) -> Tensor:
        self.structure.chosen_experts = chosen.shape[-1]
        return imitate_experts(experts, hidden, chosen, shares)


def _is_whole_view(view: Tensor, tensor: Tensor) -> bool:
    """Whether `view` is the tensor itself, or a slice that leaves nothing out, as Gemma 4 takes between two layers."""
    return view.is_set_to(tensor) and view.requires_grad and not tensor._version


def _hidden(output: Any) -> Tensor:
    return output if isinstance(output, Tensor) else output[0]


def _kinds(model: PreTrainedModel, layers: list[nn.Module]) -> list[int]:
    types = getattr(model.config.get_text_config(), "layer_types", None) or []
    firsts: dict[Any, int] = {}
    return [
        firsts.setdefault((str(types[index : index + 1]), *((k, v.shape) for k, v in layer.named_parameters())), index)
        for index, layer in enumerate(layers)
    ]


def _is_state(value: Any) -> bool:
    """Whether a layer's argument could carry something learned, or something that another layer wrote."""
    if isinstance(value, dict | list) and not value:
        return True
    return any(
        not isinstance(leaf, _PLAIN_VALUES) or (isinstance(leaf, Tensor) and leaf.requires_grad)
        for leaf in tree_leaves(value)
    )


def _leaves(*tensors: Tensor) -> set[Any]:
    """The tensors that would get a gradient from these."""
    seen: set[Any] = set()
    nodes: list[Any] = [tensor.grad_fn for tensor in tensors]
    while nodes:
        node = nodes.pop()
        if node is not None and node not in seen:
            seen.add(node)
            nodes += [following for following, _ in node.next_functions]
    own = {tensor for tensor in tensors if tensor.requires_grad and tensor.is_leaf}
    return own | {node.variable for node in seen if hasattr(node, "variable")}
