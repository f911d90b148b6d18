"""Lists the keys for `--help`."""

import json
from dataclasses import fields, is_dataclass

from megatrain.config.schema import OPTIONS, Config, dotted


def describe_keys() -> str:
    defaults, lines, last_group = dotted(Config()), [], None
    for key in _keys_in_order():
        value = defaults[key]
        shown = key if value in (None, {}) else f"{key}={value if isinstance(value, str) else json.dumps(value)}"
        group = key.rpartition(".")[0]
        if group != last_group:
            lines.append("")
        lines.append(f"  {shown:34}{OPTIONS[key].help}")
        last_group = group
    return "\n".join(lines)


def _keys_in_order() -> list[str]:
    """A group's own keys come before those that it inherits from the engine, which are keyword-only."""
    keys = []
    for name, value in vars(Config()).items():
        if is_dataclass(value):
            keys += [f"{name}.{each.name}" for each in sorted(fields(value), key=lambda each: bool(each.kw_only))]
        else:
            keys.append(name)
    return keys
