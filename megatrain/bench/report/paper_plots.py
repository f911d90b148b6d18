"""The plots of the paper's tables and of the leads. Each one's title states what it shows."""

import math
import textwrap
from collections import Counter
from collections.abc import Sequence
from typing import Any, NamedTuple

import matplotlib
import pandas as pd
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.patches import Patch

from megatrain.bench.report import plots
from megatrain.bench.report.cells import HEADINGS, PAPER, PROJECTED, Plot, number, ratio, short_gpu
from megatrain.bench.report.paper import SPEED_UP, Shape

_GREY = "#6f7a86"
_MARKERS = "os^DvP<X>ph*"  # for lines that would otherwise look alike
_MEMORY_SYSTEMS = ("megatrain host", "reflow", "fsdp", "zero3")


class _Bar(NamedTuple):
    value: float
    kind: str  # measured, folded, PROJECTED or PAPER
    system: str
    text: str


@matplotlib.rc_context(plots.STYLE)
def experiment_plot(ours: pd.DataFrame, theirs: pd.DataFrame, shape: Shape) -> Plot | None:
    """Each of `ours` has the `paper_figure` that stands beside it, or NaN."""
    ours = ours.assign(figure=ours[shape.metrics[0]])
    ours = ours[(ours["status"] == "ok") & ours["figure"].notna()]
    if ours.empty:
        return None
    if shape.numeric:
        return _lines(ours, theirs, shape)
    groups = []
    for run in ours.itertuples():
        is_variant = shape.experiment == "ablation" and ours["case"].is_unique
        bars = [_Bar(run.figure, run.kind, run.system, number(run.figure))]
        if not math.isnan(run.paper_figure):
            bars.append(_Bar(run.paper_figure, PAPER, run.system, run.paper_cell))
        groups.append((run.case if is_variant else f"{run.case}  {run.system}\n{run.setting}", bars))
    return plots.drawn(_grouped_bars(groups, _message(ours, shape), HEADINGS[shape.metrics[0]]))


@matplotlib.rc_context(plots.STYLE)
def memory_plot(figures: dict[tuple[str, str], tuple[float, str]], cases: Sequence[str]) -> Plot | None:
    """`figures` has the GB and their kind for each case and system."""
    groups = []
    for case in cases:
        found = [(system, *figures[case, system]) for system in _MEMORY_SYSTEMS if (case, system) in figures]
        groups.append((case, [_Bar(gb, kind, system, f"{number(gb)}  {system}") for system, gb, kind in found]))
    engine, zero3 = ("{:,.0f} GB ({})".format(*figures["120b", system]) for system in ("megatrain host", "zero3"))
    message = f"120b takes the engine {engine} of RAM, and zero3 {zero3}"
    return plots.drawn(_grouped_bars([group for group in groups if group[1]], message, HEADINGS["host_gb"]))


@matplotlib.rc_context(plots.STYLE)
def lead_plot(rows: Sequence[tuple[pd.DataFrame, pd.DataFrame]]) -> Plot | None:
    """Each row has the runs of every peer, and those of the fastest."""
    if not rows:
        return None
    groups = []
    for runs, best in rows:
        first, bars = runs.iloc[0], []
        for system in dict.fromkeys([best["system"].iloc[0], "zero3"]):
            if not (own := runs.loc[runs["system"] == system, "lead"]).empty:
                text = f"{ratio(own.median())} over {system}, {len(own)} run{'s' if len(own) > 1 else ''}"
                bars.append(_Bar(own.median(), "measured", system, text))
        groups.append((f"{first['setting']}\n{short_gpu(first['hardware'])}, {first['host']}".rstrip(", "), bars))
    message = f"The engine is {_span([bars[0].value for _, bars in groups], '.2f')} times as fast as its fastest peer"
    figure = _grouped_bars(groups, message, "The engine's speed over the peer's", has_legend=False, room=1.5)
    axes = figure.axes[0]
    axes.axvline(1, color="#222222", linewidth=1, zorder=0, label="equal speed")
    axes.axvline(SPEED_UP, color=_GREY, linestyle="--", zorder=0, label=f"the paper's {SPEED_UP}x over zero3 at 14B")
    figure.legend(loc="outside lower center", ncols=2, frameon=False)
    return plots.drawn(figure)


@matplotlib.rc_context(plots.STYLE)
def lead_by_depth_plot(runs: pd.DataFrame) -> Plot | None:
    """Of the runs of stock ZeRO-3, each with the engine's `lead` over it."""
    if runs.empty:
        return None
    figure = Figure(figsize=(9, 4.2), layout="constrained")
    axes, colour = figure.add_subplot(), plots.colour("megatrain host")
    leads = runs.groupby(["hardware", "host", "layers"], as_index=False).agg(lead=("lead", "median"))
    highest = leads.groupby("layers")["lead"].max()
    for marker, ((hardware, host), own) in zip(_MARKERS, leads.groupby(["hardware", "host"]), strict=False):
        label = f"{short_gpu(str(hardware))}, {host}".rstrip(", ")
        axes.plot(own["layers"], own["lead"], color=colour, marker=marker, label=label)
        for layers, lead in zip(own["layers"], own["lead"], strict=True):
            _label_point(axes, ratio(lead), (layers, lead), colour, is_above=lead == highest[layers])
    axes.plot(48, SPEED_UP, color=_GREY, marker="o", markerfacecolor="white", linestyle="", label=PAPER)
    _label_point(axes, ratio(SPEED_UP), (48, SPEED_UP), _GREY, is_above=False)
    axes.axhline(1, color="#222222", linewidth=1, zorder=0, label="equal speed")
    axes.set_xscale("log", base=2)
    ticks = sorted({*leads["layers"], 48})
    axes.set_xticks(ticks, [number(tick) for tick in ticks])
    axes.set(xlabel="Layers", ylabel="The engine's speed over zero3's", ylim=(0, 1.15 * max(SPEED_UP, *highest)))
    depths, span = _span(list(leads["layers"]), ".0f"), _span(list(leads["lead"]), ".2f")
    _title(figure, f"At {depths} layers the engine is {span} times as fast as ZeRO-3. The paper has {SPEED_UP}")
    figure.legend(loc="outside lower center", ncols=3, frameon=False)
    return plots.drawn(figure)


@matplotlib.rc_context(plots.STYLE)
def score_plot(ours: pd.DataFrame, theirs: pd.DataFrame) -> Plot:
    """Each row of both has a `task`, a `system` and its exact match in `points`. A task's first system is its zero."""
    scores = pd.concat([ours.sort_values("task", kind="stable").assign(kind="measured"), theirs.assign(kind=PAPER)])
    rows = list(scores.groupby(["kind", "task", "system"], sort=False)["points"])[: plots.MOST_BARS]
    figure = Figure(figsize=(9, 0.32 * len(rows) + 1.5), layout="constrained")
    axes, labels = figure.add_subplot(), []
    zeros: dict[tuple[object, object], float] = {}
    for place, ((kind, task, system), points) in enumerate(rows):
        gaps = points - zeros.setdefault((kind, task), points.mean())
        colour = _GREY if kind == PAPER else plots.colour(str(system))
        style: dict[str, Any] = {"color": colour, "markerfacecolor": "white" if kind == PAPER else colour}
        axes.plot(gaps.sort_values(), [place] * len(gaps), marker="o", linewidth=1, **style)
        seeds = f", the mean of {len(points)}" if len(points) > 1 else ""
        _write(axes, f"{points.mean():.2f}%{seeds}", (gaps.max(), place), (8, 0), va="center")
        whose = "The paper, " if kind == PAPER else ""
        labels.append(f"{whose}{plots.fitted(str(task), 50)}: {plots.fitted(str(system), 40)}")
    axes.set_yticks(range(len(rows)), labels)
    axes.axvline(0, color="#222222", linewidth=1, zorder=0)
    axes.set(
        xlabel="Points of exact match from the engine's mean. A dot is the run of one seed",
        ylim=(len(rows) - 0.5, -0.5),
    )
    axes.margins(x=0.4)
    axes.tick_params(axis="y", length=0)
    means = (side.groupby(["task", "system"])["points"].mean().groupby("task") for side in (ours, theirs))
    gap, papers_gap = ((side.max() - side.min()).max() for side in means)
    _title(figure, f"The systems' mean scores lie within {gap:.2f} points, and the paper's within {papers_gap:.2f}")
    return plots.drawn(figure)


def _grouped_bars(
    groups: list[tuple[str, list[_Bar]]], message: str, axis: str, has_legend: bool = True, room: float = 1.25
) -> Figure:
    """`room` is the width of the axes over the longest bar, which leaves space for its text."""
    groups = groups[: plots.MOST_BARS]
    slots = [max(2, len(bars)) + 0.7 for _, bars in groups]  # a label has up to two lines
    figure = Figure(figsize=(9, 0.19 * sum(slots) + 1.4), layout="constrained")
    axes = figure.add_subplot()
    middles = [sum(slots[:index]) + size / 2 for index, size in enumerate(slots)]
    for middle, (_, bars) in zip(middles, groups, strict=True):
        for index, bar in enumerate(bars):
            place = middle + index - (len(bars) - 1) / 2
            axes.barh(place, bar.value, height=0.85, **_bar_style(bar.kind, plots.colour(bar.system)))
            _write(axes, plots.fitted(bar.text, 50), (bar.value, place), (4, 0), va="center")
    axes.set_yticks(middles, ["\n".join(plots.fitted(line, 55) for line in label.splitlines()) for label, _ in groups])
    longest = max(bar.value for _, bars in groups for bar in bars)
    axes.set(xlabel=axis, xlim=(0, room * longest or 1), ylim=(sum(slots), 0))
    axes.tick_params(axis="y", length=0)
    _title(figure, message)
    if has_legend:
        kinds = dict.fromkeys(bar.kind for _, bars in groups for bar in bars)
        patches = [Patch(label=kind, **_bar_style(kind, plots.colour("megatrain host"))) for kind in kinds]
        figure.legend(handles=patches, loc="outside lower center", ncols=len(patches), frameon=False)
    return figure


def _bar_style(kind: str, colour: str) -> dict[str, Any]:
    styles: dict[str, dict[str, Any]] = {
        "folded": {"facecolor": f"{colour}55", "edgecolor": colour},
        PROJECTED: {"facecolor": "white", "edgecolor": colour, "linestyle": "--"},
        PAPER: {"facecolor": "white", "edgecolor": _GREY, "hatch": "////"},
    }
    return styles.get(kind, {"facecolor": colour, "edgecolor": colour})


def _lines(ours: pd.DataFrame, theirs: pd.DataFrame, shape: Shape) -> Plot:
    """Of the paper's systems, only those that we ran are drawn."""
    metric = shape.metrics[0]
    systems = {"megatrain host", *ours["system"]}
    theirs = theirs[theirs["system"].isin(systems) & theirs[metric].notna()]
    runs = pd.concat([ours, theirs.assign(kind=PAPER, figure=theirs[metric])], ignore_index=True)
    runs = runs.assign(place=runs["case"].astype(float)).sort_values("place", kind="stable")
    figure = Figure(figsize=(9, 4.2), layout="constrained")
    axes = figure.add_subplot()
    every_series = list(runs.groupby(["kind", "hardware", "system"]))[: plots.MOST_PANELS]
    looks: Counter[tuple[str, str]] = Counter()
    highest = runs.groupby("place")["figure"].max()
    for (kind, hardware, system), series in every_series:
        colour = _GREY if kind == PAPER else plots.colour(system)
        style: dict[str, Any] = {"color": colour, "marker": _MARKERS[looks[colour, kind]]}
        looks[colour, kind] += 1
        if kind in (PAPER, "folded"):
            style |= {"linestyle": "--" if kind == PAPER else ":", "markerfacecolor": "white"}
        label = plots.fitted(f"{system}, {short_gpu(hardware)} ({kind})", 60)
        axes.plot(series["place"], series["figure"], label=label, **style)
        for run in series.itertuples() if len(every_series) <= 3 else ():  # more lines leave no room for figures
            text = number(run.figure) + (" (doubtful)" if run.caveat == "doubtful" else "")
            _label_point(axes, text, (run.place, run.figure), colour, is_above=run.figure == highest[run.place])
    if shape.experiment == "long_context":
        axes.set_xscale("log", base=2)
    ticks = sorted(set(runs["place"]))
    axes.set_xticks(ticks, [number(tick) for tick in ticks])
    axes.set(xlabel=shape.axis, ylabel=HEADINGS[metric], ylim=(0, 1.12 * runs["figure"].max() or 1))
    _title(figure, _message(ours, shape))
    figure.legend(loc="outside lower center", ncols=2, frameon=False)
    return plots.drawn(figure)


def _message(ours: pd.DataFrame, shape: Shape) -> str:
    """What the engine's runs show beside the paper's, where there are enough of them to say it."""
    paired = ours[ours["system"].str.startswith("megatrain") & (ours["paper_figure"] > 0) & (ours["figure"] > 0)]
    paired = paired[~paired["paper_is_doubtful"]]
    if paired.empty:
        peers = ours[~ours["system"].str.startswith("megatrain") & ours["lead"].notna()]
        if peers.empty:
            return shape.title
        names = plots.fitted(" and ".join(peers["system"].unique()), 100)
        return f"The engine is {_span(list(peers['lead']), '.2f')} times as fast as {names}"
    if shape.experiment == "long_context":
        run = paired.iloc[-1]
        seconds = f"{number(run['figure'])} seconds, and in the paper {number(run['paper_figure'])}"
        return f"At {number(run['seq_len'])} tokens a step takes {seconds}"
    alike = ["hardware", "kind", "batch", *(["system"] if shape.numeric else [])]
    sweep = max((group for _, group in paired.groupby(alike)), key=len)
    if shape.experiment == "ablation":
        sweep = sweep[sweep["case"].isin(["everything on", "no double buffering"])]
    if (shape.numeric or shape.experiment == "ablation") and sweep["case"].nunique() > 1:
        first, last = sweep.iloc[0], sweep.iloc[-1]
        kept, papers = (last[column] / first[column] for column in ("figure", "paper_figure"))
        change = f"{shape.axis} {first['case']} to {last['case']}" if shape.numeric else "Without double buffering"
        engine = "the folded engine" if last["kind"] == "folded" else "the engine"
        return f"{change}: {engine} keeps {kept:.0%} of its rate, and the paper {papers:.0%}"
    ours_tflops, papers_tflops = (_span(list(paired[column]), ",.0f") for column in ("figure", "paper_figure"))
    return f"The engine reaches {ours_tflops} TFLOPS, and the paper {papers_tflops} on other hardware"


def _span(values: list[float], style: str) -> str:
    return " to ".join(dict.fromkeys(f"{value:{style}}" for value in (min(values), max(values))))


def _title(figure: Figure, message: str) -> None:
    figure.suptitle(textwrap.fill(message, 90), x=0.01, ha="left", fontsize=11, weight="bold")


def _label_point(axes: Axes, text: str, point: tuple[float, float], colour: str, is_above: bool) -> None:
    _write(axes, text, point, (0, 7 if is_above else -15), ha="center", color=colour)


def _write(axes: Axes, text: str, point: tuple[float, float], offset: tuple[int, int], **style: Any) -> None:
    backing = {"facecolor": "white", "edgecolor": "none", "pad": 0.5}
    axes.annotate(text, point, xytext=offset, textcoords="offset points", bbox=backing, **style)
