"""What a verdict can be, and how the findings of several scopes become one."""

from collections.abc import Iterable
from enum import Enum
from typing import Any, NamedTuple

REPRODUCED = "reproduced"
NO_EVIDENCE = "no evidence"


class Scope(Enum):
    """How near the evidence comes to the paper's setting, the nearest first."""

    PAPER = "at the paper's size"
    LEANER = "with leaner state"
    FOLDED = "as a folded timing"
    SMALLER = "at a smaller size"


class Finding(NamedTuple):
    scope: Scope | None  # None for an observation that is worth showing, but can decide nothing
    holds: bool
    evidence: str
    commits: frozenset[str]


def scope_of(run: Any, is_full_size: bool) -> Scope | None:
    """A run that departs from the paper's setting in two ways at once has no scope."""
    departs = {Scope.LEANER: not run.exact, Scope.FOLDED: run.kind == "folded", Scope.SMALLER: not is_full_size}
    scopes = [scope for scope, applies in departs.items() if applies]
    return None if len(scopes) > 1 else next(iter(scopes), Scope.PAPER)


def nearest_first(findings: Iterable[Finding]) -> list[Finding]:
    """Within a scope, a finding against the claim comes before one for it."""
    return sorted(findings, key=lambda finding: ([*Scope, None].index(finding.scope), finding.holds))


def verdict(findings: Iterable[Finding]) -> str:
    """The nearest finding decides, whatever those further from the paper's setting show."""
    nearest = next(iter(nearest_first(findings)), None)
    if nearest is None or nearest.scope is None:
        return NO_EVIDENCE
    if not nearest.holds:
        return f"does not hold {nearest.scope.value}"
    return REPRODUCED if nearest.scope is Scope.PAPER else f"holds {nearest.scope.value}"
