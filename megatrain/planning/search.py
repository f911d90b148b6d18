"""Searches placements, micro-batch sizes and ways of checkpointing for the fastest policy that fits."""

import bisect
import copy
import itertools
import math
from collections.abc import Callable, Iterator
from dataclasses import replace
from functools import cache, partial
from typing import Any

from megatrain.hardware.machine import Resources
from megatrain.model.size import SMALLEST_SLICE
from megatrain.planning import choices
from megatrain.planning.memory import (
    device_bytes,
    disk_bytes,
    host_bytes,
    input_bytes,
    offloaded_bytes,
    resident_bytes,
)
from megatrain.planning.plan import Plan, Policy
from megatrain.planning.sampling import sampling_cost
from megatrain.planning.timing import relative_seconds
from megatrain.planning.workload import Workload
from megatrain.settings import Settings

KERNEL_BYTES = 1e9  # of GPU memory that libraries take outside the allocator, once they run

_INTERVALS = (1, 2, 4, 8)
# What is allocated at the start, and so stays as it is in a retreat.
_PLACED = (
    "resident_units",
    "optimizer_on_disk",
    "weights_on_disk",
    "gradients_on_disk",
    "offloaded_layers",
    "cached_layers",
    "expert_groups",
)
_RETREAT = 0.7  # of the memory that a plan could do without, the share that it keeps after running out
_MOST_TOKENS_FOR_EXPERTS = 2**17
_GROUP_SIZE = 2**26  # the most weights in a group of experts. The link takes milliseconds for so many
_WORKER_BYTES = 1.5e9  # of host memory that compiling for a GPU takes for a while
_FEWEST_DEPTH_FIRST_TOKENS = 8192  # fewer give the GPU too little work for each visit that Python must queue

Needs = tuple[int, int]  # bytes on the compute device, and on the host


class Search:
    def __init__(self, work: Workload, resources: Resources) -> None:
        self.work = work
        self._settings = settings = work.settings
        self._device_bytes = cache(partial(device_bytes, work))  # a search asks about most policies several times
        self._is_one_memory = resources.is_unified or not work.has_gpu
        self._most_tokens = 32768 if work.has_gpu else 4096  # more at once is no faster
        self._most_targets = 8192 if work.has_gpu else 512
        self._host_budget, self._device_budget = memory_budgets(settings, resources)
        self._disk_budget = (
            _budget(resources.disk_bytes, settings.disk_gb) / resources.ranks if settings.disk_dir else 0
        )

    @property
    def budgets(self) -> tuple[float, float]:
        return self._host_budget, self._device_budget

    def best(self) -> Plan | None:
        policies = list(self.policies())
        fitting = [self._saving_more(policy) for policy in policies if self.fits(policy)]
        if not fitting:
            return None
        fitting += filter(self.fits, itertools.chain.from_iterable(map(self._caching, policies)))
        return self.plan_of(self._with_larger_loss_slice(min(fitting, key=self._rank)))

    def more_cautious(self, plan: Plan) -> Plan | None:
        """For a plan that ran out of memory: one that needs clearly less of the device, with the state where it is."""
        work, failed = self.work, plan.policy
        placed = {name: getattr(failed, name) for name in _PLACED}
        options = (replace(option, **placed) for option in self._schedules())
        needs = {
            option: device_bytes(work, option)
            for option in options
            if offloaded_bytes(work, option) <= plan.offloaded_bytes
        }
        if (least := min(needs.values(), default=math.inf)) >= plan.device_bytes:
            return None
        smaller = copy.copy(self)
        smaller._disk_budget = math.inf  # what is on disk has its space already
        smaller._device_budget = budget = least + _RETREAT * (plan.device_bytes - least)
        fitting = [smaller._saving_more(option) for option, need in needs.items() if need <= budget]
        policy = min(fitting, key=self._rank)
        return replace(plan, policy=policy, device_bytes=device_bytes(work, policy))

    def plan_of(self, policy: Policy) -> Plan:
        work = self.work
        needs = (device_bytes(work, policy), host_bytes(work, policy), offloaded_bytes(work, policy))
        shares_update = work.shares_update and work.size.streamed(policy.resident_units)[0] > 0
        return Plan(policy, work.compiled, *needs, shares_update, disk_bytes(work, policy))

    def policies(self) -> Iterator[Policy]:
        """With no more uncheckpointed layers than were asked for."""
        residents = self._residents() if self._settings.placement == "auto" else [0]
        for groups, schedule, resident in itertools.product(self._expert_groups(), self._schedules(), residents):
            policy = replace(schedule, resident_units=resident, expert_groups=groups)
            if resident <= choices.most_residents(self.work, policy):
                yield self._spilling(self._offloading(policy))

    def _schedules(self) -> Iterator[Policy]:
        """With all state on the host, and nothing else there."""
        settings, work = self._settings, self.work
        intervals = [settings.checkpoint_interval] if settings.checkpoint_interval else _INTERVALS
        saving = min(settings.uncheckpointed_layers or 0, work.size.backward_layers)
        for slice_tokens in self._slices():
            for micro, accumulated in self._batch_splits(one_row=bool(slice_tokens)):
                tokens = slice_tokens or micro * settings.seq_len
                loss_slice = min(max(tokens // 2, 64), self._most_targets)
                policy = Policy(0, micro, accumulated, 1, saving, loss_slice, slice_tokens=slice_tokens)
                if saving:
                    selective = choices.selective_options(work, policy)[0]
                    depth_first = choices.depth_first_by_hand(settings, accumulated)
                    policy = replace(policy, selective_checkpointing=selective, depth_first_size=depth_first)
                yield from (replace(policy, checkpoint_interval=interval) for interval in intervals)

    def needs(self, policy: Policy) -> Needs:
        return self._device_bytes(policy), self._host_bytes(policy)

    def _host_bytes(self, policy: Policy) -> int:
        on_host = host_bytes(self.work, policy) + (int(_WORKER_BYTES) if self.work.has_gpu else 0)
        return on_host + (self._device_bytes(policy) if self._is_one_memory else 0)

    def fits(self, policy: Policy) -> bool:
        is_within = self._host_bytes(policy) <= self._host_budget and self._device_bytes(policy) <= self._device_budget
        return is_within and disk_bytes(self.work, policy) <= self._disk_budget

    def closest(self) -> Needs:
        """Of the policy that comes closest to fitting."""

        def excess(need: Needs) -> tuple[float, int]:
            return max(0, need[0] - self._device_budget) + max(0, need[1] - self._host_budget), sum(need)

        return min(map(self.needs, self.policies()), key=excess)

    def shortfall(self, needs: Needs) -> str:
        on_device, on_host = needs
        needed, present = f"{_gb(on_host)} of host memory", _gb(self._host_budget)
        if self._device_budget < math.inf:
            needed += f"{', with' if self._is_one_memory else ' and'} {_gb(on_device)} of GPU memory"
            present += f" and {_gb(self._device_budget)}"
        else:
            present += ", and there is no GPU"
        on_disk = f" That is with up to {_gb(self._disk_budget)} on disk." if self._settings.disk_dir else ""
        needer = "each rank" if self.work.ranks > 1 else "it"
        with_teacher = " with its teacher" if self._settings.reserved_host_bytes else ""
        return f"The model does not fit{with_teacher}: {needer} needs {needed}, but the budget is {present}.{on_disk}"

    def _with_larger_loss_slice(self, policy: Policy) -> Policy:
        """Each slice reads and writes the head's whole gradient sum, so memory that is left goes to fewer slices."""
        larger = replace(policy, loss_slice=min(2 * policy.loss_slice, self._most_targets))
        return larger if self.work.has_gpu and self.fits(larger) else policy

    def _rank(self, policy: Policy) -> tuple[bool, bool, bool, float, float]:
        """One more round of generating takes longer than resident state saves."""
        rounds = sampling_cost(self.work, policy, self._device_budget)
        return *choices.last_resorts(policy), rounds, self._seconds(policy)

    def _seconds(self, policy: Policy) -> float:
        return relative_seconds(self.work, policy)

    def _residents(self) -> list[int]:
        """Counts whose state alone fits the GPU. Of very many, evenly spaced ones stand for the rest."""
        most = largest(self.work.size.units, lambda count: resident_bytes(self.work, count) <= self._device_budget)
        return sorted({most, *range(min(most, 3)), *range(0, most, most // 64 + 1)})

    def _expert_groups(self) -> list[int]:
        size, by_hand = self.work.size, self._settings.expert_groups
        if by_hand or not (size.experts > 1 and self.work.has_gpu and choices.may_group_experts(self._settings)):
            return [max(1, min(by_hand or 1, size.experts))]
        return [1, math.ceil(size.experts / max(1, min(_GROUP_SIZE // size.expert_size, size.experts // 4)))]

    def _slices(self) -> list[int]:
        """0 stands for whole rows."""
        by_hand, seq_len = self._settings.slice_tokens, self._settings.seq_len
        if by_hand or not self.work.size.sliceable:
            return [by_hand if by_hand and by_hand < seq_len else 0]
        sizes = [size for size in halvings(self._most_tokens) if SMALLEST_SLICE <= size < seq_len]
        return sizes if seq_len > self._most_tokens else [0, *sizes]

    def _batch_splits(self, one_row: bool) -> Iterator[tuple[int, int]]:
        """Rows in a micro-batch and in a gradient accumulation step, largest first."""
        settings = self._settings
        rows = min(settings.accumulation_size or settings.full_rows, settings.full_rows)
        at_once = min(settings.depth_first_size or rows, rows)
        if one_row:
            micros = [1]
        elif settings.micro_batch_size:
            micros = [min(settings.micro_batch_size, at_once)]
        else:
            # Each expert sees only a few of the tokens, so a mixture gains from far more of them at once.
            tokens = (
                _MOST_TOKENS_FOR_EXPERTS if self.work.size.expert_weights and self.work.has_gpu else self._most_tokens
            )
            most = max(1, tokens // settings.seq_len)
            micros = list(dict.fromkeys(even_share(rows, limit) for limit in halvings(min(most, at_once))))
        for micro in micros:
            sizes = [min(count * micro, rows) for count in halvings(math.ceil(rows / micro))]
            yield from ((micro, size) for size in (sizes if choices.may_accumulate(settings) else [rows]))

    def _offloading(self, policy: Policy) -> Policy:
        """Send as few saved inputs to the host as make the rest fit the GPU."""
        work, layers = self.work, self._settings.offloaded_layers
        if layers is None:
            if not work.has_gpu or self._device_bytes(policy) <= self._device_budget:
                return policy
            excess = self._device_bytes(replace(policy, offloaded_layers=1)) - self._device_budget
            layers = (1 + max(0, math.ceil(excess / input_bytes(work, policy)))) * policy.checkpoint_interval
        return replace(policy, offloaded_layers=min(layers, work.size.backward_layers - policy.uncheckpointed_layers))

    def _spilling(self, policy: Policy) -> Policy:
        """Send as little to disk as makes the rest fit the host, or else as much as the disk takes."""
        if not self._disk_budget or self._host_bytes(policy) <= self._host_budget:
            return policy
        if self._device_bytes(policy) > self._device_budget or not choices.may_spill_gradients(self.work, policy):
            return self._spilling_in_order(policy, gradients_first=False)
        options = [self._spilling_in_order(policy, gradients_first) for gradients_first in (False, True)]
        return min(
            options, key=lambda option: (max(self._host_bytes(option), self._host_budget), self._seconds(option))
        )

    def _spilling_in_order(self, policy: Policy, gradients_first: bool) -> Policy:
        """Every streamed unit gives up one kind of state before any gives up the next."""
        kinds = [*(["gradients_on_disk"] if gradients_first else []), "optimizer_on_disk"]
        kinds += ["weights_on_disk"] if policy.expert_groups == 1 else []
        streamed = self.work.size.units - policy.resident_units

        def spilling(count: int) -> Policy:
            counts: dict[str, Any] = {kind: min(max(0, count - n * streamed), streamed) for n, kind in enumerate(kinds)}
            return replace(policy, **counts)

        all_of_it = len(kinds) * streamed
        too_few = largest(all_of_it, lambda count: self._host_bytes(spilling(count)) > self._host_budget)
        most = largest(all_of_it, lambda count: disk_bytes(self.work, spilling(count)) <= self._disk_budget)
        return spilling(min(too_few + 1, most))

    def _saving_more(self, policy: Policy) -> Policy:
        """Spend spare memory on layers that are not recomputed."""
        if not choices.may_save_activations(self._settings, policy):
            return policy
        sizes = {choices.depth_first_by_hand(self._settings, policy.accumulation_size)}
        if policy.resident_units or policy.cached_layers:  # else every group would upload every weight again
            sizes.add(self._depth_first_size(policy))
        return min((self._saving_most(policy, rows) for rows in sorted(sizes)), key=self._seconds)

    def _caching(self, policy: Policy) -> Iterator[Policy]:
        """Depth-first order with the weights kept on the GPU. A large step needs less memory in it than without."""
        rows = self._depth_first_size(policy)
        by_hand = self._settings.offloaded_layers
        if by_hand or not (rows and self.work.has_gpu and choices.may_save_activations(self._settings, policy)):
            return
        for offloading in (False, True) if by_hand is None else (False,):
            caching = self._saving_most(replace(policy, offloaded_layers=0), rows, cached=True, offloading=offloading)
            if caching.cached_layers:
                yield caching

    def _depth_first_size(self, policy: Policy) -> int:
        rows = policy.micro_batch_size
        is_planned = self._settings.depth_first_size is None and not policy.slice_tokens
        if is_planned and rows < policy.accumulation_size and rows * self.work.seq_len >= _FEWEST_DEPTH_FIRST_TOKENS:
            return rows
        return choices.depth_first_by_hand(self._settings, policy.accumulation_size)

    def _saving_most(self, policy: Policy, depth_first: int, cached: bool = False, offloading: bool = False) -> Policy:
        """With `offloading`, the checkpointed layers' inputs go to the host to make room."""
        depth = self.work.size.backward_layers
        # A long row's attention takes so long that saving its output always repays offloading.
        offloading |= bool(policy.slice_tokens)
        most = 0 if policy.offloaded_layers and not offloading else depth

        def saving(count: int, selective: bool) -> Policy:
            more = replace(
                policy, uncheckpointed_layers=count, selective_checkpointing=selective, depth_first_size=depth_first
            )
            more = replace(more, cached_layers=count) if cached else more
            return self._offloading(replace(more, offloaded_layers=0)) if offloading else more

        def pays(count: int, selective: bool) -> bool:
            """In depth-first order, one more such layer can cost more waiting than it saves arithmetic."""
            more = saving(count, selective)
            return self.fits(more) and not (
                depth_first and not cached and self._seconds(more) > self._seconds(saving(count - 1, selective))
            )

        options = [
            saving(
                most if cached and pays(most, selective) else largest(most, partial(pays, selective=selective)),
                selective,
            )
            for selective in choices.selective_options(self.work, policy)
        ]
        best = max(options, key=lambda option: option.uncheckpointed_layers)
        return best if best.uncheckpointed_layers >= depth / 10 else policy  # fewer do not repay compiling


def largest(most: int, holds: Callable[[int], bool]) -> int:
    """The largest count from 1 to `most` for which `holds` is true, or 0."""
    return bisect.bisect_left(range(1, most + 1), True, key=lambda count: not holds(count))


def halvings(value: int) -> list[int]:
    return [value] if value == 1 else [value, *halvings(math.ceil(value / 2))]


def even_share(rows: int, limit: int) -> int:
    """A micro-batch size up to `limit`. One that divides the batch is preferred, since one shape compiles once."""
    divisors = (share for share in range(limit, limit // 2, -1) if rows % share == 0)
    return next(divisors, math.ceil(rows / math.ceil(rows / limit)))


def memory_budgets(settings: Settings, free: Resources) -> tuple[float, float]:
    """One rank's bytes on the host, and on the compute device."""
    gpu_bytes = None if free.gpu_bytes is None else int(free.gpu_bytes - KERNEL_BYTES)
    return _budget(free.host_bytes, settings.host_gb) / free.ranks, _budget(gpu_bytes, settings.gpu_gb)


def _budget(free_bytes: int | None, stated_gb: float | None) -> float:
    return min(math.inf if free_bytes is None else free_bytes, math.inf if stated_gb is None else stated_gb * 1e9)


def _gb(size_bytes: float) -> str:
    return f"{size_bytes / 1e9:,.1f} GB" if size_bytes >= 1e9 else f"{size_bytes / 1e9:.2g} GB"
