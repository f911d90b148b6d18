"""Errors whose message tells the user what to change, so they are shown without a traceback."""

import functools
import math
import warnings
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from typing import Any, NamedTuple, Self


class MegaTrainError(Exception):
    """Base of every error that MegaTrain raises on purpose."""

    quoted: tuple[str, ...] = ()  # the parts of the message that come from the user's data

    def quoting(self, *parts: str) -> Self:
        self.quoted = tuple(filter(None, parts))
        return self

    @property
    def shareable(self) -> str:
        """The message without the user's text, for a record."""
        return functools.reduce(lambda message, part: message.replace(part, "..."), self.quoted, str(self))


class InputError(MegaTrainError, ValueError):
    """A setting, a file or a batch is wrong."""


class Unsupported(MegaTrainError):
    """The request is well formed, but cannot run with this model or on this machine."""


class Diverged(MegaTrainError):
    """Training has ruined the weights. Unlike any other failure, this ends a run without saving them."""


class Alternative(NamedTuple):
    """Settings that store fewer bytes in memory, and what they cost."""

    changes: Mapping[str, object]
    exact: bool  # whether they still train with fp32 masters and moments, and AdamW
    gives_up: str
    tokens_per_second: float | None  # projected for a GPU
    disk_bytes: int

    def __str__(self) -> str:
        facts = ["Exact" if self.exact else "Not exact"]
        facts += [f"about {self.tokens_per_second:,.0f} tokens a second"] if self.tokens_per_second else []
        facts += [f"{self.disk_bytes / 1e9:,.3g} GB on disk"] if self.disk_bytes else []
        return f"  {_as_overrides(self.changes)}\n      {', '.join(facts)}. Gives up {self.gives_up}."


class DoesNotFit(MegaTrainError):
    """No plan fits the memory budgets.

    Each of `remedies` is a set of changed settings that would fit. The last of them are those of the `alternatives`.
    """

    def __init__(
        self,
        shortfall: str,
        remedies: Sequence[Mapping[str, object]] = (),
        alternatives: Sequence[Alternative] = (),
        advice: str = "Use a smaller model.",
    ) -> None:
        self.shortfall = shortfall
        self.alternatives = alternatives
        self.other_remedies = remedies
        self.remedies = [*remedies, *(alternative.changes for alternative in alternatives)]
        lines = [f"{shortfall} These settings would fit, exact ones first:", *map(str, alternatives), ""]
        if remedies:
            advice = f"It would fit with {', or with '.join(map(_as_overrides, remedies))}"
        elif alternatives:
            advice = ""
        opening = "\n".join(lines) if alternatives else f"{shortfall} "
        super().__init__((opening + advice).strip())


def _as_overrides(changes: Mapping[str, object]) -> str:
    return " ".join(f"{key}={value}" for key, value in changes.items())


class Notice(UserWarning):
    """Something that MegaTrain did or left undone, which the user should know."""


class SettingWarning(Notice):
    """A setting that was given by hand does not take effect."""


class SpeedWarning(Notice):
    """Training goes on, but more slowly than it could."""


def first_line(error: BaseException) -> str:
    """A library's message without the advice and detail that follow it."""
    return next(iter(str(error).strip().splitlines()), type(error).__name__)


def require_range(name: str, value: float | None, least: float, most: float = math.inf) -> None:
    """Refuse a number outside [least, most]. None stands for a default and passes."""
    if value is not None and not (least <= value <= most and value != math.inf):
        allowed = f"a finite number, {least:,} or more" if most == math.inf else f"between {least:,} and {most:,}"
        raise InputError(f"{name} must be {allowed}, not {value}.")


def require_choice(name: str, value: str | None, choices: Collection[str]) -> None:
    """Refuse a word that is not among `choices`. None stands for a default and passes."""
    if value is not None and value not in choices:
        raise InputError(f"{name} must be one of {', '.join(choices)}, not {value!r}.")


def listed(names: Iterable[object], most: int = 8) -> str:
    """The first few of `names` for a message, and a count of the rest."""
    shown = [str(name)[:200] for name in names]
    return ", ".join(shown[:most]) + (f" and {len(shown) - most:,} more" if len(shown) > most else "")


def notify(message: str) -> None:
    warnings.warn(message, Notice, stacklevel=2)


@contextmanager
def telling_notices(tell: Callable[[str], object]) -> Iterator[None]:
    """Tell each notice once, as a plain sentence. Python would show it with a line of our source."""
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
