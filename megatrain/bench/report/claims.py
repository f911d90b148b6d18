"""The paper's claims. Each has a rule that turns runs into findings, from which its verdict follows."""

import math
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import numpy as np
import pandas as pd

from megatrain.bench.report.cells import COMMIT, EMPTY, Table, commit_cell, number, ratio_with_range
from megatrain.bench.report.equal_accuracy import accuracy_findings
from megatrain.bench.report.headline import fastest_peer
from megatrain.bench.report.lead_by_depth import leads_at_14b
from megatrain.bench.report.learning import should_learn
from megatrain.bench.report.paper import SPEED_UP, of_model, paper_values
from megatrain.bench.report.pooling import pooled, workloads_but_for
from megatrain.bench.report.verdicts import Finding, Scope, nearest_first, scope_of, verdict

NAME = "claims"

_NOTE = (
    "Only a run at the paper's size, unfolded and with full-precision AdamW, can reproduce a claim. Otherwise the "
    "nearest evidence decides, and the verdict names its scope."
)


class _Claim(NamedTuple):
    title: str
    rule: Callable[[pd.DataFrame], Iterator[Finding]]
    host_gb: int  # that task=plan gives the command's hungriest run, rounded up
    overrides: str  # of the command that settles it


class _Setting(NamedTuple):
    """What the paper trained, and the machine that it used."""

    model: str
    seq_len: int
    gpu_gb: int
    host_gb: int


def claims_table(runs: pd.DataFrame) -> Table:
    on_gpus = runs[runs["hardware"] != "CPU"]
    rows = []
    for claim in _CLAIMS:
        findings = nearest_first(claim.rule(runs if claim.rule is accuracy_findings else on_gpus))
        is_settled = bool(findings) and findings[0].scope is Scope.PAPER
        command = f"With about {claim.host_gb:,} GB of RAM: python run.py {claim.overrides}"
        rows.append(
            {
                "Claim": claim.title,
                "Verdict": verdict(findings),
                "Evidence": " ".join(finding.evidence for finding in findings) or "No run bears on it yet.",
                "To settle it": EMPTY if is_settled else command,
                COMMIT: commit_cell(commit for finding in findings for commit in finding.commits),
            }
        )
    return Table(NAME, "The paper's claims", _NOTE, pd.DataFrame(rows), label_columns=5)


def _speed_up(all_runs: pd.DataFrame) -> Iterator[Finding]:
    """The median lead over stock ZeRO-3 at the greatest depth, to the two decimals that the paper gives."""
    peers = leads_at_14b(all_runs)
    stock = peers[peers["system"] == "zero3"]
    for index, ((whole, layers), own) in enumerate(reversed(list(stock.groupby(["whole", "layers"])))):
        holds = round(own["lead"].median(), 2) >= SPEED_UP
        evidence = f"With {number(layers)} of 48 layers at batch 96, the lead is {ratio_with_range(own['lead'])}."
        if holds and round(own["lead"].min(), 2) < SPEED_UP:
            evidence += " Some runs fall short of the claim."
        best = fastest_peer(peers[(peers["whole"] == whole) & (peers["layers"] == layers)])
        if (system := best["system"].iloc[0]) != "zero3":
            evidence += f" Over the faster {system} it is {ratio_with_range(best['lead'])}."
        scope = Scope.PAPER if whole else Scope.SMALLER
        yield Finding(None if index else scope, holds, evidence, frozenset([*own["commit"], *best["commit"]]))


def _largest(runs: pd.DataFrame) -> Iterator[Finding]:
    return _trains(runs, _Setting("120b", 1024, gpu_gb=141, host_gb=1500))


def _longest(runs: pd.DataFrame) -> Iterator[Finding]:
    paper = paper_values("long_context").iloc[-1]
    for finding in _trains(runs[runs["seq_len"] >= 2**19], _Setting("7b", 2**19, gpu_gb=96, host_gb=480)):
        beside = f" The paper's takes {number(paper['step_seconds'])} seconds and {number(paper['gpu_gb'])} GB."
        yield finding._replace(evidence=finding.evidence + beside) if finding.holds else finding


def _trains(all_runs: pd.DataFrame, paper: _Setting) -> Iterator[Finding]:
    """In each scope, one sound run shows that it can be done. Without one, a run that had its chance speaks against."""
    runs = pooled(of_model(all_runs, paper.model, allowed=frozenset({"data.path"})))
    runs = runs[runs["whole"] & runs["system"].str.startswith("megatrain")].sort_values("tokens_per_second")
    runs = runs.assign(should_learn=should_learn(runs))
    for scope in Scope:
        own: list[Any] = [run for run in runs.itertuples() if scope_of(run, is_full_size=True) is scope]
        finished = [run for run in own if run.status == "ok" and run.losses]
        if sound := [run for run in finished if _is_sound(run)]:
            yield Finding(scope, True, _described(sound[-1]), frozenset([sound[-1].commit]))
        elif finished:
            yield Finding(scope, False, _described(finished[-1]), frozenset([finished[-1].commit]))
        elif too_large := [run for run in own if run.status == "out_of_memory" and _had_the_room(run, paper)]:
            evidence = f"It ran out of memory on a machine as large as the paper's: {too_large[-1].error}"
            yield Finding(scope, False, evidence, frozenset([too_large[-1].commit]))


def _is_sound(run: Any) -> bool:
    return run.losses[-1] < run.losses[0] if run.should_learn else math.isfinite(run.losses[-1])


def _had_the_room(run: Any, paper: _Setting) -> bool:
    is_capped = bool(run.settings.keys() & {"memory.gpu_gb", "memory.host_gb"})
    is_as_large = run.machine_gpu_gb >= paper.gpu_gb and run.machine_host_gb >= paper.host_gb
    return is_as_large and not is_capped and run.seq_len <= paper.seq_len


def _described(run: Any) -> str:
    text = (
        f"{'Folded, a' if run.kind == 'folded' else 'A'} step of {number(run.batch)} x {number(run.seq_len)} tokens "
        f"takes {number(run.step_seconds)} seconds and {number(run.gpu_gb)} GB on one {run.hardware} ({run.system})."
    )
    if run.data or not _is_sound(run):
        text += f" In {len(run.losses):,} steps the loss goes from {run.losses[0]:.2f} to {run.losses[-1]:.2f}."
    return text


def _depth(all_runs: pd.DataFrame) -> Iterator[Finding]:
    """From the shallowest run of a sweep to the deepest, the engine keeps as much of its TFLOPS as the paper does.

    The paper keeps all state on the host, so a sweep with part of it on the GPU decides nothing.
    """
    paper = paper_values("depth").query("system == 'megatrain host'").astype({"case": int})
    runs = pooled(of_model(all_runs[all_runs["experiment"] == "depth"], "7b"))
    runs = runs[runs["system"].str.startswith("megatrain") & (runs["tflops_paper"] > 0) & ~runs["lacked_cores"]]
    in_range = runs["layers"].between(paper["case"].min(), paper["case"].max())
    runs = runs[in_range & (runs["status"] == "ok")].sort_values("layers")
    but_for_depth = workloads_but_for(runs, "model.layers")
    for _, sweep in runs.groupby([runs["machine"], runs["commit"], runs["system"], but_for_depth]):
        first, last = sweep.iloc[0], sweep.iloc[-1]
        if first["layers"] == last["layers"]:
            continue
        kept = last["tflops_paper"] / first["tflops_paper"]
        shallow, deep = np.interp([first["layers"], last["layers"]], paper["case"], paper["tflops_paper"])
        kind = "folded" if last["kind"] == "folded" else "unfolded"
        evidence = (
            f"From {number(first['layers'])} layers to {number(last['layers'])}, {kind} runs keep {kept:.0%} "
            f"of their TFLOPS on one {last['hardware']} ({last['system']}). The paper keeps {deep / shallow:.0%}."
        )
        scope = scope_of(last, is_full_size=first["whole"] and last["layers"] == paper["case"].max())
        if not last["system"].startswith("megatrain host"):
            scope = None
            evidence += " Here state on the GPU takes room from activations, so these runs do not decide."
        yield Finding(scope, kept >= deep / shallow, evidence, frozenset([last["commit"]]))


_CLAIMS = (
    _Claim(f"{SPEED_UP}x ZeRO-3 at 14B", _speed_up, 330, "-m experiment=throughput model=14b system=megatrain,zero3"),
    _Claim("120B on one GPU", _largest, 1650, "model=120b system.placement=host"),
    _Claim("7B at 512K tokens", _longest, 130, "-m experiment=long_context train.seq_len=524288"),
    _Claim("Flat throughput with depth", _depth, 700, "-m experiment=depth system=megatrain"),
    _Claim("Equal accuracy", accuracy_findings, 330, "-m experiment=accuracy"),
)
