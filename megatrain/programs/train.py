"""Training: through the model, to the loss, and back as far as anything trains. Its memory is the plan's."""

import math
from collections.abc import Iterator

from megatrain.batch import Batch
from megatrain.model.decoder import Decoder
from megatrain.planning.plan import Policy
from megatrain.programs.executor import Executor
from megatrain.programs.head import Head, Loss, OwnLoss
from megatrain.programs.micro_batches import Division
from megatrain.programs.passes import Passes
from megatrain.programs.score import forward_route
from megatrain.runtime.routes import Bound, Graph, Group, Visit
from megatrain.system import Shared, StepResult


def route(decoder: Decoder, policy: Policy, passes: Passes, at_head: list[Visit]) -> Iterator[Visit]:
    """A whole step up to its update. `at_head` turns the last layer's output into that output's gradient."""
    layers = decoder.layers
    checkpointed = range(decoder.lowest_trained, len(layers) - policy.uncheckpointed_layers)
    uncheckpointed = range(checkpointed.stop, len(layers))
    interval, offloaded = policy.checkpoint_interval, checkpointed[: policy.offloaded_layers]
    blocks = [checkpointed[first : first + interval] for first in range(0, len(checkpointed), interval)]

    # Forward. Only a block's first layer saves its input, on the GPU or on the host.
    yield from passes.before_embedding(saves=True)
    yield Visit(decoder.embedding, passes.embed)
    for layer in range(decoder.lowest_trained):
        yield Visit(layers[layer], passes.forward_dropping_input, layer)
    for block in blocks:
        saving = passes.forward_offloading_input if block[0] in offloaded else passes.forward
        for layer in block:
            yield Visit(layers[layer], saving if layer == block[0] else passes.forward_dropping_input, layer)

    # Through the layers that save all their activations, to the loss, and back.
    for layer in uncheckpointed:
        yield Visit(layers[layer], passes.forward_saving, layer, depth_first=True, graph=Graph.SAVES)
    yield from (visit._replace(depth_first=True) for visit in at_head)
    for layer in reversed(uncheckpointed):
        yield Visit(layers[layer], passes.backward_from_saved, layer, True, depth_first=True, graph=Graph.USES)

    # Backward. A block first gets its other inputs back. Then each layer is recomputed and differentiated.
    for block in reversed(blocks):
        for layer in block[:-1]:
            yield Visit(layers[layer], passes.forward, layer)
        for layer in reversed(block):
            yield Visit(layers[layer], passes.backward, layer, is_backward=True)
    if decoder.embedding_trains:
        yield Visit(decoder.embedding, passes.embed_backward, is_backward=True)
    yield from passes.after_embedding_backward()


def backward(executor: Executor, batch: Batch, step: int, loss: Loss | None) -> StepResult:
    """Leave the batch's gradient with every unit."""
    return executor.execute(
        lambda division: backward_through(executor.head(batch, step), executor, division, step, loss),
        batch,
        executor.settings.dropout,
    )


def update(executor: Executor, lr: float, grad_norm: float) -> None:
    """Apply the stored gradients. On the host that goes on in the background, and the next step starts behind it."""
    model = executor.model
    if model.on_device is None:
        model.optimizer.start(lr, grad_norm)
        return
    model.optimizer.begin(lr, grad_norm)
    with model.updating(), executor.runtime.streaming():
        model.on_device.apply_stored(model.gradients)


def backward_through(
    head: Head, executor: Executor, division: Division, step: int, loss: Loss | None = None
) -> StepResult:
    """One attempt at `backward`, with this head."""
    runtime, decoder, router_loss = executor.runtime, executor.model.decoder, executor.router_loss
    batch, passes = division.batch, executor.passes(division.batch, step)
    steps = division.steps_of_whole_groups() if loss else division.steps()
    own = OwnLoss(loss, head) if loss else None

    if router_loss:  # it needs the whole batch's counts before any part of the batch goes backward
        router_loss.reset(counting=True)
        if len(steps) > 1 or len(steps[0]) > 1:
            runtime.run(list(forward_route(decoder, passes)), steps)
            router_loss.end_counting()

    def reach_head(group: Group, unit: Bound) -> None:
        if router_loss:  # layers run again from here on
            router_loss.end_counting()
        if own:
            own.weigh(group, unit)

    at_head = Visit(decoder.head, head.loss, is_backward=True, begin=reach_head)
    visits = route(decoder, executor.policy, passes, [at_head])
    runtime.run(
        [visit._replace(in_slices=bool(executor.policy.slice_tokens)) for visit in visits], steps, executor.watch
    )

    value = sum(runtime.ranks.gather(own.value)) if own else executor.whole_loss(head, batch)
    grad_norm = executor.model.gradients.norm()
    return StepResult(
        value + (router_loss.value() if router_loss else 0),
        grad_norm,
        skipped=not math.isfinite(grad_norm),
        log_probabilities=executor.every_row(own.log_probabilities, batch) if own else None,
        shared=_shared(executor, steps) if division.tree else None,
    )


def _shared(executor: Executor, steps: list[list[Group]]) -> Shared:
    lines = [micro.line for step in steps for group in step for micro in group.micro_batches]
    own = Shared(
        tuple(len(places) - added for line in lines for places, added in zip(line.places, line.added, strict=True)),
        sum(len(line.merged) - len(line.targets) for line in lines),
    )
    each = executor.runtime.ranks.gather(own)
    return Shared(sum((rank.prefixes for rank in each), ()), sum(rank.targets for rank in each))
