"""A plan in words, for someone who knows ZeRO-Offload and activation checkpointing."""

from megatrain.planning.plan import Plan
from megatrain.planning.workload import Workload


def summarise(work: Workload, plan: Plan) -> str:
    parts = {
        "State": _state(work, plan),
        "Batch": _batch(work, plan),
        "Activations": _activations(work, plan),
        "Memory": _memory(work, plan),
    }
    heading = f"Plan, for each of {work.ranks:,} ranks:" if work.ranks > 1 else "Plan:"
    return "\n".join([heading, *(f"  {title}: {words}" for title, words in parts.items())])


def sharing_words(share_prefixes: bool | None, obstacle: str | None) -> str:
    if obstacle:
        return f"each row is computed whole, because {obstacle}"
    words = "tokens that rows begin with in common are computed once"
    if share_prefixes is None:
        return f"{words}, in a step that has enough of them"
    return words if share_prefixes else "each row is computed whole"


def _state(work: Workload, plan: Plan) -> str:
    total, streamed = work.size.streamed(0)[0], work.size.streamed(plan.policy.resident_units)[0]
    words = f"weights and optimizer state all stay {'on the GPU' if work.has_gpu else 'in place'}."
    if streamed:
        share = "all" if streamed == total else f"{streamed / total:.0%}"
        updater = "the CPU and the GPU update them together" if plan.shares_update else "the CPU updates them"
        updater = "the GPU updates them" if work.layout.whole_tensors and work.has_gpu else updater
        words = f"weights and optimizer state of {share} of the parameters are offloaded to host memory, and {updater}."
    if work.settings.has_adapters:
        place = "stays on the GPU" if work.has_gpu else "stays in place"
        if streamed:
            place = "streams from host memory" + (
                "" if streamed == total else f", but for {1 - streamed / total:.0%} of it"
            )
        words = (
            f"adapters of {work.size.trained.streamed(0)[0] / 1e6:,.3g}M parameters train. Their frozen base {place}."
        )
    elif frozen := total - work.size.trained.streamed(0)[0]:
        words += f" {frozen / total:.0%} of the parameters are frozen, and have only weights."
    if plan.disk_bytes:
        size, folder = f"{plan.disk_bytes / 1e9:,.3g} GB", work.settings.disk_dir or plan.disk_dir
        words += f" Of that, {size} are on disk in {folder}, and each step writes those {size} again."
        if plan.disk_dir:
            words += " They fit nowhere else. system.disk_dir names another folder, and memory.disk_gb=0 forbids it."
    if plan.policy.expert_groups > 1:
        words += f" A layer's experts stream in {plan.policy.expert_groups:,} groups."
    if work.settings.update_in_backward:
        words += " Each layer is updated during backward, and no gradient is stored."
    return words


def _batch(work: Workload, plan: Plan) -> str:
    policy = plan.policy
    steps = -(-work.batch_size // policy.accumulation_size)
    words = f"micro-batches of {_count(policy.micro_batch_size, 'row')} of {work.seq_len:,} tokens"
    if policy.slice_tokens:
        words = f"one row at a time, in slices of {policy.slice_tokens:,} tokens"
    if steps > 1:
        words += f", in {steps:,} gradient accumulation steps of {_count(policy.accumulation_size, 'row')}"
    return f"{words}. The layers are {'compiled' if plan.compiled else 'not compiled'}."


def _activations(work: Workload, plan: Plan) -> str:
    policy, depth = plan.policy, len(work.size.layers)
    saving = policy.uncheckpointed_layers
    checkpointed = work.size.backward_layers - saving
    sentences = [f"{checkpointed:,} of {_count(depth, 'layer')} are checkpointed, and recomputed in backward"]
    if policy.checkpoint_interval > 1 and checkpointed:
        sentences[0] += f", from the input of one layer in {policy.checkpoint_interval:,}"
    if work.size.lowest_trained:
        sentences.append(f"Backward leaves out the first {work.size.lowest_trained:,}, which are frozen")
    if policy.offloaded_layers:
        sentences.append(f"The checkpoints of the first {policy.offloaded_layers:,} are offloaded to host memory")
    if saving and policy.slice_tokens:
        sentences.append(f"The last {saving:,} recompute all but attention")
    elif saving and policy.selective_checkpointing:
        sentences.append(f"The last {saving:,} recompute only their norms and activation function")
    if policy.depth_first_size:
        rows = _count(policy.depth_first_size, "row")
        sentences.append(f"The last {saving:,} run forward and backward for {rows} at a time")
    if policy.cached_layers:
        sentences[-1] += ", and their weights stay on the GPU meanwhile"
    return ". ".join(sentences) + "."


def _memory(work: Workload, plan: Plan) -> str:
    if not work.has_gpu:
        return f"about {(plan.device_bytes + plan.host_bytes) / 1e9:,.1f} GB."
    return f"about {plan.device_bytes / 1e9:,.1f} GB on the GPU and {plan.host_bytes / 1e9:,.1f} GB on the host."


def _count(number: int, noun: str) -> str:
    return f"{number:,} {noun}{'' if number == 1 else 's'}"
