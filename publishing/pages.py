"""Fills the tables of a page. Each stands between `<!-- table: NAME -->` and `<!-- end -->`."""

import re
from collections.abc import Iterable
from pathlib import Path

from megatrain.bench.report.cells import COMMIT
from publishing import capabilities, comparisons, front_page, models, scaling, tables
from publishing.records import ROOT

PAGES = [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))]

_MAKERS = (tables, comparisons, capabilities, front_page, scaling, models)
_TABLE = re.compile(r"(<!-- table: (\w+) -->\n).*?(<!-- end -->)", re.DOTALL)


def with_current_tables(page: Path) -> str:
    def filled(found: re.Match[str]) -> str:
        make = next(getattr(module, found[2]) for module in _MAKERS if hasattr(module, found[2]))
        return f"{found[1]}{markdown(found[2], make())}\n{found[3]}"

    return _TABLE.sub(filled, page.read_text())


def markdown(name: str, cells: Iterable[dict[str, str]]) -> str:
    """A table of measurements is one snapshot, and its commit stands below it."""
    rows = list(cells)
    commits = {row[COMMIT] for row in rows if COMMIT in row}
    if len(commits) > 1:
        raise ValueError(f"The table {name} mixes the commits {', '.join(sorted(commits))}. Replace it whole.")
    headings = [heading for heading in rows[0] if heading != COMMIT]
    lines = [headings, *([row.get(heading, "") for heading in headings] for row in rows)]
    header, *body = ("|" + "".join(f" {cell} |" if cell else " |" for cell in line) for line in lines)
    caption = ["", f"Measured at {commits.pop()}."] if commits else []
    return "\n".join([header, "|---" * len(headings) + "|", *body, *caption, ""])
