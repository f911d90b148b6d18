"""The paper's claims, each with the verdict that the records allow."""

import pandas as pd

from megatrain.bench.report.accuracy import is_accuracy, is_stand_in
from megatrain.bench.report.cells import Table, median_speed_ups, number, ratio, system_order
from megatrain.bench.report.paper import OTHER_WORKLOADS
from megatrain.bench.report.pooling import pooled
from megatrain.bench.report.runs import UNTUNED

NAME = "claims"

_NOTE = (
    "A claim counts as reproduced only at the paper's size, unfolded, and with full-precision AdamW whose state is all "
    "on the host. "
    "Smaller or folded runs are given as evidence."
)
_UNTESTABLE = "not testable here"
_NOT_RUN = ("not run", "There is no record of it yet.")

# For each claim: the host memory that task=plan gives its hungriest run, rounded up, and the command.
_SETTLING = (
    ("330", "-m experiment=throughput model=14b system=megatrain,zero3"),
    ("1,650", "model=120b system.placement=host"),
    ("130", "-m experiment=long_context train.seq_len=524288"),
    ("700", "-m experiment=depth system=megatrain"),
    ("330", "-m experiment=accuracy"),
)

Finding = tuple[str, str]  # the verdict, and why


def claims_table(all_runs: pd.DataFrame) -> Table:
    runs = pooled(all_runs.assign(speed_up=median_speed_ups(all_runs)))
    runs = runs.assign(
        whole=[run.layers == run.settings.get("model.shape.num_hidden_layers") for run in runs.itertuples()],
        engine=runs["system"].str.startswith("megatrain host") & (runs["on_disk_gb"] == 0),
    ).astype({"whole": bool})
    shapes, on_any_data = (
        runs[[not keys.keys() & others for keys in runs["settings"]]]
        for others in (OTHER_WORKLOADS, OTHER_WORKLOADS - {"data.path"})
    )
    findings = {
        "1.84x ZeRO-3 at 14B": _speed_up(shapes),
        "120B on one GPU": _largest(shapes, on_any_data),
        "7B at 512K tokens": _runs_at_all(shapes[(shapes["model"] == "7b") & (shapes["seq_len"] >= 2**19)], "512K"),
        "Flat throughput with depth": _depth(shapes[shapes["experiment"] == "depth"]),
        "Equal accuracy": _accuracy(runs[is_accuracy(runs) & (runs["system"] != UNTUNED) & (runs["status"] == "ok")]),
    }
    rows = [
        (
            claim,
            verdict,
            why
            if "reproduced" in verdict
            else f"{why} With about {gb} GB of RAM, this settles it: python run.py {command}",
        )
        for (claim, (verdict, why)), (gb, command) in zip(findings.items(), _SETTLING, strict=True)
    ]
    cells = pd.DataFrame(rows, columns=["Claim", "Verdict", "Why"])
    return Table(NAME, "The paper's claims", _NOTE, cells, label_columns=3)


def _verdict(holds: bool) -> str:
    return "reproduced" if holds else "not reproduced"


def _speed_up(shapes: pd.DataFrame) -> Finding:
    runs = shapes[(shapes["model"] == "14b") & (shapes["seq_len"] == 1024)]
    runs = runs.assign(
        clipping=[" without clipping" if values.get("optim.clip") == 0 else "" for values in runs["settings"]]
    )
    compared = runs[runs["system"].isin(["zero3", "zero3_tuned", "reflow"]) & runs["speed_up"].notna()]
    compared = compared.drop_duplicates(["hardware", "workload", "system"])
    compared = compared.sort_values("system", key=lambda systems: systems.map(system_order))
    evidence = " ".join(
        f"With {number(layers)} layers at batch {number(batch)}{clipping}, the engine is "
        + " and ".join(_leads(on_gpu) for _, on_gpu in group.groupby("hardware"))
        + "."
        for (clipping, layers, batch), group in compared.groupby(["clipping", "layers", "batch"])
    )
    stock = "system == 'zero3' and whole"
    if not (judged := compared.query(stock)).empty:
        return _verdict(judged["speed_up"].median() >= 1.84), evidence
    if (runs.query(stock)["status"] == "out_of_memory").any():
        return _UNTESTABLE, f"ZeRO-3 runs out of memory at full 14B. {evidence}".strip()
    return (_NOT_RUN[0], evidence) if evidence else _NOT_RUN


def _leads(on_gpu: pd.DataFrame) -> str:
    ratios = ", ".join(f"{ratio(run.speed_up)} {run.system}" for run in on_gpu.itertuples())
    return f"{ratios} ({on_gpu['hardware'].iloc[0]})"


def _largest(shapes: pd.DataFrame, on_any_data: pd.DataFrame) -> Finding:
    verdict, why = _runs_at_all(shapes[shapes["model"] == "120b"], "120B")
    real = on_any_data.query("whole and status == 'ok' and kind != 'folded' and system.str.startswith('megatrain')")
    real = real.sort_values(["parameters", "exact", "tokens_per_second"])
    if verdict == _verdict(True) or real.empty:
        return verdict, why
    why += f" The largest model that really trained is {_with_rate(real.iloc[-1])}."
    if not real["exact"].iloc[-1]:
        why += " That is not the paper's full-precision AdamW."
        if real["exact"].any():
            why += f" The largest exact run is {_with_rate(real[real['exact']].iloc[-1])}."
    return verdict, why


def _with_rate(run: pd.Series) -> str:
    return f"{run['model']}, at {number(run['tokens_per_second'])} tokens a second ({run['system']})"


def _runs_at_all(shapes: pd.DataFrame, what: str) -> Finding:
    runs = shapes[shapes["whole"] & shapes["engine"] & (shapes["exact"] | (shapes["kind"] == "folded"))]
    finished = runs[runs["status"] == "ok"].sort_values("kind", kind="stable")  # folded ones first
    if finished.empty:
        too_large = runs[runs["status"] == "out_of_memory"]
        return _NOT_RUN if too_large.empty else (_UNTESTABLE, too_large["error"].iloc[-1])
    run = finished.iloc[-1]
    figures = (
        f"a step of {number(run['batch'])} x {number(run['seq_len'])} tokens takes {number(run['step_seconds'])} "
        f"seconds and {number(run['gpu_gb'])} GB on one {run['hardware']} ({run['system']})."
    )
    if run["kind"] == "folded":
        return _UNTESTABLE, f"No run held the whole state of {what} in host memory. Folded, {figures}"
    return _verdict(True), figures[0].upper() + figures[1:]


def _depth(shapes: pd.DataFrame) -> Finding:
    """The paper keeps 227 of its 284 TFLOPS from 28 layers to 180."""
    runs = shapes[shapes["engine"] & (shapes["status"] == "ok") & (shapes["model"] == "7b") & ~shapes["lacked_cores"]]
    alike = (
        group.sort_values("layers") for _, group in runs.groupby(["machine", "system", "kind", "batch", "seq_len"])
    )
    widest = max(alike, key=lambda group: group["layers"].max() - group["layers"].min(), default=runs)
    if widest["layers"].nunique() < 2:
        return _NOT_RUN
    first, last = widest.iloc[0], widest.iloc[-1]
    kept = last["tflops_paper"] / first["tflops_paper"]
    why = (
        f"At {number(last['layers'])} layers, {last['kind']} throughput is {kept:.0%} of that at "
        f"{number(first['layers'])}. The paper keeps 80% from 28 layers to 180."
    )
    in_full = last["kind"] != "folded" and first["layers"] <= 28 and last["layers"] >= 180
    return _verdict(kept >= 227 / 284) if in_full else _UNTESTABLE, why


def _accuracy(runs: pd.DataFrame) -> Finding:
    """The paper's systems lie within 0.2 points of each other."""
    runs = runs[runs["scored_rows"].notna() & runs["exact"]]
    groups = [
        group
        for _, group in runs.groupby("workload")
        if len(group) > 1 and group["system"].str.startswith("megatrain").any()
    ]
    if not groups:
        return _NOT_RUN
    in_full = [group for group in groups if not is_stand_in(group["model"].iloc[0], group["settings"].iloc[0])]
    group = (in_full or groups)[-1]
    shares = 100 * group["correct"] / group["scored_rows"]
    spread, losses = shares.max() - shares.min(), group["eval_loss"]
    why = (
        f"On {group['model'].iloc[0]}, {', '.join(group['system'])} lie within {spread:.2f} points of exact match "
        f"(at {shares.mean():.1f}%), and their final losses between {losses.min():.4f} and {losses.max():.4f}."
    )
    return (_verdict(spread <= 0.2), why) if in_full else (_UNTESTABLE, f"Only a scaled-down stand-in has run. {why}")
