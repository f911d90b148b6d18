"""The settings that store fewer bytes, from those that give up nothing but speed to those that give up the most."""

from collections.abc import Iterator
from typing import Any, NamedTuple

from megatrain.settings import Settings

DISK_DIR = "offload"  # suggested when the user has named no folder


class Saving(NamedTuple):
    changes: dict[str, Any]
    gives_up: str


_DISK = Saving({"disk_dir": DISK_DIR}, "some of the disk's life")
_IN_BACKWARD = Saving({"clip": 0, "update_in_backward": True}, "gradient clipping")
_INT8 = Saving({"moments": "int8"}, "fp32 moments")
_BF16 = Saving({"weights": "bf16"}, "fp32 master weights")
_ADAFACTOR = Saving({"optimizer": "adafactor", "moments": "fp32"}, "AdamW")

_RUNGS = (
    (_IN_BACKWARD,),
    (_DISK,),
    (_IN_BACKWARD, _DISK),
    (_INT8,),
    (_BF16,),
    (_INT8, _IN_BACKWARD),
    (_INT8, _DISK),
    (_INT8, _IN_BACKWARD, _DISK),
    (_INT8, _BF16),
    (_INT8, _BF16, _IN_BACKWARD),
    (_INT8, _BF16, _IN_BACKWARD, _DISK),
    (_ADAFACTOR, _IN_BACKWARD),
    (_ADAFACTOR, _IN_BACKWARD, _DISK),
    (_ADAFACTOR, _IN_BACKWARD, _BF16),
    (_ADAFACTOR, _IN_BACKWARD, _BF16, _DISK),
)


def rungs(settings: Settings) -> Iterator[Saving]:
    """Each with what it changes in `settings`, and what that gives up besides what they already have."""
    seen: list[dict[str, Any]] = [{}]
    for rung in [(_DISK,)] if settings.has_adapters else _RUNGS:  # the others shrink only what trains
        wanted = {key: value for saving in rung for key, value in saving.changes.items()}
        changes = {key: value for key, value in wanted.items() if getattr(settings, key) != value}
        if settings.disk_dir:
            changes.pop("disk_dir", None)
        if changes not in seen:
            seen.append(changes)
            *others, last = [saving.gives_up for saving in rung if saving.changes.keys() & changes]
            yield Saving(changes, f"{', '.join(others)} and {last}" if others else last)
