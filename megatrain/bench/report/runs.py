"""Reads record files into one frame, with a row for each run."""

import json
import math
import re
import statistics
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any

import pandas as pd

from megatrain.config.migration import migrated
from megatrain.config.schema import DEFAULT_ROWS_FILE, REPLIES_FOLDER, SYSTEMS, Config, SystemConfig
from megatrain.launch import crashes, trace
from megatrain.launch.rates import rates, times_settling
from megatrain.launch.record import SCHEMA_VERSION, STATUSES
from megatrain.settings import EXACT

MOST_RECORD_BYTES = 10**9  # a record takes about 100 bytes a step
UNTUNED = "no fine-tuning"  # stands for the system in a run of task=score

_SAVED_RUNS = "runs"  # under `results_dir`: the models and checkpoints that `save` keeps
# A run counts as short of CPU if it lost more than this many cores, and more than this share of its cores.
_MOST_CORES_LACKED, _MOST_SHARE_LACKED = 0.25, 0.05

_SPLIT = ("compute", "update_wait", "transfer_wait")

# Two runs are compared only if these groups are equal. The micro-batch size is tuning, and may differ.
_WORKLOAD_GROUPS = ("model", "data", "train", "optim", "memory", "parallel")
_FIGURES = {
    "tokens_per_second": "tokens_per_second",
    "tflops": "tflops",
    "tflops_paper": "tflops_paper",
    "gpu_gb": "peak_gpu_gb",
    "host_gb": "peak_host_gb",
}


class _NotUsable(Exception):
    pass


def find_files(results_dir: Path) -> list[Path]:
    """Every file under `results_dir`, but for reports, traces, logs, written rows, saved models and hidden files."""
    return [
        path
        for path in sorted(results_dir.rglob("*"))
        if path.is_file()
        and path.parent.name not in (trace.FOLDER, crashes.FOLDER)
        and path != results_dir / DEFAULT_ROWS_FILE
        and not any(path.is_relative_to(results_dir / folder) for folder in (_SAVED_RUNS, REPLIES_FOLDER))
        and not any(part.startswith(".") or part == "report" for part in path.relative_to(results_dir).parts)
    ]


def read_runs(paths: Iterable[Path]) -> tuple[pd.DataFrame, dict[Path, str]]:
    """The runs, oldest first, and the reason for each file that was skipped."""
    rows, skipped = [], {}
    for path in paths:
        try:
            record = _load(path)
            only_exported = not record["losses"] and record["status"] == "ok" and record.get("first_step")
            if not only_exported and record["config"].get("task") != "generate":  # the tables are of training
                rows.append({**_row(record), "file": path.name})
        except _NotUsable as reason:
            skipped[path] = str(reason)
        except OSError as error:
            skipped[path] = f"it cannot be read ({error.strerror})"
        except KeyError as error:
            skipped[path] = f"it is a damaged record, without {error}"
        except (AttributeError, TypeError, ValueError, ArithmeticError):
            skipped[path] = "it is a damaged record, with a value of the wrong kind"
    return pd.DataFrame(sorted(rows, key=lambda row: row["started"])), skipped


def _load(path: Path) -> dict[str, Any]:
    if path.suffix.lower() != ".json" or path.stat().st_size > MOST_RECORD_BYTES:
        raise _NotUsable("it is not a record")
    try:
        record = json.loads(path.read_bytes())
    except (ValueError, RecursionError) as error:
        raise _NotUsable("it is not valid JSON") from error
    if not isinstance(record, dict) or type(record.get("schema_version")) is not int:
        raise _NotUsable("it is not a record")
    if record["schema_version"] > SCHEMA_VERSION:
        raise _NotUsable(
            f"it has the newer format {record['schema_version']}, and this release reads format {SCHEMA_VERSION}; "
            "upgrade MegaTrain"
        )
    return migrated(record)


def _row(record: dict[str, Any]) -> dict[str, Any]:
    config, environment = record["config"], record["environment"]
    if record["status"] not in STATUSES:
        raise ValueError(record["status"])
    if record["status"] == "ok" and times_settling(record):  # an older record timed steps that had not settled
        record = record | rates(record)
    # Keys that a record is too old to have count as left at their defaults.
    settings = {"kind": plain_text(record["kind"]), **dict(_changed(config))}
    micro_batch_size = settings.pop("train.micro_batch_size", None)
    settings.pop("parallel.timeout_seconds", None)
    if settings.get("memory.disk_gb") == 0:  # 0 only forbids a disk, and the label shows which runs used one
        del settings["memory.disk_gb"]
    model, train, system = config["model"], config["train"], config["system"]
    options = {key: system[key] for key in SYSTEMS.get(system["name"], system) if key in system}
    options |= record["removed_options"]
    if settings.pop("data.share_prefixes", None) is False and system["name"] == "megatrain":  # the rows are the same
        options["share_prefixes"] = False
    if system["name"] == "trl" and train["dtype"] == "bf16":  # it keeps no masters
        options["weights"] = "bf16"
    if "optim.name" in settings:  # so that no table shows such a run as AdamW's
        options["optim.name"] = settings["optim.name"]
    plan = record.get("plan") or {}
    figures = {column: _number(record[name]) for column, name in _FIGURES.items()}
    timed = _timed(record, record["step_seconds"])
    scores, match = config.get("task") == "score", record.get("exact_match") or {}
    finished = record["status"] == "ok" and not scores
    if match and not (0 <= match["correct"] <= match["rows"] and match["rows"]):
        raise ValueError("a share lies between 0 and 1")
    if finished and not (timed and all(1e-9 < value < 1e12 for value in (figures["tokens_per_second"], *timed))):
        raise ValueError("a finished run has a speed")
    overlapped = len(timed) == 2 and _number(record.get("last_update_seconds")) > timed[1] / 100
    if len(timed) > 2 or overlapped:
        # Where updates overlap the next step, the first timed step waits for none and the last for two.
        timed[0] = timed[-1] = (timed[0] + timed[-1]) / 2
    on_disk_gb = _number(plan.get("planned_disk_gb", 0))
    # Without a plan, only the setting can tell.
    uses_disk = on_disk_gb > 0 if "planned_disk_gb" in plan else bool(options.get("disk_dir"))
    most_lacked = max(_MOST_CORES_LACKED, _MOST_SHARE_LACKED * _number(environment.get("cores", 0)))
    label = _system_label(plain_text(system["name"]), options, micro_batch_size, uses_disk)
    return {
        "started": plain_text(record.get("started", "")),
        "status": record["status"],
        "error": plain_text(record["error"] or ""),
        "experiment": plain_text(config.get("experiment") or ""),
        "machine": plain_text(record["machine_id"]),
        "hardware": plain_text(environment["gpu"] or "CPU").removeprefix("NVIDIA "),
        "host": host_label(environment),
        "machine_gpu_gb": _number(environment.get("gpu_memory_gb")),
        "machine_host_gb": _number(environment.get("host_memory_gb")),
        "commit": plain_text(environment.get("commit") or ""),
        "kind": settings["kind"],
        "system": UNTUNED if scores else label,
        "state": _where_state_was(system, plan, uses_disk),
        "computed_share": _computed_share(record),
        "options": options,
        "exact": "optim.name" not in options
        and all(options.get(name, value) == value for name, value in EXACT.items()),
        "on_disk_gb": on_disk_gb,
        "lacked_cores": _number(record.get("cores_lacked")) > most_lacked,
        "parameters": _number(record.get("parameters")),
        "workload": json.dumps(settings, sort_keys=True),
        "settings": settings,
        "model": plain_text(model["name"]),
        "layers": _number(model["layers"]),
        "width": _number(model.get("width", 1)),
        "batch": _number(train["batch_size"]),
        "seq_len": _number(train["seq_len"]),
        "gpu_cap_gb": _number(settings.get("memory.gpu_gb")),
        "micro_batch": _number(plan.get("micro_batch_size")),
        "uncheckpointed_layers": _number(plan.get("uncheckpointed_layers", 0)),
        "step_seconds": statistics.fmean(timed) if finished else math.nan,
        "recomputed_all": "uncheckpointed_layers" not in plan,
        "last_update": _number(record.get("last_update_seconds")),
        "fastest_step": min(timed) if finished else math.nan,
        "slowest_step": max(timed) if finished else math.nan,
        **{part: _timed_mean(record, f"{part}_seconds") if finished else math.nan for part in _SPLIT},
        "timeline": [
            (plain_text(span["lane"]), _number(span["start"]), _number(span["end"]))
            for span in record.get("timeline", [])
        ],
        **figures,
        "data": plain_text(settings.get("data.path", "")),
        "first_step": _number(record.get("first_step", 0)),
        "losses": [_number(loss) for loss in record["losses"]],
        "eval_loss": _number((record.get("eval_losses") or [None])[-1]),
        "correct": _number(match.get("correct")),
        "scored_rows": _number(match.get("rows")),
    }


def _timed(record: dict[str, Any], per_step: list[Any]) -> list[float]:
    return [_number(value) for value in per_step[-record.get("timed_steps", 0) :]]


def _computed_share(record: dict[str, Any]) -> float:
    """Of the timed steps' tokens. It is below 1 where rows shared prefixes."""
    computed = _timed(record, record.get("computed_tokens", []))
    return sum(computed) / sum(_timed(record, record["step_tokens"])) if computed else 1.0


def _timed_mean(record: dict[str, Any], name: str) -> float:
    timed = _timed(record, record.get(name, []))
    return statistics.fmean(timed) if timed else math.nan


def _changed(config: dict[str, Any]) -> Iterator[tuple[str, Any]]:
    """The workload's settings that differ from the schema's defaults, by dotted key."""
    defaults = Config()
    for group in _WORKLOAD_GROUPS:
        for key, value in config.get(group, {}).items():
            value = ", ".join(value) if isinstance(value, list) else value
            if isinstance(value, dict):
                yield from ((f"{group}.{key}.{inner}", item) for inner, item in value.items())
            elif value != getattr(getattr(defaults, group), key, None) and (key, value) != ("pack", False):
                yield f"{group}.{key}", value


def _system_label(name: str, options: dict[str, Any], micro_batch_size: Any, uses_disk: bool) -> str:
    """The system, and whatever was set for it by hand."""
    defaults = {**vars(SystemConfig()), "liger": True}
    by_hand = {
        key: value
        for key, value in {**options, "micro_batch_size": micro_batch_size}.items()
        if key not in ("name", "placement", "disk_dir") and value != defaults.get(key)
    }
    title = f"{name} {options.get('placement', 'auto')}" if name == "megatrain" else name
    disk = ["disk"] if name == "megatrain" and uses_disk else []
    return plain_text(", ".join([title, *(f"{key}={value}" for key, value in by_hand.items()), *disk]))


def host_label(environment: dict[str, Any]) -> str:
    """The kind of host. A cloud's processors often share one name, and only their caches tell them apart."""
    name = " ".join(re.sub(r"\((R|TM)\)|Processor|CPU", "", plain_text(environment.get("cpu") or "")).split())
    cache = re.fullmatch(r"(\d+) KB", environment.get("cpu_cache") or "")
    return ", ".join(filter(None, [name, cache and f"{int(cache[1]) / 1024:g} MiB cache"]))


def _where_state_was(system: dict[str, Any], plan: dict[str, Any], uses_disk: bool) -> str:
    """The weights and optimizer state that were not on the host."""
    name, away = system["name"], []
    if name.startswith(("native", "trl")):
        return "all on the GPU"
    if name == "megatrain":
        if resident := _number(plan.get("resident_units", 0)):
            away.append(f"{resident:g} of {_number(plan.get('units')):g} units on the GPU")
        if uses_disk:
            away.append("part on disk")
    zero = plan.get("deepspeed", {}).get("zero_optimization")
    if name == "reflow" or (zero and "offload_param" not in zero):
        away.append("weights on the GPU")
    if name == "zero3_tuned" and (offloaded := _number(system.get("offload_ratio", 1))) < 1:
        away.append(f"{1 - offloaded:.0%} of the optimizer on the GPU")
    if name == "infinity":
        away.append("optimizer on disk")
    return ", ".join(away) or "all on the host"


def plain_text(value: Any) -> str:
    """One line that every format can hold."""
    if not isinstance(value, str):
        raise TypeError(value)
    return "".join(character if character.isprintable() else " " for character in value)


def _number(value: Any) -> float:
    if value is not None and (type(value) not in (int, float) or not abs(value) < 1e30):
        raise TypeError(value)
    return math.nan if value is None else float(value)
