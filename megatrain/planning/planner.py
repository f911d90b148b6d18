"""Plans for one model on one machine, under any settings."""

import math
from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Any

from megatrain.errors import Alternative, DoesNotFit
from megatrain.hardware.disks import LocalDisk
from megatrain.hardware.machine import Resources
from megatrain.model.size import ModelSize
from megatrain.planning import choices, ladder
from megatrain.planning.plan import Plan
from megatrain.planning.search import Search, halvings, largest
from megatrain.planning.timing import CPU_RATES, Rates, deferred_parameters, step_time
from megatrain.planning.workload import Workload, compute_dtype
from megatrain.settings import Settings
from megatrain.state.layout import Layout

_MOST_ON_DISK = 0.25  # of the state, on a disk that the user did not name
_PLANNED = (
    *("host_gb", "gpu_gb", "accumulation_size", "checkpoint_interval"),
    *("uncheckpointed_layers", "offloaded_layers", "slice_tokens", "expert_groups"),
)


@dataclass(frozen=True)
class Planner:
    """`layout_for` says what a parameter stores, given the settings and the type of the arithmetic.

    `find_disk` is asked only when the state does not fit in memory, and the settings name no folder for it.
    """

    size: ModelSize
    resources: Resources
    layout_for: Callable[[Settings, str], Layout]
    find_disk: Callable[[], LocalDisk | None] = lambda: None

    def workload(self, settings: Settings) -> Workload:
        choices.check_settings(settings)
        has_gpu = self.resources.gpu_bytes is not None
        layout = self.layout_for(settings, compute_dtype(settings.dtype, has_gpu))
        return Workload(self.size, settings, layout, has_gpu, self.resources.ranks)

    def search(self, settings: Settings) -> Search:
        return Search(self.workload(settings), self.resources)

    def best(self, settings: Settings) -> Plan | None:
        """The fastest plan that fits, among those that the settings allow."""
        return self.search(settings).best() or self._spilling(settings)[0]

    def plan(self, settings: Settings) -> Plan:
        """As `best`, but raises DoesNotFit if there is none."""
        search = self.search(settings)
        if plan := search.best():
            return plan
        plan, obstacle = self._spilling(settings)
        if plan is None:
            raise DoesNotFit(search.shortfall(search.closest()) + obstacle, *self._remedies(settings))
        return plan

    def replay(self, plan: Plan, settings: Settings) -> Plan:
        """The same choices, with the memory that they need here."""
        settings = replace(settings, compile=plan.compiled, share_update=plan.shares_update)
        if plan.policy.uses_disk and choices.may_find_disk(settings) and (disk := self.find_disk()):
            planner, settings = self._with_disk(disk, settings)
            return replace(planner.replay(plan, settings), disk_dir=disk.folder)
        search = self.search(settings)
        choices.check_policy(search.work, plan.policy)
        if not search.fits(plan.policy):
            raise DoesNotFit(
                search.shortfall(search.needs(plan.policy)), advice="Leave out the plan to get one that fits."
            )
        return search.plan_of(plan.policy)

    def fits(self, settings: Settings) -> bool:
        search = self.search(settings)
        return any(map(search.fits, search.policies()))

    def alternatives(self, settings: Settings, rates: Rates | None = None) -> list[Alternative]:
        """The settings with fewer bytes in memory that would fit, exact ones first. None is ever chosen unasked."""
        found = []
        for saving in ladder.rungs(settings):
            changed = replace(settings, **saving.changes)
            if choices.conflict(changed) or not (plan := (search := self.search(changed)).best()):
                continue
            if plan.disk_bytes or "disk_dir" not in saving.changes:
                work, policy = search.work, plan.policy
                seconds = step_time(work, policy, rates or Rates(), deferred_parameters(work, policy)).step
                rate = work.ranks * work.batch_size * work.seq_len / seconds if work.has_gpu else None
                found.append(Alternative(saving.changes, changed.is_exact, saving.gives_up, rate, plan.disk_bytes))
        return sorted(found, key=lambda alternative: not alternative.exact)

    def _with_disk(self, disk: LocalDisk, settings: Settings) -> tuple["Planner", Settings]:
        resources = replace(self.resources, disk_bytes=disk.free_bytes)
        return replace(self, resources=resources), replace(settings, disk_dir=disk.folder)

    def _spilling(self, settings: Settings) -> tuple[Plan | None, str]:
        """A plan with a small part of the state on a local disk, or else a sentence on why a disk would not do."""
        if not choices.may_find_disk(settings) or not (disk := self.find_disk()):
            return None, ""
        work = self.workload(settings)
        small_bytes = int(_MOST_ON_DISK * work.layout.host_bytes * work.size.trained.streamed(0)[0])
        small_bytes = small_bytes * self.resources.ranks // work.ranks
        planner, settings = self._with_disk(disk._replace(free_bytes=min(disk.free_bytes, small_bytes)), settings)
        if not (plan := planner.search(settings).best()):
            return None, ""
        rates = Rates() if work.has_gpu else CPU_RATES
        slow, unhindered = (
            step_time(work, plan.policy, replace(rates, disk_bytes=rate)).step for rate in (disk.measure(), math.inf)
        )
        if slow > 2 * unhindered:
            return None, f" The local disk would make a step {slow / unhindered:,.1f} times as long."
        return replace(plan, disk_dir=disk.folder), ""

    def _remedies(self, settings: Settings) -> tuple[list[dict[str, Any]], list[Alternative]]:
        """Changes that would fit: freeing what was set by hand, the longest rows, a smaller batch or fewer layers."""

        def fits_with(changes: dict[str, Any]) -> bool:
            others = {key: value for key, value in changes.items() if key != "layers"}
            model = replace(self.size, layers=self.size.layers[: changes.get("layers")], other_layers=0)
            changed = replace(settings, **others)
            return not choices.conflict(changed) and replace(self, size=model).fits(changed)

        def needed(changes: dict[str, Any]) -> dict[str, Any]:
            for key in list(changes):
                if fits_with(fewer := {other: value for other, value in changes.items() if other != key}):
                    changes = fewer
            return changes

        def deepest(changes: dict[str, Any]) -> int:
            return largest(len(self.size.layers) - 1, lambda layers: fits_with({"layers": layers, **changes}))

        loosest: dict[str, Any] = {
            "weight_slots": 1,  # these two come first, so that they are named only if nothing else helps
            "gradient_slots": 1,
            "dtype": "bf16",
            "micro_batch_size": 1,
            "placement": "host" if settings.fold else "auto",
        }
        loosest |= dict.fromkeys(_PLANNED)
        remedies = [needed(loosest)] if fits_with(loosest) else []
        step = 1024 if settings.seq_len > 2048 else 128
        if length := step * largest((settings.seq_len - 1) // step, lambda count: fits_with({"seq_len": step * count})):
            remedies.append({"seq_len": length})
        if fits_with({"batch_size": 1}):
            rows = next(rows for rows in halvings(settings.batch_size) if fits_with({"batch_size": rows}))
            remedies.append({"batch_size": rows})
        alternatives = self.alternatives(settings)
        if not alternatives and not fits_with(loosest):  # perhaps with both
            for found in self.alternatives(replace(settings, **loosest))[:1]:
                freed = {key: value for key, value in needed(loosest | dict(found.changes)).items() if key in loosest}
                alternatives = [found._replace(changes={**freed, **found.changes}, tokens_per_second=None)]
        if layers := deepest({}):
            remedies.append({"layers": layers})
        elif not remedies and not alternatives and (layers := deepest(loosest)):
            remedies.append(needed({"layers": layers, **loosest}))
        return remedies, alternatives
