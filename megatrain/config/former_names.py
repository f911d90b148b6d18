"""Names that earlier releases used. Each is still accepted, and means what it meant."""

import functools
import operator
from collections.abc import Mapping
from typing import Any, TypeVar

FORMER_NAMES = {
    "wave_size": "accumulation_size",
    "trip_size": "depth_first_size",
    "kept_layers": "uncheckpointed_layers",
    "lean": "selective_checkpointing",
    "shelf_bytes": "offloaded_bytes",
}
_KEY_NAMES = {"name": "optimizer"}  # the key optim.name without its group

_Class = TypeVar("_Class", bound=type)


def with_current_names(values: Mapping[str, Any]) -> dict[str, Any]:
    """For what a record holds, which may have a value under either name or both."""
    renamed = {FORMER_NAMES[name]: value for name, value in values.items() if name in FORMER_NAMES}
    current = {name: value for name, value in values.items() if name not in FORMER_NAMES}
    return current | {name: value for name, value in renamed.items() if value is not None or name not in current}


def with_both_names(values: Mapping[str, Any]) -> dict[str, Any]:
    return {**values, **{former: values[name] for former, name in FORMER_NAMES.items() if name in values}}


def accepts_former_names(dataclass: _Class) -> _Class:
    """Lets a dataclass be made and read with the former names of its fields."""
    fields, initialise = vars(dataclass)["__dataclass_fields__"], vars(dataclass)["__init__"]
    names = {other: name for other, name in (FORMER_NAMES | _KEY_NAMES).items() if name in fields}

    @functools.wraps(initialise)
    def translating(self: object, *arguments: Any, **values: Any) -> None:
        # Another name comes last and so wins, since `dataclasses.replace` passes the current one as well.
        given = sorted(values.items(), key=lambda item: item[0] in names)
        initialise(self, *arguments, **{names.get(name, name): value for name, value in given})

    for other, name in names.items():
        setattr(dataclass, other, property(operator.attrgetter(name)))
    dataclass.__init__ = translating  # type: ignore[misc]
    return dataclass
