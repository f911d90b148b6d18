"""`task=report`, and the table that ends a sweep."""

import sys
from dataclasses import replace
from pathlib import Path

import pandas as pd

from megatrain.bench.report import (
    accuracy,
    capacity,
    claims,
    convergence,
    headline,
    lead_by_depth,
    learning,
    profiles,
    reach,
    writers,
)
from megatrain.bench.report.cells import Table, with_its_commit
from megatrain.bench.report.comparison import comparison_table, groups, problems_table
from megatrain.bench.report.paper import CITATION, SHAPES
from megatrain.bench.report.plots import comparison_plot
from megatrain.bench.report.pooling import current, drifted
from megatrain.bench.report.reproduction import paper_table
from megatrain.bench.report.runs import find_files, plain_text, read_runs
from megatrain.errors import InputError
from megatrain.launch.record import RESULTS

_TITLE = "MegaTrain report"
_NOT_EXACT = (
    "A run marked fp8=True, moments=int8, weights=bf16 or optim.name=adafactor is not the paper's full-precision "
    "AdamW, and no lead over a peer comes from it."
)
_BUSY = (
    "Some runs lacked their cores, which other work had taken, so no ratio is formed from them. "
    "Repeat them when the machine is quiet."
)
_FOLDED = "A folded run does all the work of a step, but its layers share their host state, so it learns nothing."
_MOST_ROWS = 16  # of a comparison that report.md shows
_MOST_CELLS = 32  # of a further table that report.md shows. It only links to a larger one


def write_report(results_dir: Path) -> Path:
    """Rebuild `results_dir/report` from the records under `results_dir`, and return its page."""
    runs, skipped = read_runs(find_files(results_dir))
    notes = [plain_text(f"Skipped {path.relative_to(results_dir)}: {reason}.") for path, reason in skipped.items()]
    for note in notes:
        print(note, file=sys.stderr)
    if runs.empty:
        raise InputError(
            f"There are no records in {results_dir}. Make some first, for example with: "
            "python run.py -m system=megatrain,zero3 model=tiny"
        )

    main, further = _tables(runs)
    paragraphs = [
        f"Made from {len(runs):,} record(s) of {runs['machine'].nunique():,} machine(s). A figure is the median of "
        "equal runs, with their range and count in brackets. Without a count it is one run, and a range is that of its "
        "steps. No ratio is formed across machines or unequal settings.",
        *(
            f"Machine {machine[:6]} drifted: the same work took clearly different times on it."
            for machine in drifted(runs)
        ),
        *([_FOLDED] if (runs["kind"] == "folded").any() else []),
        *([] if runs["exact"].all() else [_NOT_EXACT]),
        *([_BUSY] if current(_timed(runs))["lacked_cores"].any() else []),
        CITATION,
        *notes,
    ]
    linked = [table for table in further if table.cells.size > _MOST_CELLS]
    shown = [*main, *(table for table in further if table.cells.size <= _MOST_CELLS)]
    texts = {
        "index.html": writers.html(_TITLE, paragraphs, main + further),
        "report.md": writers.markdown(_TITLE, paragraphs, shown, linked),
        "runs.csv": writers.csv(runs.drop(columns=["options", "settings", "losses", "timeline"])),
    }
    contents = {name: text.encode() for name, text in texts.items()}
    for table in main + further:
        if not table.cells.empty:
            contents[f"{table.name}.csv"] = writers.csv(table.cells).encode()
            contents[f"{table.name}.tex"] = writers.latex(table).encode()
        if table.plot:
            contents |= {f"{table.name}.svg": table.plot.svg, f"{table.name}.pdf": table.plot.pdf}
    folder = results_dir / "report"
    _replace_files(folder, contents)
    _print(runs)
    print(f"Report: {folder / 'index.html'}, with Markdown, CSV, LaTeX and PDF beside it")
    return folder / "index.html"


def print_comparison(paths: list[Path]) -> None:
    runs, _ = read_runs(paths)
    if not runs.empty:
        _print(runs)


def _tables(runs: pd.DataFrame) -> tuple[list[Table], list[Table]]:
    """The claims and the paper's tables, and then all others. A short comparison counts among the first."""
    timed = _timed(runs)
    leads = _unless_empty(
        headline.headline_table(runs), lead_by_depth.lead_by_depth_table(runs), headline.auto_table(runs)
    )
    papers = [*(paper_table(shape, runs) for shape in SHAPES), accuracy.accuracy_table(runs)]
    main = [claims.claims_table(runs), *leads, *_unless_empty(learning.learning_table(runs)), *papers]
    further = [capacity.capacity_table(runs), convergence.convergence_table(runs), reach.reach_table(runs)]
    if not timed.empty:
        compared = [group for group in groups(timed) if group["status"].isin(RESULTS).sum() > 1]
        comparison = replace(comparison_table(timed), plot=comparison_plot(compared))
        if len(comparison.cells) <= _MOST_ROWS:
            main.insert(1, comparison)
        else:
            further.append(comparison)
        further.append(profiles.split_table(timed))
    further = _unless_empty(*further, problems_table(runs))
    return list(map(with_its_commit, main)), list(map(with_its_commit, further))


def _timed(runs: pd.DataFrame) -> pd.DataFrame:
    """The runs that are compared by speed, and not by what they learned."""
    return runs[~accuracy.is_accuracy(runs) & ~convergence.has_final_loss(runs)]


def _unless_empty(*tables: Table) -> list[Table]:
    return [table for table in tables if not table.cells.empty]


def _replace_files(folder: Path, contents: dict[str, bytes]) -> None:
    """Also removes an earlier report's tables that this one lacks, and leaves any other file alone."""
    names = ["comparison", "unfinished", accuracy.NAME, headline.NAME, headline.AUTO_NAME, profiles.NAME, reach.NAME]
    names += [capacity.NAME, convergence.NAME, learning.NAME, lead_by_depth.NAME]
    names += [shape.experiment + end for shape in SHAPES for end in ("", "_speed_up")]
    try:
        folder.mkdir(exist_ok=True)
        for name, content in contents.items():
            (folder / name).write_bytes(content)
        for name in {name + suffix for name in names for suffix in (".csv", ".tex", ".svg", ".pdf")} - contents.keys():
            (folder / name).unlink(missing_ok=True)
    except OSError as error:
        raise InputError(f"Cannot write the report to {folder}: {error.strerror}.") from error


def _print(runs: pd.DataFrame) -> None:
    if not (timed := _timed(runs)).empty:
        compared = comparison_table(timed).cells
        for (machine, workload), cells in compared.groupby(["Machine", "Workload"], sort=False):
            print(f"\n{workload} ({machine})\n{cells.iloc[:, 2:].to_string(index=False)}")
        if current(timed)["lacked_cores"].any():
            print(f"\n{_BUSY}")
    if convergence.has_final_loss(runs).any():
        print(f"\n{with_its_commit(convergence.convergence_table(runs)).cells.to_string(index=False)}")
    if accuracy.is_accuracy(runs).any():
        print(f"\n{with_its_commit(accuracy.accuracy_table(runs)).cells.to_string(index=False)}")
    print()
