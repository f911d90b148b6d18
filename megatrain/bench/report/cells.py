"""How runs are named, ordered, compared and written in a table."""

import math
import re
from collections.abc import Iterable
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

import pandas as pd

from megatrain.bench.report.pooling import current, pooled
from megatrain.bench.report.runs import plain_text
from megatrain.config.schema import SYSTEMS

MISSING = "not run"
EMPTY = "-"
PAPER = "paper, second-hand"
PROJECTED = "projected"
LACKED_CORES = "lacked cores"
COMMIT = "Commit"  # the heading of a column that `with_its_commit` may move into the note
GROUP = ["machine", "workload"]  # ratios are formed only among runs that agree on these

HEADINGS = {
    "batch": "Batch",
    "tokens_per_second": "Tokens/s",
    "step_seconds": "Step seconds",
    "tflops": "TFLOPS",
    "tflops_paper": "TFLOPS (paper's count)",
    "host_gb": "Host GB",
    "gpu_gb": "GPU GB",
    "micro_batch": "Micro-batch",
}
_ALWAYS_SHOWN = (
    "model.width",
    "data.path",
    "data.lengths",
    "parallel.ranks",
    "parallel.machines",
    "memory.gpu_gb",
    "memory.host_gb",
    "data.pack",
)


class Plot(NamedTuple):
    svg: bytes
    pdf: bytes


@dataclass(frozen=True)
class Table:
    name: str  # of its files
    title: str
    note: str
    cells: pd.DataFrame  # of text
    label_columns: int  # how many of the first columns say what a row is
    plot: Plot | None = None


def commit_cell(commits: Iterable[str]) -> str:
    """Each hash is shortened, and keeps any mark that follows it."""
    return ", ".join(sorted({commit[:7] + commit[40:] for commit in commits if commit})) or EMPTY


def with_its_commit(table: Table) -> Table:
    """A table from one commit names it once, in its note. Any other keeps the commits of each row."""
    if COMMIT not in table.cells or table.cells[COMMIT].nunique() > 1:
        return table
    commit, cells = table.cells[COMMIT].iloc[0], table.cells.drop(columns=COMMIT)
    note = table.note if commit == EMPTY else f"The runs are from commit {commit}. {table.note}"
    return replace(table, note=note, cells=cells, label_columns=min(table.label_columns, cells.shape[1]))


def short_gpu(hardware: str) -> str:
    return re.sub(r" \d+GB HBM\w*$", "", hardware)


def number(value: float) -> str:
    if math.isnan(value):
        return EMPTY
    return f"{value:,.0f}" if abs(value) >= 100 or value == int(value) else f"{value:.3g}"


def cell(run: Any, metric: str, with_steps: bool = True) -> str:
    """A figure with the range of its runs, or of a single run's steps. Or why there is none."""
    if run.status != "ok":
        return run.status.replace("_", " ")
    value = getattr(run, metric)
    text = number(value)
    count = f"; {run.runs:.0f} runs" if getattr(run, "runs", 1) > 1 else ""
    if (spread := step_spread(run, metric)) and (count or (with_steps and spread[0] != spread[1])):
        text += f" ({number(spread[0])} to {number(spread[1])}{count})"
    text += computed_note(run, metric)
    caveat = getattr(run, "caveat", None)
    if getattr(run, "lacked_cores", None) is True and not metric.endswith("_gb"):
        caveat = f"{caveat}; {LACKED_CORES}" if isinstance(caveat, str) else LACKED_CORES
    return f"{text} ({caveat})" if isinstance(caveat, str) and not math.isnan(value) else text


def computed_note(run: Any, metric: str) -> str:
    """What stands beside a rate of tokens that were not all computed."""
    share = getattr(run, "computed_share", 1)
    return f" ({share:.0%} computed)" if metric == "tokens_per_second" and share < 1 else ""


def metric_cells(run: Any, metrics: tuple[str, ...]) -> dict[str, str]:
    """One row's figures. A run without a result says so once."""
    if run.status != "ok":
        return {HEADINGS[metric]: cell(run, metric) if metric == metrics[0] else EMPTY for metric in metrics}
    return {
        HEADINGS[metric]: cell(run, metric)
        if metric == "step_seconds"
        else number(getattr(run, metric)) + computed_note(run, metric)
        for metric in metrics
    }


def step_spread(run: Any, metric: str) -> tuple[float, float] | None:
    """The metric at the pace of the run's fastest and slowest timed step, the lower first."""
    if math.isnan(run.fastest_step) or metric.endswith("_gb"):
        return None
    if metric == "step_seconds":
        return run.fastest_step, run.slowest_step
    work = getattr(run, metric) * run.step_seconds
    return work / run.slowest_step, work / run.fastest_step


def system_name(label: str) -> str:
    return label.replace(",", " ").partition(" ")[0]


def system_order(system: str) -> tuple[int, bool, str]:
    name = system_name(system)
    return [*SYSTEMS, name].index(name), system.startswith("megatrain auto"), system


def speed_ups(runs: pd.DataFrame, placement: str) -> pd.Series:
    """For each run, how many times as fast the engine's median was on the same machine and workload.

    A run that lacked its cores is on neither side of any ratio.
    """
    finished = runs[(runs["status"] == "ok") & ~runs["lacked_cores"]]
    engines = finished[finished["system"].str.startswith(f"megatrain {placement}")]
    engines = pooled(engines[engines["exact"]])  # as the baselines are
    # Among several, the one with the least set by hand stands for the engine.
    plainest = engines.sort_values("system", key=lambda labels: labels.str.len(), kind="stable").drop_duplicates(GROUP)
    engine_speed = {(run.machine, run.workload): (run.system, run.tokens_per_second) for run in plainest.itertuples()}
    ratios = pd.Series(math.nan, index=runs.index)
    for run in finished.itertuples():
        system, engine = engine_speed.get((run.machine, run.workload), (run.system, math.nan))
        if system != run.system:
            ratios[run.Index] = engine / run.tokens_per_second
    return ratios


def median_speed_ups(runs: pd.DataFrame) -> pd.Series:
    """For each current run, host placement's median speed-up over the equal runs on its kind of GPU."""
    runs = current(runs)
    equal = runs.assign(speed_up=speed_ups(runs, "host")).groupby(["hardware", "workload", "system"])
    return equal["speed_up"].transform("median")


def ratio(value: float) -> str:
    return EMPTY if math.isnan(value) else f"{value:.2f}x"


def ratio_with_range(values: pd.Series) -> str:
    spread = f" ({values.min():.2f} to {values.max():.2f}; {len(values)} runs)" if len(values) > 1 else " (1 run)"
    return ratio(values.median()) + spread


def labelled(runs: pd.DataFrame) -> pd.DataFrame:
    """Add `source` and `setting`, which between them tell apart any two groups of runs."""
    plain = pd.Series([_setting(run) for run in runs.itertuples()], index=runs.index)
    settings = plain.copy()
    for _, alike in runs.groupby([runs["machine"], plain]):
        keys = sorted({key for values in alike["settings"] for key in values})
        differing = [key for key in keys if len({repr(values.get(key)) for values in alike["settings"]}) > 1]
        for index, values in alike["settings"].items():
            settings[index] += "".join(f", {key}={values.get(key, 'default')}" for key in differing)
    return runs.assign(
        source=runs["hardware"] + ", machine " + runs["machine"].str[:6], setting=settings.map(plain_text)
    )


def _setting(run: Any) -> str:
    settings = run.settings
    parts = [run.model]
    if settings.get("model.layers") not in (None, settings.get("model.shape.num_hidden_layers")):
        parts.append(f"{number(run.layers)} layer{'' if run.layers == 1 else 's'}")
    parts.append(f"{number(run.batch)} x {number(run.seq_len)} tokens")
    parts += [f"{key}={settings[key]}" for key in _ALWAYS_SHOWN if key in settings]
    return ", ".join(parts if settings["kind"] == "measured" else [*parts, settings["kind"]])
