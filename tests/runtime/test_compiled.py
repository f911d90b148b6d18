"""Compiled layers, through the same compiler front end as on a GPU."""

import pytest
import torch
from torch._dynamo.utils import counters

from megatrain import Batch, Settings
from megatrain.model.decoder import Decoder
from megatrain.optim.formats import layout_for
from megatrain.planning.memory import uncheckpointed_layer_bytes
from megatrain.planning.plan import Policy
from megatrain.planning.workload import Workload
from megatrain.runtime import fp8_products
from megatrain.runtime.compiling import Kernels
from tests.programs.test_exactness import force_policy
from tests.reference import (
    ROWS,
    WIDTH,
    assert_same_gradients,
    assert_trains_like,
    cpu_engine,
    saved_model,
    small_config,
    uneven_batch,
)


@pytest.fixture(autouse=True)
def fresh_compiler():
    torch._dynamo.reset()
    counters.clear()


@pytest.fixture
def without_code_generation(monkeypatch):
    compile_ = torch.compile
    monkeypatch.setattr(torch, "compile", lambda f, dynamic, options: compile_(f, dynamic=dynamic, backend="aot_eager"))


@pytest.fixture
def with_the_real_partitioner(monkeypatch):
    compile_, backend = torch.compile, "aot_eager_decomp_partition"
    monkeypatch.setattr(torch, "compile", lambda f, dynamic, options: compile_(f, dynamic=dynamic, backend=backend))


def full_batch(step):
    return Batch(torch.randint(97, (ROWS, WIDTH), generator=torch.Generator().manual_seed(step)))


@pytest.mark.slow
@pytest.mark.parametrize("selective_checkpointing", [False, True])
def test_compiled_training_is_exact_and_all_layers_share_their_graphs(tmp_path, monkeypatch, selective_checkpointing):
    model = saved_model(tmp_path)
    force_policy(monkeypatch, selective_checkpointing=selective_checkpointing)
    with cpu_engine(
        tmp_path, compile=True, placement="host", micro_batch_size=3, uncheckpointed_layers=3, lr=1e-3
    ) as engine:
        assert_trains_like(engine, model, batches=full_batch)
    assert counters["stats"]["unique_graphs"] == 4  # forward, saving forward, recomputing, and the loss
    assert not counters["graph_break"]


@pytest.mark.mostly_slow(7)
@pytest.mark.usefixtures("with_the_real_partitioner")
@pytest.mark.parametrize("selective_checkpointing", [False, True])
@pytest.mark.parametrize(("family", "fp8"), [("llama", False), ("phi3", False), ("llama", True)])
def test_the_plan_knows_what_an_uncheckpointed_layer_saves(family, fp8, selective_checkpointing):
    decoder = Decoder(small_config(family, hidden_size=256, intermediate_size=704), torch.bfloat16)
    if fp8:
        fp8_products.convert(decoder)
    weights = [torch.zeros(unit.size, dtype=torch.bfloat16) for unit in decoder.units[:2]]
    for unit, flat in zip(decoder.units, weights, strict=False):
        unit.bind(flat)
    hidden, arguments = decoder.embed(torch.zeros((64, 32), dtype=torch.long))
    saved = []
    with torch.autograd.graph.saved_tensors_hooks(lambda tensor: saved.append(tensor), lambda _: None):
        Kernels(True, (64, 32), selective_checkpointing).output(
            decoder.templates[0], hidden.requires_grad_(), arguments[0]
        )
    sizes = {tensor.untyped_storage().data_ptr(): tensor.untyped_storage().nbytes() for tensor in saved}
    del sizes[weights[1].data_ptr()]
    settings = Settings(batch_size=64, seq_len=32, compile=True, fp8=fp8)
    work = Workload(decoder.size(), settings, layout_for(settings, "bf16"), has_gpu=True)
    policy = Policy(0, 64, 64, 1, 1, 64, selective_checkpointing=selective_checkpointing)
    assert sum(sizes.values()) == pytest.approx(uncheckpointed_layer_bytes(work, policy), rel=0.02)


@pytest.mark.parametrize(
    "policy", [{"uncheckpointed_layers": 0}, {"uncheckpointed_layers": 2, "selective_checkpointing": True}]
)
@pytest.mark.slow
def test_compiled_recomputing_draws_the_same_dropout_masks(monkeypatch, policy):
    force_policy(monkeypatch, **policy)
    config = small_config("gpt2", num_hidden_layers=2, resid_pdrop=0.3, scale_attn_by_inverse_layer_idx=False)
    gradients = []
    for compiled in (False, True):
        with cpu_engine(config, compile=compiled) as engine:
            engine.backward(full_batch(0))
            gradients.append(dict(engine.named_gradients()))
    assert_same_gradients(*gradients)


@pytest.mark.slow
@pytest.mark.usefixtures("without_code_generation")
def test_rows_of_varying_length_stop_recompiling(tmp_path):
    model = saved_model(tmp_path)
    with cpu_engine(tmp_path, compile=True, batch_size=12, seq_len=64, uncheckpointed_layers=0) as engine:
        assert_trains_like(
            engine, model, steps=25, batches=lambda step: uneven_batch(step, 1 + step % 12, 64 - 2 * step)
        )
    # Forward and recomputing, each for many rows and for one; and the loss, for many targets and for one.
    assert counters["stats"]["unique_graphs"] <= 6


@pytest.mark.slow
@pytest.mark.usefixtures("without_code_generation")
def test_packed_lines_of_any_length_share_their_graphs(tmp_path):
    model = saved_model(tmp_path)
    with cpu_engine(tmp_path, compile=True, pack=True, batch_size=12, seq_len=64, uncheckpointed_layers=0) as engine:
        assert_trains_like(engine, model, steps=5, batches=lambda step: uneven_batch(step, 9 - 2 * step, 64 - step))
    assert counters["stats"]["unique_graphs"] == 3
    assert not counters["graph_break"]


@pytest.mark.parametrize(("free_gb", "threads"), [(2, 1), (20, None)])
def test_a_full_host_gets_no_compile_workers(monkeypatch, free_gb, threads):
    given = []
    monkeypatch.setattr("megatrain.runtime.compiling.free_host_bytes", lambda: free_gb * 10**9)
    monkeypatch.setattr(torch, "compile", lambda _, dynamic, options: given.append(options.get("compile_threads")))
    Kernels(compiled=True, planned_shape=None)
    assert set(given) == {threads}


@pytest.mark.slow
def test_evaluating_shares_the_graph_of_the_loss_with_training(without_code_generation):
    with cpu_engine(small_config(), compile=True, micro_batch_size=ROWS) as engine:
        engine.step(full_batch(0))
        trained = counters["stats"]["unique_graphs"]
        engine.evaluate(full_batch(1))
    assert counters["stats"]["unique_graphs"] == trained + 1  # the layer without dropout
