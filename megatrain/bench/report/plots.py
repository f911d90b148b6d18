"""Plots of our own runs, and what every plot shares. Each is drawn as SVG and PDF."""

import io
import math
import textwrap
import warnings
from collections.abc import Sequence
from typing import Any

import matplotlib
import pandas as pd
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.transforms import Bbox

from megatrain.bench.report.cells import HEADINGS, Plot, number, step_spread
from megatrain.hardware.lanes import LANES

MOST_PANELS = 12
MOST_BARS = 60

STYLE: Any = {
    "font.size": 9,
    "axes.spines.top": False,
    "axes.spines.right": False,
    "text.parse_math": False,  # a name with dollar signs is text
    "pdf.fonttype": 42,  # TrueType, which journals ask for
    "svg.hashsalt": "megatrain",  # the same records give the same file
}
_COLOURS = {
    "megatrain host": "#0b62b8",
    "megatrain auto": "#56b4e9",
    "zero3_tuned": "#d55e00",
    "zero3": "#e69f00",
    "reflow": "#cc79a7",
    "infinity": "#8c6d31",
    "fsdp": "#009e73",
}
_STORING_COLOURS = {
    ("adafactor", "weights=bf16"): "#7a1f1f",
    ("adafactor",): "#e0524d",
    ("moments=int8",): "#2bb5a0",
    ("weights=bf16",): "#7b5cd6",
    ("fp8=True",): "#c9b800",
}
_LANE_COLOURS = ("#0b62b8", "#d55e00", "#e69f00", "#009e73", "#56b4e9", "#7b5cd6", "#cc79a7")

Panel = tuple[str, list[str], pd.DataFrame]  # a title, a label for each bar, and its runs


@matplotlib.rc_context(STYLE)
def comparison_plot(groups: Sequence[pd.DataFrame]) -> Plot | None:
    panels = []
    for runs in groups:
        first = runs.iloc[0]
        title = f"{first['setting']}\n{first['source']}"
        panels.append((title, list(runs["system"]), runs))
    return _bars(panels, "tokens_per_second")


@matplotlib.rc_context(STYLE)
def loss_plot(groups: Sequence[tuple[str, pd.DataFrame]]) -> Plot | None:
    """Curves that agree hide each other, so each is drawn thinner than the one below it."""
    groups = [(title, runs[runs["losses"].map(bool)]) for title, runs in groups if runs["losses"].map(bool).any()]
    groups = groups[:MOST_PANELS]
    if not groups:
        return None
    figure = Figure(figsize=(9, 3.6 * len(groups)), layout="constrained")
    for axes, (title, runs) in zip(figure.subplots(len(groups), squeeze=False)[:, 0], groups, strict=True):
        for index, run in enumerate(runs.head(MOST_PANELS).itertuples()):
            steps = [run.first_step + number for number in range(1, len(run.losses) + 1)]
            style: dict[str, Any] = {"linewidth": 6 * 0.55**index + 0.3, "label": fitted(run.system, 90)}
            axes.plot(steps, run.losses, color=colour(run.system), **style)
        axes.set(xlabel="Step", ylabel="Training loss")
        losses = runs.loc[runs["eval_loss"] > 0, "eval_loss"]
        outcome = ""
        if len(losses) > 1:
            outcome = f"The held-out losses end within {losses.max() / losses.min() - 1:.2%} of each other\n"
        axes.set_title(outcome + fitted(title, 100), loc="left", fontsize=11, weight="bold")
        axes.legend(frameon=False)
    return drawn(figure)


@matplotlib.rc_context(STYLE)
def timeline_plot(timelines: Sequence[tuple[str, list[tuple[str, float, float]]]]) -> Plot | None:
    """Each has a title, and spans of a lane, a start and an end. A lane's spans alternate in shade."""
    timelines = timelines[:MOST_PANELS]
    if not timelines:
        return None
    figure = Figure(figsize=(10, 2.1 * len(timelines)), layout="constrained")
    for axes, (title, spans) in zip(figure.subplots(len(timelines), squeeze=False)[:, 0], timelines, strict=True):
        origin = min(start for _, start, _ in spans)
        for place, (lane, colour) in enumerate(zip(LANES, _LANE_COLOURS, strict=True)):
            bars = sorted((start - origin, end - start) for name, start, end in spans if name == lane)
            axes.broken_barh(bars, (place - 0.4, 0.8), facecolors=[colour, f"{colour}99"], linewidth=0)
        axes.set_yticks(range(len(LANES)), LANES)
        axes.set(xlabel="Seconds", xlim=(0, None), ylim=(len(LANES) - 0.4, -0.6))
        axes.set_title(fitted(title, 110), loc="left", fontsize=9, weight="bold")
        axes.tick_params(axis="y", length=0)
    return drawn(figure)


def _bars(panels: list[Panel], metric: str) -> Plot | None:
    finished = [panel for panel in panels if (panel[2]["status"] == "ok").any()]
    if not (panels := finished[:MOST_PANELS]):
        return None
    rows = [panels[first : first + 2] for first in range(0, len(panels), 2)]
    slots = [min(MOST_BARS, max(len(labels) for _, labels, _ in row)) for row in rows]
    figure = Figure(figsize=(6 * len(rows[0]), sum(0.3 * count + 1 for count in slots)), layout="constrained")
    grid = figure.add_gridspec(len(rows), len(rows[0]), height_ratios=slots)
    if len(finished) > len(panels):
        figure.supxlabel(f"These are the first {len(panels)} of {len(finished)} comparisons. The table has them all.")
    for index, (title, labels, runs) in enumerate(panels):
        axes = figure.add_subplot(grid[divmod(index, 2)])
        ends = [_bar(axes, place, run, metric) for place, run in enumerate(runs.head(MOST_BARS).itertuples())]
        wrapped = [textwrap.fill(label, 42, max_lines=2, placeholder="...") for label in labels[:MOST_BARS]]
        axes.set_yticks(range(len(ends)), wrapped, linespacing=1)
        axes.set(ylim=(slots[index // 2] - 0.4, -0.6), xlim=(0, 1.2 * max(ends) or 1), xlabel=HEADINGS[metric])
        axes.set_title(
            "\n".join(fitted(line, 60) for line in title.splitlines()), loc="left", fontsize=9, weight="bold"
        )
        axes.tick_params(axis="y", length=0)
    return drawn(figure)


def _bar(axes: Axes, place: int, run: Any, metric: str) -> float:
    """Draw one run with a whisker for its range, and return where its bar ends."""
    value, end, text = getattr(run, metric), 0.0, run.status.replace("_", " ")
    if run.status == "ok" and not math.isnan(value):
        axes.barh(place, value, color=colour(run.system))
        end, text = value, number(value)
        if spread := step_spread(run, metric):
            axes.plot(spread, [place, place], color="#222222", linewidth=1, marker="|", markersize=5)
            end = spread[1]
    axes.annotate(text, (end, place), xytext=(4, 0), textcoords="offset points", va="center", fontsize=8)
    return end


def colour(system: str) -> str:
    storing = (colour for words, colour in _STORING_COLOURS.items() if all(word in system for word in words))
    return next(storing, None) or next(
        (colour for name, colour in _COLOURS.items() if system.startswith(name)), "#888888"
    )


def fitted(text: str, most: int) -> str:
    return text if len(text) <= most else text[: most - 3] + "..."


def drawn(figure: Figure) -> Plot:
    svg, pdf = io.BytesIO(), io.BytesIO()
    with warnings.catch_warnings(action="ignore", category=UserWarning):  # about glyphs that the font lacks
        figure.draw_without_rendering()
        figure.set_layout_engine("none")
        for axes in figure.axes:  # the layout's last digits vary from run to run, and the SVG's ids are hashes of them
            axes.set_position(Bbox(axes.get_position().get_points().round(6)))
        figure.savefig(svg, format="svg", bbox_inches="tight", metadata={"Date": None, "Creator": None})
        figure.savefig(pdf, format="pdf", bbox_inches="tight", metadata={"CreationDate": None, "Creator": None})
    return Plot(svg.getvalue(), pdf.getvalue())
