"""A program that streams a second, weights-only model between a trained one's forward and backward pass."""

import pytest
import torch
from torch.nn.functional import cross_entropy

from megatrain import Batch, DoesNotFit
from megatrain.model.decoder import Decoder
from megatrain.model.skeleton import load_config
from megatrain.model.weights import open_weights
from megatrain.programs import train
from megatrain.programs.head import Head
from megatrain.programs.passes import Passes
from megatrain.programs.score import forward_route
from megatrain.runtime.compiling import Kernels
from megatrain.runtime.routes import Graph, Visit
from megatrain.runtime.slots import SlotMisuse
from tests.reference import assert_same_gradients, cpu_engine, saved_model
from tests.runtime.test_gpu import delay

BATCH = Batch(torch.arange(6 * 14).view(6, 14))


def add_teacher(engine, folder):
    decoder = Decoder(load_config(folder), torch.float32, frozen=["*"])
    return engine._runtime.add_weights_only(decoder, open_weights(decoder, folder, 0))


def weigh_by_teacher(engine, teacher, change=lambda visit: visit):
    """Each target's loss counts as much as the teacher believes in it."""
    executor, kernels = engine._executor, Kernels(False, None)

    def program(division):
        steps, their_steps = division.steps(), executor.division(BATCH).steps()
        twins = {micro.number: micro for step in their_steps for group in step for micro in group.micro_batches}
        their_head = Head(teacher.decoder, kernels, BATCH, 100, (0, 0), engine.device)

        def weigh(micro, unit):
            their_head.score(twins[micro.number], unit)
            micro.weights = torch.cat([*their_head.log_probabilities().values()]).exp().to(engine.device)

        at_head = [
            visit._replace(run=lambda micro, unit, run=visit.run: run(twins[micro.number], unit))
            for visit in forward_route(teacher.decoder, Passes(teacher.decoder, kernels, (0, 0)))
        ]
        at_head += [
            Visit(teacher.decoder.head, weigh),
            Visit(engine._decoder.head, executor.head(BATCH, 0).loss, -1, True),
        ]
        route = train.route(engine._decoder, executor.policy, executor.passes(division.batch, 0), at_head)
        executor.runtime.run([*map(change, route)], steps)

    executor.execute(program, BATCH)
    engine._pending = True
    return dict(engine.named_gradients())


ON_A_GPU = [pytest.param(stream, marks=pytest.mark.gpu) for stream in ("uploads", "downloads", "compute")]


@pytest.mark.parametrize("late", [None, *ON_A_GPU])
@pytest.mark.parametrize(("layers", "depth_first_size"), [(1, None), (2, 3), (3, 2)])
def test_gradients_equal_plain_transformers(tmp_path, monkeypatch, layers, depth_first_size, late):
    student = saved_model(tmp_path / "student")
    teacher = saved_model(tmp_path / "teacher", hidden_size=64, num_hidden_layers=layers)
    tokens = torch.arange(6 * 14).view(6, 14)
    ours, theirs = (
        cross_entropy(model(tokens).logits[:, :-1].flatten(0, 1), tokens[:, 1:].flatten(), reduction="none")
        for model in (student, teacher)
    )
    (ours * (-theirs.detach()).exp()).sum().backward()
    if late:
        delay(monkeypatch, late)
    plan = {"placement": "host", "uncheckpointed_layers": 4, "depth_first_size": depth_first_size}
    with cpu_engine(tmp_path / "student", **plan, dtype="fp32", device="cuda" if late else "cpu") as engine:
        gradients = weigh_by_teacher(engine, add_teacher(engine, tmp_path / "teacher"))
    assert_same_gradients(gradients, {name: parameter.grad for name, parameter in student.named_parameters()})


def test_a_saved_graph_whose_weights_came_back_in_another_slot_raises(tmp_path):
    saved_model(tmp_path, num_hidden_layers=3)
    with cpu_engine(tmp_path, placement="host", uncheckpointed_layers=3) as engine:
        teacher = add_teacher(engine, tmp_path)
        with pytest.raises(SlotMisuse, match="saved graph"):
            weigh_by_teacher(engine, teacher, lambda visit: visit._replace(graph=Graph.NONE))


def test_a_second_model_must_fit_what_the_plan_left(tmp_path):
    saved_model(tmp_path)
    with cpu_engine(tmp_path) as engine:
        engine._runtime.host_bytes = 1000
        with pytest.raises(DoesNotFit, match="second model"):
            add_teacher(engine, tmp_path)
