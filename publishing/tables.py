"""Each function makes the table of the same name, as rows that map a heading to a cell."""

import re
from collections.abc import Iterator
from importlib.resources import files
from statistics import median
from typing import Any

import pandas as pd

from megatrain.bench.report.cells import ratio, speed_ups, system_order
from publishing import projections
from publishing.records import Record, gpu_of, precision_of, records_in, runs, steady_seconds

Rows = Iterator[dict[str, str]]

_ABLATIONS = {
    "none": ("", "everything on"),
    "one_weight_slot": ("weight_slots=1", "no double buffering"),
    "one_gradient_slot": ("gradient_slots=1", "no gradient buffers"),
    "interval_4": ("checkpoint_interval=4", ""),
    "no_overlap": ("overlap_update=False", ""),
    "no_compile": ("compile=False", ""),
}


def convergence() -> Rows:
    rows = []
    for record in records_in("convergence").values():
        config = record["config"]
        setting = "native PyTorch" if config["system"]["name"] == "native" else precision_of(record) or "exact"
        rows.append(
            (setting, config["optim"]["lr"], config["train"]["seed"], record["eval_losses"][-1], gpu_of(record))
        )
    rows.sort(key=lambda row: (row[0] != "native PyTorch", row[0] != "exact", "Adafactor" in row[0], row))
    for number, (setting, lr, seed, loss, gpu) in enumerate(rows):
        yield {
            "Setting": f"{setting}, seed {seed}" if seed else setting,
            "GPU": gpu,
            "Learning rate": f"{lr:g}",
            "Final loss": f"{loss:.4f}",
            "Gap to native": f"{loss / rows[0][3] - 1:+.2%}" if number else "",
        }


def depth() -> Rows:
    for run in _experiment("depth").sort_values("layers").itertuples():
        yield {"Layers": f"{run.layers:.0f}", **_folded_cells(run), **_paper("depth", f"{run.layers:.0f}")}


def width() -> Rows:
    for run in _experiment("width").query("kind == 'folded'").sort_values("width").itertuples():
        parameters = {"Parameters": f"{run.record['parameters'] / 1e9:.1f}B"}
        yield {"Width": f"{run.width:g}", **_folded_cells(run), **parameters, **_paper("width", f"{run.width:g}")}


def width_beside_the_baselines() -> Rows:
    for run in sorted(
        _experiment("width").query("kind != 'folded'").itertuples(),
        key=lambda run: (run.width, system_order(run.system)),
    ):
        yield {
            "Unfolded": f"`{run.system}`",
            "Width": f"{run.width:g}",
            "Tokens a second": _rate(run),
            "TFLOPS": f"{run.tflops_paper:.0f}",
            "Speed-up": _ratio(run.ratio),
            **memory_cells(run),
            **_paper("width", f"{run.width:g}", run.system),
        }


def ablation() -> Rows:
    found = {
        re.sub(r"megatrain host|, checkpoint_interval=1|, ", "", run.system): run
        for run in _experiment("ablation").itertuples()
    }
    for name, (switch, case) in _ABLATIONS.items():
        yield {"Ablation": f"`{name}`", **_folded_cells(found[switch]), **_paper("ablation", case)}


def options() -> Rows:
    found = runs()[runs()["file"].str[-11:-5].isin(records_in("options"))]
    for (batch, _), group in found.groupby(["batch", found["system"].str.partition(",")[0]]):
        default, *others = sorted(group.itertuples(), key=lambda run: ("," in run.system, run.system))
        for run in (default, *others):
            yield {
                "Rows": f"{batch:.0f}",
                "Run": f"`{run.system}`",
                "Tokens a second": _rate(run),
                "The default's gain over it": ""
                if run is default
                else f"{default.tokens_per_second / run.tokens_per_second - 1:.1%}",
            }


def small_cards() -> Rows:
    found = _experiment("small_gpu").itertuples()
    for run in sorted(found, key=lambda run: (run.gpu_cap_gb, run.record["parameters"], run.system)):
        card = "RTX 3090" if run.gpu_cap_gb == 24 else "RTX A6000"
        yield {
            "System and model": f"`{run.system.split()[0]}`, {run.model.upper()}",
            "Cap, GB": f"{run.gpu_cap_gb:.0f}",
            "Rows": f"{run.batch:.0f}",
            "Tokens a second": _rate(run),
            **memory_cells(run),
            "The paper's tokens a second": _paper_value("small_gpu", run.model, run.system, "tokens_per_second", card),
        }


def long_contexts() -> Rows:
    for run in _experiment("long_context").sort_values("seq_len").itertuples():
        yield {
            "Context": f"{run.seq_len / 1024:.0f}K",
            "Rows": f"{run.batch:.0f}",
            "Seconds a step": f"{run.step_seconds:.1f}",
            "The paper's": _paper_value("long_context", f"{run.seq_len:.0f}", run.system, "step_seconds"),
            "Tokens a second": _rate(run),
            "TFLOPS": f"{run.tflops:.0f}",
            **memory_cells(run),
        }


def contexts_beside_zero3() -> Rows:
    for length, pair in _experiment("context_reach").sort_values("system").groupby("seq_len"):
        both = dict(zip(("`megatrain`", "`zero3_tuned`"), pair.itertuples(), strict=True))
        yield {
            "Context": f"{length / 1024:.0f}K",
            "GPU": gpu_of(pair["record"].iloc[0]),
            **{f"{name}, tokens a second": _rate(run) for name, run in both.items()},
            "Speed-up": _ratio(both["`zero3_tuned`"].ratio),
            **{f"{name}, GPU GB": f"{run.gpu_gb:.1f}" if run.status == "ok" else "" for name, run in both.items()},
        }


def plan_against_the_runs() -> Rows:
    ours = [projections.project_engine(record) for record in projections.engine_runs().values()]
    with_state = [each for each in ours if each.has_host_state]
    ratios = {
        "The engine's GPU memory": [each.gpu for each in ours],
        "Its host memory, with state on the host": [each.host for each in with_state],
        "Its steady step": [each.step for each in ours],
        "The baselines' step": list(map(projections.project_baseline, projections.baseline_runs().values())),
    }
    for name, values in ratios.items():
        spread = {"Lowest": min(values), "Median": median(values), "Highest": max(values)}
        yield {
            "Projection": name,
            "Runs": str(len(values)),
            **{heading: f"{value - 1:+.0%}" for heading, value in spread.items()},
            "Runs more than 15% off": str(sum(abs(value - 1) > 0.15 for value in values)),
        }


def starting_on_cached_rows() -> Rows:
    for number, record in enumerate(records_in("startup").values()):
        yield {
            "Rows": f"{record['rows']['kept']:,}",
            "Run": "a later one" if number else "the first",
            "Seconds to the first step": f"{record['startup_seconds']:.1f}",
        }


def preference_tuning() -> Rows:
    (record,) = records_in("dpo").values()
    figures = (record[f"eval_{name}"] for name in ("steps", "losses", "reward_margins", "reward_accuracies"))
    for step, loss, margin, share in zip(*figures, strict=True):
        yield {
            "Step": str(step),
            "Held-out loss": f"{loss:.4f}",
            "Reward margin": f"{margin:.2f}",
            "Reward accuracy": f"{share:.0%}",
        }


def accuracy() -> Rows:
    for run in sorted(_experiment("accuracy").itertuples(), key=lambda run: run.system):
        record: Record = run.record
        losses = [f"{loss:.5f}" for loss in record["eval_losses"]] or ["", ""]
        yield {
            "System": f"`{run.system}`",
            "Held-out loss before": losses[0],
            "After": losses[-1],
            "Exact match, of 100": str(record["exact_match"]["correct"]) if record["exact_match"] else "not scored",
        }


def _experiment(name: str) -> pd.DataFrame:
    found = runs()[runs()["experiment"] == name]
    return found.assign(ratio=speed_ups(found, "host"))


def _folded_cells(run: Any) -> dict[str, str]:
    return {
        "Tokens a second": f"{run.tokens_per_second:,.0f}",
        "TFLOPS": f"{run.tflops_paper:,.0f}",
        "Steady step, seconds": f"{steady_seconds(run.record):.1f}",
        "GPU GB": f"{run.gpu_gb:.1f}",
    }


def _rate(run: Any) -> str:
    if run.status != "ok":
        return run.status.replace("_", " ")
    words = (f"{run.tokens_per_second:,.0f}", "folded" if run.kind == "folded" else "", precision_of(run.record))
    return ", ".join(filter(None, words))


def _ratio(value: float) -> str:
    return ratio(value).strip("-")


def memory_cells(run: Any) -> dict[str, str]:
    return {"Host GB": f"{run.host_gb:.1f}", "GPU GB": f"{run.gpu_gb:.1f}"}


def _paper(experiment: str, case: str, system: str = "megatrain host") -> dict[str, str]:
    return {"The paper's TFLOPS": _paper_value(experiment, case, system, "tflops_paper")}


def _paper_value(experiment: str, case: str, system: str, figure: str, hardware: str = "GH200") -> str:
    with files("megatrain.bench.report").joinpath("paper.csv").open() as file:
        values = pd.read_csv(file, dtype={"case": str}).dropna(subset=figure)
    for row in values.itertuples():
        if (row.experiment, row.case, row.hardware) == (experiment, case, hardware) and row.system.startswith(system):
            value = getattr(row, figure)
            return (f"{value:,.0f}" if value >= 100 else f"{value:.1f}") + (
                ", doubtful" if row.caveat == "doubtful" else ""
            )
    return ""
