"""Tables of single runs that show what the engine can do, each row with the overrides that repeat it."""

import json
from collections import Counter
from collections.abc import Iterable
from statistics import median

from megatrain.config.parsing import parse_config
from megatrain.config.schema import Config, dotted
from megatrain.hardware.lanes import COMPUTE
from publishing.records import Record, gpu_of, host_of, precision_of, records_in, steady_seconds
from publishing.tables import Rows

_OVERRIDES = (
    *("model.fold", "data.lengths", "train.seq_len", "train.micro_batch_size", "train.loss", "parallel.ranks"),
    *("data.share_prefixes", "model.lora_rank"),
    *(key for key in dotted(Config()) if key.startswith("system.")),
    *("optim.name", "optim.clip", "memory.gpu_gb", "memory.host_gb"),
)
_PASSES = {
    "Forward": ("embed", "forward", "forward_offloading_input", "forward_saving"),
    "Head and loss": ("loss",),
    "Backward with recomputing": ("backward",),
    "Backward without": ("backward_from_saved", "embed_backward"),
}


def full_depth() -> Rows:
    found = (records_in("throughput") | records_in("small-gpu")).values()
    plain = [record for record in found if record["status"] == "ok" and not record["config"]["experiment"]]
    for record in sorted(plain, key=lambda record: (record["parameters"], -record["tokens_per_second"])):
        row = _run(record)
        if record["config"]["measure"]["warmup_tokens"]:
            row["`python run.py`"] += " *"
        yield {
            **row,
            **_rate(record),
            "Steady step, seconds": f"{steady_seconds(record):#.3g}",
            "Host GB": f"{record['peak_host_gb']:.1f}",
            "GPU GB": f"{record['peak_gpu_gb']:.1f}",
        }


def fewer_bytes() -> Rows:
    return _with_disks(_by_size("fewer-bytes"))


def learning_at_scale() -> Rows:
    for record in _by_size("fewer-bytes", "adafactor-rate"):
        if (config := record["config"])["data"]["path"]:
            yield {
                "Model": config["model"]["name"].upper(),
                "Setting": precision_of(record),
                "`optim.lr`": f"{config['optim']['lr']:g}",
                "`optim.schedule`": config["optim"]["schedule"],
                "Each step's loss": ", ".join(f"{loss:.2f}" for loss in record["losses"]),
            }


def cpu_update() -> Rows:
    for record in records_in("cpu-update").values():
        seconds = median(record["update_wait_seconds"][-record["timed_steps"] :])
        yield {
            "`system.moments`": record["plan"]["moments"],
            "Seconds an update": f"{seconds:.2f}",
            "Billions of parameters a second": f"{record['parameters'] / seconds / 1e9:.1f}",
            **_memory(record),
        }


def default_speed() -> Rows:
    for record in _speed_runs():
        yield {**_run(record), "Host": host_of(record), **_rate(record)}


def where_a_step_goes() -> Rows:
    """The profile of the last step, since a run of two steps has no other that is timed."""
    for record in _speed_runs():
        seconds = Counter[str]()
        for span in record["timeline"]:
            if (span["lane"], span["step"]) == (COMPUTE, len(record["losses"])):
                seconds[span["name"].partition(":")[0]] += span["end"] - span["start"]
        yield {
            "Tokens a second, as above": f"{record['tokens_per_second']:,.0f}",
            **{heading: f"{sum(seconds[name] for name in names):.2f}" for heading, names in _PASSES.items()},
            "Waiting for transfers": f"{record['transfer_wait_seconds'][-1]:.2f}",
            "The last update": f"{record['last_update_seconds']:.2f}",
        }


def newer_families() -> Rows:
    return _with_rates(_by_size("families"))


def newer_families_in_24_gb() -> Rows:
    for record in _by_size("families-24gb"):
        yield {**_run(record), "`model.layers`": str(record["config"]["model"]["layers"]), **_memory(record)}


def one_rank() -> Rows:
    return _with_rates(records_in("ranks").values())


def fine_tuning_at_7b() -> Rows:
    return _with_rates(_by_size("fine-tuning-7b"))


def workloads() -> Rows:
    return _with_disks(_by_size("workloads"))


def _with_disks(records: Iterable[Record]) -> Rows:
    for record in records:
        disk_gb = record["plan"]["planned_disk_gb"]
        yield {**_run(record), **_rate(record), **_memory(record), "Disk GB": f"{disk_gb:.1f}" if disk_gb else ""}


def _by_size(*folders: str) -> list[Record]:
    found = (record for folder in folders for record in records_in(folder).values())
    return sorted(found, key=lambda record: record["parameters"])


def _speed_runs() -> list[Record]:
    def order(record: Record) -> tuple[bool, bool, int]:
        config = record["config"]
        return config["data"]["lengths"] == "chat", config["system"]["fp8"], config["train"]["batch_size"]

    beside_peers = (
        record
        for record in _by_size("headline", "chat")
        if (record["config"]["system"]["name"], record["config"]["model"]["name"]) == ("megatrain", "7b")
    )
    return sorted([*_by_size("speed"), *beside_peers], key=order)


def _with_rates(records: Iterable[Record]) -> Rows:
    return ({**_run(record), **_rate(record), **_memory(record)} for record in records)


def _overrides(record: Record) -> str:
    config = parse_config(record["config"])
    given, defaults = dotted(config), dotted(Config()) | {"train.seq_len": 1024}
    words = [f"model={config.model.name}"]
    for key in (key for key in _OVERRIDES if given[key] != defaults[key]):
        words.append(f"{key}={given[key]:g}" if isinstance(given[key], float) else f"{key}={json.dumps(given[key])}")
    return " ".join(words).replace('"', "") + (" model.freeze=..." if config.model.freeze else "")


def _run(record: Record) -> dict[str, str]:
    rows = record["config"]["train"]["batch_size"]
    return {"`python run.py`": f"`{_overrides(record)}`", "GPU": gpu_of(record), "Rows": str(rows)}


def _rate(record: Record) -> dict[str, str]:
    rate = f"{record['tokens_per_second']:,.0f}" + (", folded" if record["kind"] == "folded" else "")
    return {"Timed steps": str(record["timed_steps"]), "Tokens a second": rate}


def _memory(record: Record) -> dict[str, str]:
    plan = record["plan"]
    return {
        "Host GB, and the plan's": f"{record['peak_host_gb']:.1f}, {plan['planned_host_gb']:.1f}",
        "GPU GB, and the plan's": f"{record['peak_gpu_gb']:.1f}, {plan['planned_device_gb']:.1f}",
    }
