"""A plan: the choices that the engine runs by, and the memory that they should take."""

import math
from collections.abc import Mapping
from dataclasses import asdict, dataclass, fields
from typing import Any

from megatrain.config.migration import migrated
from megatrain.errors import InputError


@dataclass(frozen=True)
class Policy:
    """Sizes count full rows. `Settings` describes the fields of the same name."""

    resident_units: int  # how many of `ModelSize.by_residence` keep their state on the compute device
    micro_batch_size: int
    accumulation_size: int
    checkpoint_interval: int
    uncheckpointed_layers: int  # with slices, these save only their input and their attention's output
    loss_slice: int  # targets whose logits exist at once
    offloaded_layers: int = 0
    slice_tokens: int = 0  # 0 keeps rows whole
    selective_checkpointing: bool = False
    depth_first_size: int = 0  # 0 takes a whole accumulation step at once
    optimizer_on_disk: int = 0  # this many last units keep on disk the state that only the update reads
    weights_on_disk: int = 0  # this many of those units keep their weights and gradient on disk too
    cached_layers: int = 0  # the head and this many last layers are uploaded once a step, and stay for all groups
    gradients_on_disk: int = 0  # this many last units keep their gradient on disk, even if their weights are not
    expert_groups: int = 1  # with more, a layer is never on the compute device whole

    @property
    def groups(self) -> int:
        """How many depth-first groups an accumulation step has."""
        return math.ceil(self.accumulation_size / (self.depth_first_size or self.accumulation_size))

    @property
    def uses_disk(self) -> bool:
        return bool(self.optimizer_on_disk or self.gradients_on_disk)


@dataclass(frozen=True)
class Plan:
    policy: Policy
    compiled: bool
    device_bytes: int
    host_bytes: int
    offloaded_bytes: int = 0  # the part of `host_bytes` that holds offloaded inputs
    shares_update: bool = False
    disk_bytes: int = 0
    disk_dir: str | None = None  # the folder that the plan found, if the settings name none

    @classmethod
    def from_record(cls, recorded: Mapping[str, Any]) -> "Plan":
        """From a record's `plan`, or from `Engine.describe`. The engine works out the memory anew."""
        values = migrated({"plan": recorded})["plan"]
        try:
            policy = Policy(**{field.name: values[field.name] for field in fields(Policy) if field.name in values})
            return cls(policy, values["compiled"], 0, 0, shares_update=values.get("shares_update", False))
        except (TypeError, KeyError) as error:
            raise InputError("That is not the plan of a run with system=megatrain.") from error

    def for_record(self) -> dict[str, Any]:
        return asdict(self.policy) | {
            "compiled": self.compiled,
            "shares_update": self.shares_update,
            "planned_device_gb": self.device_bytes / 1e9,
            "planned_host_gb": self.host_bytes / 1e9,
            "planned_disk_gb": self.disk_bytes / 1e9,
        }
