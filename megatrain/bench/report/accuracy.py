"""The paper's Table 3: exact match after fine-tuning with each system."""

import json
import math
from importlib.resources import files

import pandas as pd

from megatrain.bench.report.cells import COMMIT, EMPTY, Table, commit_cell, number, system_order
from megatrain.bench.report.paper_plots import score_plot
from megatrain.bench.report.pooling import pooled, workloads_but_for
from megatrain.bench.report.runs import UNTUNED

NAME = "accuracy"

_TITLE = "Accuracy after fine-tuning (Table 3)"
_NOTE = (
    "Exact match of the final answer in greedy replies to held-out rows, with its standard error. The final loss is "
    "on those rows, and is compared with the engine's under equal settings. The paper tuned on 70% of MetaMathQA."
)
_STAND_IN = " A scaled-down stand-in has another model, other data or fewer rows."


def is_accuracy(runs: pd.DataFrame) -> pd.Series:
    return (runs["experiment"] == NAME) | (runs["system"] == UNTUNED)


def accuracy_table(all_runs: pd.DataFrame) -> Table:
    runs = pooled(all_runs[is_accuracy(all_runs) | all_runs["scored_rows"].notna()])
    runs = runs.assign(
        test=runs["settings"].map(scored_on),
        order=runs["system"].map(lambda name: (name != UNTUNED, system_order(name))),
        seed=runs["settings"].map(lambda settings: settings.get("train.seed", 0)),
    ).sort_values(["order", "seed"])
    rows = []
    for _, group in runs.groupby(["model", "test"]):
        engines = group[group["system"].str.startswith("megatrain") & (group["status"] == "ok")]
        engine_loss = engines.groupby("workload")["eval_loss"].first()
        for run in group.itertuples():
            trained = run.system != UNTUNED and run.status == "ok"
            gap = run.eval_loss / engine_loss.get(run.workload, math.nan) - 1 if run.eval_loss else math.nan
            share = run.correct / run.scored_rows
            match = f"{100 * share:.2f} ± {100 * math.sqrt(share * (1 - share) / run.scored_rows):.2f}"
            rows.append(
                {
                    "Model": run.model,
                    "Source": f"{run.hardware} (stand-in)" if is_stand_in(run.model, run.settings) else run.hardware,
                    "Data": run.data,
                    "System": f"{run.system}, seed {run.seed}" if group["seed"].nunique() > 1 else run.system,
                    "Exact match, %": run.status.replace("_", " ")
                    if run.status != "ok"
                    else EMPTY
                    if math.isnan(share)
                    else match,
                    "Rows scored": number(run.scored_rows),
                    "Steps": f"{len(run.losses):,} x {number(run.batch)} rows" if trained else EMPTY,
                    "Final loss": EMPTY if math.isnan(run.eval_loss) or not trained else f"{run.eval_loss:.4f}",
                    "Gap to the engine": EMPTY if math.isnan(gap) or not trained else f"{abs(gap):.3%}",
                    COMMIT: commit_cell([run.commit]),
                }
            )
    note = _NOTE + (_STAND_IN if any("(stand-in)" in row["Source"] for row in rows) else "")
    if not rows:
        note = f"There are no runs of this yet: python run.py -m experiment={NAME}"
    theirs = _papers_scores()
    scored = runs[(runs["system"] != UNTUNED) & (runs["scored_rows"] > 0)]
    plot = None
    if not scored.empty:
        ours = scored.assign(task=_tasks(scored), points=exact_match_points(scored))
        plot = score_plot(ours, theirs[theirs["system"] != UNTUNED])
    return Table(NAME, _TITLE, f"{note} {_in_words(theirs)}", pd.DataFrame(rows), 4, plot)


def _tasks(runs: pd.DataFrame) -> pd.Series:
    """A label that runs share only if they differ in nothing but their system and seed."""
    settings = workloads_but_for(runs, "train.seed")
    labels = runs["model"] + ", " + runs["data"]
    numbers = settings.groupby(labels).transform(lambda own: own.factorize()[0] + 1)
    return labels.where(numbers == 1, labels + " (" + numbers.astype(str) + ")")


def exact_match_points(runs: pd.DataFrame) -> pd.Series:
    return 100 * runs["correct"] / runs["scored_rows"]


def scored_on(settings: dict[str, object]) -> str:
    """A key that is equal for runs that are scored on the same rows."""
    return json.dumps({key: value for key, value in settings.items() if key.startswith("data.")}, sort_keys=True)


def is_stand_in(model: str, settings: dict[str, object]) -> bool:
    whole = "MetaMathQA" in str(settings.get("data.path")) and "data.eval_rows" not in settings
    return not (whole and model in ("Qwen2.5-7B", "Qwen2.5-14B"))


def _papers_scores() -> pd.DataFrame:
    with files("megatrain.bench.report").joinpath("paper_accuracy.csv").open() as file:
        return pd.read_csv(file, header=0, names=["task", "system", "points"])


def _in_words(scores: pd.DataFrame) -> str:
    models = (
        f"for {model}, " + ", ".join(rows["system"] + rows["points"].map(" {:.2f}".format))
        for model, rows in scores.groupby("task", sort=False)
    )
    return f"The paper's exact match is, {'; and '.join(models)}."
