"""Which choices go together. No other module decides that.

A combination that cannot run is an error. A hand-set option that runs but changes nothing gets a notice.
"""

from collections.abc import Iterator
from dataclasses import fields

from megatrain.errors import InputError
from megatrain.planning.plan import Plan, Policy
from megatrain.planning.workload import Workload
from megatrain.settings import Settings


def conflict(settings: Settings) -> str | None:
    """Why these settings cannot run together, if they cannot."""
    in_backward, is_adafactor = settings.update_in_backward, settings.optimizer == "adafactor"
    is_accumulated = (settings.accumulation_size or settings.full_rows) < settings.full_rows
    is_grouped = (settings.expert_groups or 1) > 1
    rules = [
        (settings.fold and settings.placement != "host", 'fold needs placement="host".'),
        (
            settings.fold and (in_backward or is_adafactor or settings.disk_dir or settings.freeze),
            "fold times AdamW in host memory, so it cannot be used with update_in_backward, Adafactor, disk_dir or "
            "freeze.",
        ),
        (
            in_backward and settings.clip,
            "update_in_backward needs optim.clip=0, since the global norm is known only after backward.",
        ),
        (in_backward and is_accumulated, "update_in_backward stores no gradient, so accumulation_size cannot be used."),
        (
            settings.ranks and (is_adafactor or settings.fold),
            "A rank holds a part of each tensor, so ranks cannot be used with Adafactor or fold.",
        ),
        (
            is_grouped and not may_group_experts(settings),
            "expert_groups cannot be used with Adafactor, ranks or uncheckpointed_layers.",
        ),
        (settings.fp8 and settings.dtype == "fp32", "fp8 needs dtype=bf16."),
        (is_adafactor and settings.moments != "fp32", f"moments={settings.moments} is for AdamW. Adafactor has none."),
    ]
    return next((reason for is_broken, reason in rules if is_broken), None)


def check_settings(settings: Settings) -> None:
    if reason := conflict(settings):
        raise InputError(reason)


def check_policy(work: Workload, policy: Policy) -> None:
    """For a plan that comes from outside. The search makes none that would be refused."""
    size, depth = work.size, work.size.backward_layers
    streamed = size.units - policy.resident_units
    is_whole = policy.expert_groups == 1
    limits = {
        "expert_groups": (1, max(1, size.experts) if may_group_experts(work.settings) else 1),
        "resident_units": (0, 0 if work.settings.fold else most_residents(work, policy)),
        "micro_batch_size": (1, policy.depth_first_size or policy.accumulation_size),
        "accumulation_size": (work.batch_size if work.settings.update_in_backward else 1, 2**20),
        "checkpoint_interval": (1, 2**20),
        "uncheckpointed_layers": (0, depth * is_whole),
        "loss_slice": (1, 2**31),
        "offloaded_layers": (0, depth - policy.uncheckpointed_layers),
        "slice_tokens": (0, work.seq_len if size.sliceable else 0),
        "depth_first_size": (0, policy.accumulation_size),
        "cached_layers": (0, depth * is_whole),
        "optimizer_on_disk": (0, streamed if work.settings.disk_dir else 0),
        "weights_on_disk": (0, policy.optimizer_on_disk * is_whole),
        "gradients_on_disk": (0, streamed if work.settings.disk_dir and may_spill_gradients(work, policy) else 0),
    }
    for name, (least, most) in limits.items():
        if type(value := getattr(policy, name)) is not int or not least <= value <= most:
            raise InputError(f"The plan does not suit this model: its {name} is {value!r}, not from {least} to {most}.")


def uses_triton(work: Workload, plan: Plan) -> bool:
    """On a GPU: for compiled layers, and for AdamW on state that is there."""
    return plan.compiled or plan.shares_update or bool(plan.policy.resident_units and not work.layout.whole_tensors)


def may_group_experts(settings: Settings) -> bool:
    """Adafactor updates whole tensors on the device, and ranks gather whole layers there."""
    return not (settings.optimizer == "adafactor" or settings.ranks or settings.uncheckpointed_layers)


def most_residents(work: Workload, policy: Policy) -> int:
    return work.size.units - len(work.size.layers) * (policy.expert_groups > 1)


def may_spill_gradients(work: Workload, policy: Policy) -> bool:
    """Whether gradients may go to disk by themselves. The backward pass then hides their writing."""
    return work.layout.stores_gradient and not work.layout.whole_tensors and policy.expert_groups == 1


def spreads_disk(work: Workload, policy: Policy) -> bool:
    """Whether the layers on disk lie evenly among the others, so that their update hides behind all of backward."""
    return work.settings.update_in_backward and not policy.weights_on_disk


def spreads_residents(work: Workload, policy: Policy) -> bool:
    """Whether resident layers lie evenly among the streamed ones, so that the link works throughout both passes.

    Otherwise they come first, and the forward pass runs through them while the host is still updating the others.
    """
    return (work.settings.update_in_backward or work.layout.whole_tensors) and not policy.cached_layers


def needs_no_sum(work: Workload, policy: Policy) -> bool:
    """Whether a layer of experts gets its whole gradient from one micro-batch, and so has no fp32 sum."""
    settings = work.settings
    takes_every_row = (settings.micro_batch_size or settings.batch_size) >= settings.batch_size
    is_one_line = takes_every_row and (
        settings.pack or settings.share_prefixes or not settings.batch_tokens
    )  # uneven rows are grouped by length
    is_whole = policy.micro_batch_size >= work.batch_size and not policy.slice_tokens
    return bool(
        work.size.expert_weights and work.size.experts_train and is_one_line and is_whole and not settings.ranks
    )


def last_resorts(policy: Policy) -> tuple[bool, bool, bool]:
    """What is chosen only to fit, however fast it would be: the disk, which wears, groups of experts, and slices."""
    return policy.uses_disk, policy.expert_groups > 1, bool(policy.slice_tokens)


def may_find_disk(settings: Settings) -> bool:
    """Whether state that fits nowhere else may go to a local disk that the settings do not name."""
    return settings.placement == "auto" and not settings.disk_dir and settings.disk_gb != 0


def may_accumulate(settings: Settings) -> bool:
    """Whether the search may divide a step into gradient accumulation steps."""
    return not (settings.accumulation_size or settings.update_in_backward)


def may_save_activations(settings: Settings, policy: Policy) -> bool:
    """Whether the search may spend spare memory on uncheckpointed layers.

    Gradient accumulation steps round the running gradient once each, so they are chosen only to fit, with none spare.
    """
    by_hand = settings.uncheckpointed_layers is not None or settings.checkpoint_interval is not None
    is_short = policy.checkpoint_interval > 1 or policy.expert_groups > 1
    return not by_hand and not is_short and policy.accumulation_size >= settings.full_rows


def selective_options(work: Workload, policy: Policy) -> list[bool]:
    """Selective checkpointing is the compiler's work, and slices save too little for it to matter."""
    if not work.compiled or policy.slice_tokens:
        return [False]
    by_hand = work.settings.selective_checkpointing
    return [False, True] if by_hand is None else [by_hand]


def depth_first_by_hand(settings: Settings, accumulation_size: int) -> int:
    rows = settings.depth_first_size or 0
    return rows if rows < accumulation_size else 0


def notices(work: Workload, plan: Plan, is_replayed: bool = False) -> Iterator[str]:
    """A sentence for each hand-set option that the plan does not follow."""
    settings, policy, depth = work.settings, plan.policy, work.size.backward_layers
    defaults = {field.name: field.default for field in fields(Settings)}
    streams = work.size.streamed(policy.resident_units)[0] > 0
    checkpointed = depth - policy.uncheckpointed_layers

    def differs(name: str) -> bool:
        return getattr(settings, name) != getattr(policy, name)

    # A micro-batch with room for a whole step's tokens takes as many rows as it may.
    is_whole = policy.micro_batch_size == work.batch_size and not policy.slice_tokens
    takes_short_rows = is_whole and (settings.micro_batch_size or 0) <= settings.batch_size
    all_resident = "all state stays on the compute device"
    on_device = f"{settings.optimizer} runs on the compute device"
    rules: list[tuple[str, object, str]] = [
        ("slice_tokens", differs("slice_tokens"), f"no row is longer than {settings.seq_len:,} tokens"),
        ("micro_batch_size", differs("micro_batch_size") and not takes_short_rows, _why_fewer_rows(work, policy)),
        ("accumulation_size", differs("accumulation_size"), f"a step has only {work.batch_size:,} full rows"),
        ("uncheckpointed_layers", differs("uncheckpointed_layers"), f"backward passes through only {depth:,} layers"),
        ("offloaded_layers", differs("offloaded_layers"), f"only {checkpointed:,} layers are checkpointed"),
        ("expert_groups", differs("expert_groups"), f"a layer has {work.size.experts:,} experts in grouped products"),
        ("checkpoint_interval", not checkpointed, "no layer is checkpointed"),
        ("disk_dir", not plan.disk_bytes, "everything fits in memory"),
        *((name, settings.optimizer != "adamw", "it is AdamW's") for name in ("beta1", "beta2", "eps")),
        ("disk_gb", settings.disk_gb and settings.placement == "host" and not settings.disk_dir, "it needs disk_dir"),
        ("share_update", settings.share_update and not streams, all_resident),
        *((name, streams and work.layout.whole_tensors, on_device) for name in ("share_update", "overlap_update")),
        ("gradient_slots", streams and work.layout.whole_tensors and settings.update_in_backward, on_device),
        *((name, not streams, all_resident) for name in ("gradient_slots", "overlap_update")),
        ("weight_slots", not (streams or settings.ranks), all_resident),
    ]
    every_layer = "every layer is checkpointed"
    if (settings.depth_first_size or 0) < policy.accumulation_size:  # any more turns it off, as asked
        rules.append(("depth_first_size", differs("depth_first_size"), every_layer))
    if settings.selective_checkpointing:
        reason = every_layer if checkpointed == depth else "it needs compiled layers and rows without slices"
        rules.append(("selective_checkpointing", checkpointed == depth or differs("selective_checkpointing"), reason))
    if is_replayed:
        given = {**vars(policy), "compile": plan.compiled, "share_update": plan.shares_update}
        given["placement"] = "auto" if policy.resident_units else "host"
        rules = [rule for rule in rules if rule[0] not in given]
        rules += [
            (name, getattr(settings, name) != given[name], "the plan is given") for name in given.keys() & defaults
        ]
    for name, is_ignored, reason in rules:
        if is_ignored and getattr(settings, name) != defaults[name]:
            yield f"{name}={getattr(settings, name)} does not take effect: {reason}."


def _why_fewer_rows(work: Workload, policy: Policy) -> str:
    if policy.slice_tokens:
        return "rows in slices go one at a time"
    return f"only {policy.micro_batch_size:,} full rows go through the model together"
