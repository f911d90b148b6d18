"""Writes tables as Markdown, CSV, LaTeX and HTML. Whatever a record says stays plain text in each."""

import base64
import re
from collections.abc import Iterable, Sequence
from importlib.resources import files

import jinja2
import pandas as pd

from megatrain.bench.report.cells import EMPTY, MISSING, Table

_LATEX = str.maketrans(
    {character: f"\\{character}" for character in "#$%&_{}"}
    | {"[": "{[}", "]": "{]}", "*": "{*}"}  # after a line break, they would be read as its arguments
    | {"\\": r"\textbackslash{}", "~": r"\textasciitilde{}", "^": r"\textasciicircum{}"}
    | {"<": r"\textless{}", ">": r"\textgreater{}", "|": r"\textbar{}"}
)
_MARKUP = re.compile(r"[\\`*\[\]<>|&~$!#]|(?<![A-Za-z0-9])_|_(?![A-Za-z0-9])|:(?=//)")


def markdown(title: str, paragraphs: Sequence[str], tables: Sequence[Table], linked: Sequence[Table] = ()) -> str:
    def text(value: str) -> str:
        return _MARKUP.sub(lambda found: f"\\{found[0]}", value)

    def row(values: Iterable[str]) -> str:
        return f"| {' | '.join(map(text, values))} |"

    blocks = [f"# {title}"]
    for table in tables:
        blocks += [f"## {table.title}", text(table.note)]
        if table.plot:
            blocks.append(f"![{table.title}]({table.name}.svg)")
        if not table.cells.empty:
            rule = ["---"] * table.label_columns + ["---:"] * (table.cells.shape[1] - table.label_columns)
            blocks.append("\n".join([row(table.cells.columns), row(rule), *map(row, table.cells.to_numpy())]))
    if linked:
        blocks += ["## Further tables", "\n".join(f"- [{table.title}]({table.name}.csv)" for table in linked)]
    return "\n\n".join([*blocks, "## How to read this", *map(text, paragraphs)]) + "\n"


def csv(frame: pd.DataFrame) -> str:
    def text(value: object) -> object:
        """A spreadsheet would run a cell that starts like a formula."""
        risky = isinstance(value, str) and value != EMPTY and value.lstrip().startswith(("=", "+", "-", "@"))
        return f"'{value}" if risky else value

    return frame.map(text).rename(columns=text).to_csv(index=False, lineterminator="\n")


def latex(table: Table) -> str:
    """A table environment that needs the booktabs package."""

    def row(values: Iterable[str]) -> str:
        return " & ".join(value.translate(_LATEX) for value in values) + r" \\"

    alignment = ("l" * table.label_columns).ljust(table.cells.shape[1], "r")
    lines = [
        r"\begin{table}",
        rf"\caption{{{f'{table.title}. {table.note}'.translate(_LATEX)}}}",
        rf"\begin{{tabular}}{{{alignment}}}",
        r"\toprule",
        row(table.cells.columns),
        r"\midrule",
        *map(row, table.cells.to_numpy()),
        r"\bottomrule",
        r"\end{tabular}",
        r"\end{table}",
    ]
    return "\n".join(lines) + "\n"


def html(title: str, paragraphs: Sequence[str], tables: Sequence[Table]) -> str:
    """One page that loads nothing from elsewhere."""
    environment = jinja2.Environment(autoescape=True, trim_blocks=True, lstrip_blocks=True)
    environment.filters["base64"] = lambda image: base64.b64encode(image).decode()
    template = environment.from_string(
        files("megatrain.bench.report").joinpath("page.html").read_text(encoding="utf-8")
    )
    return template.render(title=title, paragraphs=paragraphs, tables=tables, gaps=(EMPTY, MISSING))
