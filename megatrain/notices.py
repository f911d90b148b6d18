"""Shows MegaTrain's own warnings as plain sentences. Python would show each with a line of our source."""

import warnings
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

from megatrain.errors import Notice


def notify(message: str) -> None:
    warnings.warn(message, Notice, stacklevel=2)


@contextmanager
def telling_notices(tell: Callable[[str], object]) -> Iterator[None]:
    """Each is told once."""
    show, said = warnings.showwarning, set()

    def telling(message: Warning | str, category: type[Warning], *place: Any, **more: Any) -> None:
        if not issubclass(category, Notice):
            show(message, category, *place, **more)
        elif str(message) not in said:
            said.add(str(message))
            tell(str(message))

    warnings.simplefilter("always", Notice)
    warnings.showwarning = telling
    try:
        yield
    finally:
        warnings.showwarning = show
