"""The only place that knows earlier releases' names. It updates stored records, and tells a user the current name."""

from collections.abc import Mapping
from typing import Any

_RENAMED = {
    "wave_size": "accumulation_size",
    "trip_size": "depth_first_size",
    "kept_layers": "uncheckpointed_layers",
    "lean": "selective_checkpointing",
    "shelf_bytes": "offloaded_bytes",
}
_REMOVED = ("lend_state",)


def why_gone(key: str) -> str | None:
    """What to tell a user who gives a key or a setting that no longer exists. None for any other name."""
    name = key.removeprefix("system.")
    if name in _RENAMED:
        return f"{key} is now {key.removesuffix(name)}{_RENAMED[name]}."
    return f"{key} had no effect, and was removed. Leave it out." if name in _REMOVED else None


def migrated(record: Mapping[str, Any]) -> dict[str, Any]:
    """A record as this release would write it. A damaged part stays as it is, for the reader to refuse.

    The removed options that the run had set move from its config to `removed_options`.
    """
    record = dict(record)
    if isinstance(record.get("plan"), Mapping):
        record["plan"] = _renamed(record["plan"])
    if not isinstance(record.get("config"), dict):
        return record
    config = record["config"] = dict(record["config"])
    if isinstance(stored := config.get("system"), dict):
        system = config["system"] = _renamed(stored)
        if "accumulation_size" not in stored:  # in those releases, true was the default and left the choice to the plan
            system |= {name: None for name in ("lend_state", "selective_checkpointing") if system.get(name)}
        removed = {name: system.pop(name, None) for name in _REMOVED}
        record.setdefault("removed_options", {name: value for name, value in removed.items() if value is not None})
    checkpoint = config.get("checkpoint")
    if "save" not in config and isinstance(checkpoint, dict) and not checkpoint.get("dir"):
        config["checkpoint"] = checkpoint | {"keep": None}  # those releases stored 2 even for a run that saved nothing
    return record


def _renamed(values: Mapping[str, Any]) -> dict[str, Any]:
    """A record may hold a value under its former name, its current name or both."""
    current = {name: value for name, value in values.items() if name not in _RENAMED}
    for former, name in _RENAMED.items():
        if former in values and current.get(name) is None:
            current[name] = values[former]
    return current
