"""Declares an option once, as a dataclass's field. Its key, its checks and its line of help all come from that."""

from collections.abc import Collection
from dataclasses import dataclass, field, fields
from typing import Any, TypeVar

from megatrain.errors import require_choice, require_range

_Value = TypeVar("_Value")


@dataclass(frozen=True, eq=False)
class Option:
    """What is known about an option besides its type and default, which its field holds."""

    help: str
    range: tuple[float, ...] = ()  # the least value, and optionally the greatest
    choices: Collection[str] = ()
    changes_result: bool = True  # if not, `skip_done` ignores it

    def check(self, value: Any, shown_as: str) -> None:
        """Refuse a value, or an item of a list, outside the range or the choices. None passes."""
        for item in value if isinstance(value, list) else [value]:
            if self.range:
                require_range(shown_as, item, *self.range)
            if self.choices:
                require_choice(shown_as, item, self.choices)


def option(
    default: _Value,
    help: str,
    *,
    range: tuple[float, ...] = (),
    choices: Collection[str] = (),
    changes_result: bool = True,
) -> _Value:
    """A field with a default. A range ends far above real use, and only stops a typo from exhausting the machine."""
    return field(default=default, metadata={"option": Option(help, range, choices, changes_result)})


def same_option(owner: type, name: str, default: _Value) -> _Value:
    """A field for an option that `owner` declares, where the key needs another name, type or default."""
    return field(default=default, metadata={"option": options_of(owner)[name]})


def options_of(owner: type) -> dict[str, Option]:
    return {each.name: each.metadata["option"] for each in fields(owner) if "option" in each.metadata}
