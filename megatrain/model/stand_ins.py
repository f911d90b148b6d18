"""Runs a model's own forward with its layers taken out.

What the model does before its layers (embeddings, masks, rotary tables) and after them (final norm, head, scales,
caps) then comes from its own code, whatever the family.
"""

from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from typing import Any, NamedTuple

from torch import Tensor, nn

Place = int | str  # of an argument: its position or its keyword


class Arguments(NamedTuple):
    """What the model passes to a layer, besides the hidden state."""

    args: tuple[Any, ...]
    kwargs: dict[str, Any]

    def items(self) -> list[tuple[Place, Any]]:
        return [*enumerate(self.args), *self.kwargs.items()]

    def at(self, place: Place) -> Any:
        return self.args[place] if isinstance(place, int) else self.kwargs[place]

    def with_value(self, place: Place, value: Any) -> "Arguments":
        if isinstance(place, int):
            return Arguments((*self.args[:place], value, *self.args[place + 1 :]), self.kwargs)
        return Arguments(self.args, {**self.kwargs, place: value})


Handler = Callable[[int, Tensor, Arguments], Any]


class Recorded(NamedTuple):
    """What a model passed to each of its layers."""

    inputs: list[Tensor]
    arguments: list[Arguments]


class _ReachedLastLayer(Exception):
    pass


class StandIn(nn.Module):
    """Takes a layer's place in the model, and passes each call to a handler."""

    def __init__(self, layer: nn.Module, index: int) -> None:
        super().__init__()
        vars(self).update(layer=layer, index=index, handler=None)

    def __getattr__(self, name: str) -> Any:
        # Some models read a layer's attributes to choose its mask.
        return getattr(vars(self)["layer"], name)

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        hidden = args[0] if args else kwargs.pop("hidden_states")
        return self.handler(self.index, hidden, Arguments(args[1:], kwargs))


class StandIns:
    """The stand-ins for one stack of layers."""

    def __init__(self, stack: nn.ModuleList) -> None:
        self._stack = stack
        self._stand_ins = [StandIn(layer, index) for index, layer in enumerate(stack)]

    @contextmanager
    def answering(self, handler: Handler) -> Iterator[None]:
        layers = dict(self._stack._modules)
        for key, stand_in in zip(layers, self._stand_ins, strict=True):
            vars(stand_in)["handler"] = handler
            self._stack._modules[key] = stand_in
        try:
            yield
        finally:
            self._stack._modules.update(layers)
            for stand_in in self._stand_ins:
                vars(stand_in)["handler"] = None  # it may hold activations

    def record(
        self, forward: Callable[[], Any], as_output: Callable[[Tensor], Any] = lambda hidden: hidden
    ) -> Recorded:
        """Each layer hands its input on. The model's `forward` ends at the last one, by an exception.

        That exception must pass through no generator. From Python 3.12 on, that would keep every caller's tensors alive
        until the next garbage collection.
        """
        recorded = Recorded([], [])

        def record(index: int, hidden: Tensor, arguments: Arguments) -> Any:
            recorded.inputs.append(hidden)
            recorded.arguments.append(arguments)
            if index == len(self._stand_ins) - 1:
                raise _ReachedLastLayer
            return as_output(hidden)

        with self.answering(record), suppress(_ReachedLastLayer):
            forward()
        return recorded
