"""Fills the tables of a page. Each stands between `<!-- table: NAME -->` and `<!-- end -->`."""

import re
from pathlib import Path

from publishing import capabilities, comparisons, front_page, models, reruns, scaling, tables
from publishing.records import ROOT

PAGES = [ROOT / "README.md", *(ROOT / f"docs/{name}.md" for name in ("results", "baselines", "models", "several-gpus"))]

_MAKERS = (tables, comparisons, capabilities, front_page, scaling, models, reruns)
_TABLE = re.compile(r"(<!-- table: (\w+) -->\n).*?(<!-- end -->)", re.DOTALL)


def with_current_tables(page: Path) -> str:
    return _TABLE.sub(lambda found: f"{found[1]}{_markdown(found[2])}\n{found[3]}", page.read_text())


def _markdown(name: str) -> str:
    rows = list(next(getattr(module, name) for module in _MAKERS if hasattr(module, name))())
    lines = [
        "|" + "".join(f" {cell} |" if cell else " |" for cell in cells)
        for cells in (rows[0], *([row.get(heading) for heading in rows[0]] for row in rows))
    ]
    return "\n".join([lines[0], "|---" * len(rows[0]) + "|", *lines[1:], ""])
