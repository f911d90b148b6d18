"""Guards for the private parts of transformers that have no public equivalent.

Reading a private name that is gone raises by itself. Writing one would do nothing, so writes go through here.
"""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import transformers

from megatrain.errors import Unsupported


def require_hook(works: bool, name: str) -> None:
    if not works:
        raise Unsupported(
            f"transformers {transformers.__version__} has changed {name}, which MegaTrain relies on. "
            "Install MegaTrain again with pip, which brings a version of transformers that is tested."
        )


def overwrite(owner: Any, name: str, value: Any) -> Any:
    """Set an attribute that must already exist, and return its earlier value."""
    require_hook(hasattr(owner, name), name)
    earlier = getattr(owner, name)
    setattr(owner, name, value)
    return earlier


@contextmanager
def replaced(owner: Any, name: str, value: Any) -> Iterator[None]:
    earlier = overwrite(owner, name, value)
    try:
        yield
    finally:
        setattr(owner, name, earlier)
