"""The tables that set the engine beside its peers."""

from pathlib import Path

import pandas as pd

from megatrain.bench.report.cells import COMMIT, commit_cell, ratio, short_gpu, speed_ups, system_order
from megatrain.bench.report.headline import ROW, lead_cell
from megatrain.bench.report.pooling import pooled
from publishing.records import (
    HOSTS,
    PUBLISHED,
    SUPPORTING,
    Record,
    clipped_leads,
    records_in,
    reference_runs,
    whole_7b_leads,
)
from publishing.tables import Rows, commit_of


def against_the_baselines(folder: Path = PUBLISHED) -> Rows:
    """On the reference model with clipping."""
    for _, group in clipped_leads(reference_runs(folder)).groupby(ROW, sort=False):
        yield {
            "Batch": f"{group['batch'].iloc[0]:.0f}",
            "Machine": _machine(group),
            "Over `reflow`": lead_cell(group[group["system"] == "reflow"]),
            "Over `zero3`": lead_cell(group[group["system"] == "zero3"]),
            COMMIT: _commits(group),
        }


def on_the_faster_host() -> Rows:
    return against_the_baselines(SUPPORTING)


def without_clipping() -> Rows:
    found = pooled(reference_runs(SUPPORTING).query("unclipped"))
    found = found.assign(lead=speed_ups(found, "host"))
    for run in sorted(found.itertuples(), key=lambda run: system_order(run.system)):
        yield {
            "System": f"`{run.system}`",
            "Seconds a step": f"{run.step_seconds:.2f}",
            "Lead of `megatrain host`": ratio(run.lead).strip("-"),
            COMMIT: commit_cell([run.commit]),
        }


def beside_plain_pytorch() -> Rows:
    return _pair("mixture")


def beside_trl() -> Rows:
    return _pair("beside-trl")


def _pair(folder: str) -> Rows:
    engine, peer = records_in(folder).values()
    for record in (engine, peer):
        yield {"System": f"`{record['config']['system']['name']}`", **_against(engine, record)}


def shared_prefixes() -> Rows:
    """The first run on each kind of rows is the engine's, with its defaults."""
    by_rows: dict[str, list[Record]] = {}
    for record in records_in("prefixes").values():
        data = record["config"]["data"]
        by_rows.setdefault(Path(data["path"] or data["lengths"]).stem.replace("_", " "), []).append(record)
    for rows, records in by_rows.items():
        for record in records:
            config, timed = record["config"], slice(-record["timed_steps"], None)
            is_off = config["data"]["share_prefixes"] is False
            yield {
                "Rows": f"{rows}, {config['model']['name'].upper()}",
                "System": f"`{config['system']['name']}`{', sharing off' if is_off else ''}",
                "Computed": f"{sum(record['computed_tokens'][timed]) / sum(record['step_tokens'][timed]):.0%}",
                **_against(records[0], record),
            }


def _against(engine: Record, record: Record) -> dict[str, str]:
    assert (engine["machine_id"], engine["step_tokens"]) == (record["machine_id"], record["step_tokens"])
    lead = "" if record is engine else ratio(engine["tokens_per_second"] / record["tokens_per_second"])
    return {"Tokens/s": f"{record['tokens_per_second']:,.0f}", "The engine's lead": lead, **commit_of(record)}


def whole_7b() -> Rows:
    return _whole_7b(PUBLISHED)


def whole_7b_on_the_faster_host() -> Rows:
    return _whole_7b(SUPPORTING)


def _whole_7b(folder: Path) -> Rows:
    for _, group in whole_7b_leads(folder).groupby([*ROW, "system"], sort=False):
        run = group.iloc[0]
        yield {
            "Rows": f"{run['batch']:.0f} {'chat' if run['experiment'] == 'chat' else 'full'}",
            "Machine": _machine(group),
            "The engine's state": run["engine_state"],
            "Peer, and its state": f"`{run['system'].partition(',')[0]}`: {run['state']}",
            "Lead": lead_cell(group),
            COMMIT: _commits(group),
        }


def _commits(leads: pd.DataFrame) -> str:
    return commit_cell([*leads["commit"], *leads["engine_commit"]])


def _machine(group: pd.DataFrame) -> str:
    return f"{short_gpu(group['hardware'].iloc[0])}, {HOSTS[group['host'].iloc[0]]} host"
