"""Tables of single runs that show what the engine can do, each row with the overrides that repeat it."""

import json
from collections.abc import Iterable
from pathlib import Path

from megatrain.config.parsing import parse_config
from megatrain.config.schema import Config, dotted
from publishing.records import Record, gpu_of, records_in, timed_mean
from publishing.tables import Rows, commit_of

_OVERRIDES = (
    *("task", "model.lora_rank", "train.loss", "train.reward", "train.teacher", "train.samples"),
    *("data.lengths", "train.seq_len", "train.micro_batch_size"),
    *(key for key in dotted(Config()) if key.startswith("system.")),
    *("optim.name", "optim.clip", "memory.gpu_gb", "memory.host_gb"),
)


def default_speed() -> Rows:
    found = (records_in("headline") | records_in("chat") | records_in("speed")).values()
    (machine,) = {record["machine_id"] for record in records_in("speed").values()}
    engines = (record for record in found if record["config"]["system"]["name"] == "megatrain")
    return _runs(run for run in engines if (run["machine_id"], run["config"]["model"]["name"]) == (machine, "7b"))


def fewer_bytes() -> Rows:
    return _runs([_of_model("throughput", "14b"), *records_in("fewer-bytes").values()])


def small_machine() -> Rows:
    return _runs(records_in("small-machine").values())


def workloads() -> Rows:
    return _runs(records_in("workloads").values())


def largest_models() -> Rows:
    return _runs([*records_in("on-disk").values(), _of_model("throughput", "120b")])


def post_training() -> Rows:
    return _runs(records_in("post-training").values())


def post_training_of_large_models() -> Rows:
    return _runs(records_in("post-training-large").values())


def uneven_replies() -> Rows:
    for record in records_in("uneven-replies").values():
        replies = record["config"]["train"]["batch_size"] * record["config"]["train"]["samples"]
        yield {
            "Replies": str(replies),
            "Mean length": f"{record['step_tokens'][-1] / replies:,.0f}",
            "Tokens/s": f"{record['tokens_per_second']:,.0f}",
            **commit_of(record),
        }


def pictures() -> Rows:
    for record in records_in("pictures").values():
        config = record["config"]
        cap = f", `memory.gpu_gb={gb:g}`" if (gb := config["memory"]["gpu_gb"]) else ""
        yield {
            "Rows": Path(config["data"]["path"]).stem + cap,
            "Timed steps": str(record["timed_steps"]),
            "Seconds a step": f"{timed_mean(record, 'step_seconds'):.2f}",
            "Of them waiting for images": f"{timed_mean(record, 'decoding_wait_seconds'):.3f}",
            "PFLOP a step": f"{timed_mean(record, 'step_flops') / 1e15:.2f}",
            "Host/GPU GB": _memory(record),
            **commit_of(record),
        }


def untuned_mixture() -> Rows:
    for record in records_in("untuned-mixture").values():
        saves = zip(record["checkpoint_bytes"], record["checkpoint_seconds"], strict=True)
        yield {
            "`memory.gpu_gb`": f"{cap:g}" if (cap := record["config"]["memory"]["gpu_gb"]) else "the whole card",
            "Tokens/s": f"{record['tokens_per_second']:,.0f}",
            "Checkpoint": ", ".join(f"{size / 1e9:.0f} GB in {seconds:.0f} seconds" for size, seconds in saves),
            **commit_of(record),
        }


def _of_model(folder: str, model: str) -> Record:
    unfolded = (record for record in records_in(folder).values() if record["kind"] != "folded")
    (record,) = (record for record in unfolded if record["config"]["model"]["name"] == model)
    return record


def _runs(records: Iterable[Record]) -> Rows:
    for record in sorted(records, key=lambda record: (record["parameters"], len(_overrides(record)))):
        config, losses = record["config"], record["losses"]
        learns = config["data"]["path"] and not config["model"].get("lora_rank")  # a frozen random base cannot
        yield {
            "`python run.py`": f"`{_overrides(record)}`"
            + (f", loss {losses[0]:.2f} to {losses[-1]:.2f}" if learns else ""),
            "GPU": gpu_of(record),
            "Steps": f"{len(record['step_seconds'])}x{config['train']['batch_size']}",
            "Tokens/s": f"{record['tokens_per_second']:,.0f}",
            "Host/GPU GB": _memory(record),
            **commit_of(record),
        }


def _memory(record: Record) -> str:
    return f"{record['peak_host_gb']:.0f}/{record['peak_gpu_gb']:.0f}"


def _overrides(record: Record) -> str:
    config = parse_config(record["config"])
    given, defaults = dotted(config), dotted(Config()) | {"train.seq_len": 1024}
    words = [f"model={config.model.name}"]
    for key in (key for key in _OVERRIDES if given[key] != defaults[key]):
        words.append(f"{key}={given[key]:g}" if isinstance(given[key], float) else f"{key}={json.dumps(given[key])}")
    return " ".join(words).replace('"', "")
