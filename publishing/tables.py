"""Each function makes the table of the same name, as rows that map a heading to a cell."""

from collections.abc import Iterator
from statistics import median

from megatrain.bench.report.cells import COMMIT, commit_cell
from megatrain.bench.report.claims import claims_table
from publishing import projections
from publishing.records import PUBLISHED, Record, precision_of, records_in, runs_under

Rows = Iterator[dict[str, str]]


def commit_of(record: Record) -> dict[str, str]:
    return {COMMIT: commit_cell([record["environment"]["commit"]])}


def verdicts() -> Rows:
    for claim, verdict in claims_table(runs_under(PUBLISHED)).cells[["Claim", "Verdict"]].to_numpy():
        yield {"Claim": claim, "Verdict": verdict}


def convergence() -> Rows:
    return _final_losses("convergence", "`native`")


def convergence_of_a_mixture() -> Rows:
    return _final_losses("convergence-mixture", "exact")


def _final_losses(folder: str, reference: str) -> Rows:
    records = {_setting(record): record for record in records_in(folder).values()}
    for setting in sorted(records, key=lambda name: (name != reference, bool(precision_of(records[name])), name)):
        record = records[setting]
        loss = record["eval_losses"][-1]
        gap = "" if setting == reference else f"{loss / records[reference]['eval_losses'][-1] - 1:+.2%}"
        yield {"Setting": setting, "Final loss": f"{loss:.4f}", "Gap": gap, **commit_of(record)}


def _setting(record: Record) -> str:
    config = record["config"]
    words = ["`native`" if config["system"]["name"] == "native" else precision_of(record) or "exact"]
    words += [f"seed {seed}"] if (seed := config["train"]["seed"]) else []
    words += [f"`optim.lr={config['optim']['lr']:.1g}`"] if config["optim"]["name"] == "adafactor" else []
    return ", ".join(words)


def cpu_update() -> Rows:
    for record in records_in("cpu-update").values():
        seconds = median(record["update_wait_seconds"][-record["timed_steps"] :])
        yield {
            "`system.moments`": record["plan"]["moments"],
            "Billions of parameters a second": f"{record['parameters'] / seconds / 1e9:.1f}",
            **commit_of(record),
        }


def plan_against_the_runs() -> Rows:
    ours = [projections.project_engine(record) for record in projections.engine_runs().values()]
    ratios = {
        "The engine's GPU memory": [each.gpu for each in ours],
        "Its host memory": [each.host for each in ours if each.has_host_state],
        "Its steady step": [each.step for each in ours],
        "The baselines' step": list(map(projections.project_baseline, projections.baseline_runs().values())),
    }
    for name, values in ratios.items():
        spread = {"Lowest": min(values), "Median": median(values), "Highest": max(values)}
        errors = {heading: f"{value - 1:+z.0%}" for heading, value in spread.items()}
        yield {"Projection": name, "Runs": str(len(values)), **errors}


def planned_hours() -> Rows:
    for record in sorted(records_in("post-training-large").values(), key=lambda record: record["parameters"]):
        (step, whole), config = projections.project_whole_run(record), record["config"]
        job = {"sft": "Adapters", "grpo": "GRPO", "distil": "Distillation"}[config["train"]["loss"]]
        yield {
            "Run": f"{job}, {config['model']['name'].upper()}",
            "A step": f"{step / record['step_seconds'][-1] - 1:+.0%}",
            "The whole run": f"{whole / record['total_seconds'] - 1:+.0%}",
            **commit_of(record),
        }


def on_a_cpu() -> Rows:
    for record in records_in("fine-tuning").values():
        first, *_, last = record["eval_losses"]
        run = " with ".join(filter(None, ["Fine-tuning", precision_of(record)]))
        yield {"Run": run, "Result": f"held-out loss {first:.3f} to {last:.3f}", **commit_of(record)}
    (dpo,) = records_in("dpo").values()
    yield {"Run": "DPO", "Result": f"reward accuracy {dpo['eval_reward_accuracies'][-1]:.0%}", **commit_of(dpo)}
    first, again = records_in("startup").values()
    yield {
        "Run": f"Starting on {first['rows']['kept']:,} rows",
        "Result": f"{first['startup_seconds']:.0f} seconds, then {again['startup_seconds']:.0f} from the cache",
        **commit_of(again),
    }
