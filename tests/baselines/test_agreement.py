"""The real libraries, started by the harness, train as the engine does."""

import importlib.util
from collections import Counter

import pytest
import torch
from torch.utils._python_dispatch import TorchDispatchMode
from transformers import AutoModelForCausalLM

from megatrain import Settings
from megatrain.baselines.plain import PlainModel, Setup
from tests.command import assert_compared, command_in_process, read_records, run_in_process, write_rows
from tests.reference import plain_loss, saved_model, small_config, uneven_batch

TRAINING = (
    "train.steps=4",
    "train.batch_size=7",
    "train.micro_batch_size=3",
    "optim.lr=1e-3",
    "optim.weight_decay=0.5",
)
SCHEDULE = ("optim.clip=0.3", "optim.schedule=linear")


def sweep(folder, systems, *overrides, **model):
    """11 rows make steps of 7 and 4, so micro-batches differ in rows, in targets, and in number from step to step."""
    saved_model(folder / "model", **model)
    batch = uneven_batch(0, rows=11)
    rows = [{"input_ids": i.tolist(), "labels": t.tolist()} for i, t in zip(batch.input_ids, batch.labels, strict=True)]
    path = write_rows(folder / "rows.jsonl", rows)
    inputs = ("model.path=model", f"data.path={path}", f"data.eval_path={path}", "train.eval_every=3")
    inputs += ("export_dir=tuned/${system.name}",)
    command_in_process(folder, "-m", f"system=megatrain,{systems}", *inputs, *TRAINING, *SCHEDULE, *overrides)
    engine, *others = read_records(folder)
    assert [record["config"]["system"]["name"] for record in others] == systems.split(",")
    assert min(engine["grad_norms"]) > 0.3  # clipping fires
    return engine, others


def assert_agree(engine, others, loss, norm):
    for record in others:
        name = record["config"]["system"]["name"]
        assert (name, record["status"], record["error"]) == (name, "ok", None)
        assert record["losses"] == pytest.approx(engine["losses"], rel=loss), name
        assert record["grad_norms"] == pytest.approx(engine["grad_norms"], rel=norm), name
        assert record["eval_losses"] == pytest.approx(engine["eval_losses"], rel=loss), name
        assert record["step_tokens"] == engine["step_tokens"]
        split = record["compute_seconds"], record["update_wait_seconds"]
        assert [sum(step) for step in zip(*split, strict=True)] == pytest.approx(record["step_seconds"]), name
        assert min(map(min, split)) > 0, name
        assert record["transfer_wait_seconds"] == []


@pytest.mark.slow
def test_fp32_losses_and_norms_equal_the_engines(tmp_path):
    engine, others = sweep(tmp_path, "zero3,fsdp,native", "train.dtype=fp32", tie_word_embeddings=True)
    assert_agree(engine, others, loss=2e-6, norm=2e-5)
    assert others[0]["plan"]["optimizer"] == "DeepSpeedZeroOptimizer_Stage3"
    assert others[0]["plan"]["deepspeed"]["zero_optimization"]["offload_param"]["device"] == "cpu"
    assert engine["eval_steps"] == [0, 3, 4]
    for system in ("megatrain", "zero3", "fsdp", "native"):
        exported = AutoModelForCausalLM.from_pretrained(tmp_path / "tuned" / system)
        assert plain_loss(exported, uneven_batch(0, rows=11)).item() == pytest.approx(
            engine["eval_losses"][-1], rel=2e-6
        )


@pytest.mark.exhaustive  # the next test compares the same systems from a random start
def test_a_random_start_is_the_same_for_every_system(tmp_path):
    untied = ("model.shape.tie_word_embeddings=false", "train.dtype=fp32", "train.seq_len=80")
    assert_compared(command_in_process(tmp_path, "-m", "system=megatrain,zero3,fsdp,native", *TRAINING, *untied))
    engine, *others = read_records(tmp_path)
    assert len(others) == 3
    assert_agree(engine, others, loss=2e-6, norm=2e-5)


@pytest.mark.slow
def test_every_system_trains_a_mixture_from_the_same_random_start(tmp_path):
    shape = {"num_hidden_layers": 2, "hidden_size": 32, "moe_intermediate_size": 16, "num_experts": 16}
    shape |= {"num_attention_heads": 4, "num_key_value_heads": 2, "head_dim": 8, "vocab_size": 320}
    small = ("model=qwen3_30b_a3b", *(f"model.shape.{key}={value}" for key, value in shape.items()))
    systems = "system=megatrain,zero3,fsdp,native"
    assert_compared(
        command_in_process(tmp_path, "-m", systems, *small, *TRAINING, "train.dtype=fp32", "train.seq_len=16")
    )
    engine, *others = read_records(tmp_path)
    assert len(others) == 3
    assert_agree(engine, others, loss=2e-6, norm=2e-5)


@pytest.mark.slow
def test_native_multiplies_a_mixtures_experts_in_bf16():
    class Noting(TorchDispatchMode):
        def __torch_dispatch__(self, func, types, args=(), kwargs=None):
            if "grouped_mm" in func.__name__:
                dtypes.add(args[1].dtype)
            return func(*args, **kwargs or {})

    shape = {"hidden_size": 64, "moe_intermediate_size": 32, "num_experts": 8, "vocab_size": 256}
    job = ["model=qwen3_30b_a3b", "model.layers=1", *(f"model.shape.{key}={size}" for key, size in shape.items())]
    job += ["train.batch_size=2", "train.seq_len=32", "train.steps=2", "train.dtype=bf16"]
    dtypes = set()
    with Noting():
        native = run_in_process(*job, "system=native")
    assert dtypes == {torch.bfloat16}
    assert native.grad_norms == pytest.approx(run_in_process(*job).grad_norms, rel=1e-2)


@pytest.mark.slow
def test_infinity_equals_the_engine_or_names_libaio(tmp_path):
    engine, (infinity,) = sweep(tmp_path, "infinity", "train.dtype=fp32", intermediate_size=16384)
    if infinity["status"] == "unsupported":
        assert "libaio" in infinity["error"]
        pytest.skip("libaio is missing")
    assert_agree(engine, [infinity], loss=2e-6, norm=2e-5)
    assert [path.suffix for path in (tmp_path / "results/records").iterdir() if path.suffix != ".lock"] == [".json"] * 2


@pytest.mark.slow
def test_partial_offloading_equals_the_engine(tmp_path):
    overrides = ("train.dtype=fp32", "system.liger=false", "system.offload_ratio=0.5")
    engine, (tuned,) = sweep(tmp_path, "zero3_tuned", *overrides)
    assert_agree(engine, [tuned], loss=2e-6, norm=2e-5)
    zero = tuned["plan"]["deepspeed"]["zero_optimization"]
    assert zero["offload_optimizer"]["ratio"] == 0.5
    assert "offload_param" not in zero


@pytest.mark.slow
def test_compiled_baselines_equal_the_engine(tmp_path):
    overrides = (
        "train.dtype=fp32",
        "system.liger=false",
        "data.pack=true",
        "data.eval_path=null",
        "train.eval_every=null",
    )
    assert_agree(*sweep(tmp_path, "fsdp_tuned,native_tuned", *overrides, num_hidden_layers=2), loss=2e-6, norm=2e-5)


@pytest.mark.slow
@pytest.mark.skipif(torch.cuda.is_available(), reason="there, only a row that does not fit gets tiles")
def test_tiled_mlps_equal_the_engine(tmp_path):
    long_rows = ("model.name=shape", "model.layers=2", "train.seq_len=4500", "train.batch_size=1", "train.steps=2")
    command_in_process(tmp_path, "-m", "system=megatrain,zero3_tuned", "system.liger=false", *long_rows)
    engine, tuned = read_records(tmp_path)
    assert_agree(engine, [tuned], loss=2e-6, norm=2e-5)
    assert tuned["plan"]["tile_tokens"] and tuned["plan"]["offloads_inputs"]
    assert tuned["threads"] == engine["threads"] == engine["environment"]["cores"]


@pytest.mark.parametrize("uncheckpointed", [0, 2])
def test_only_the_first_layers_of_a_baseline_are_recomputed(tmp_path, uncheckpointed):
    settings = Settings(batch_size=6, seq_len=14)
    model = PlainModel(
        Setup(small_config(), None, settings, torch.device("cpu"), torch.float32, tmp_path, None), torch.float32
    )
    model.recompute_layers(uncheckpointed)
    list(model.load())
    calls = Counter()
    for number, layer in enumerate(model.decoder.templates):
        layer.input_layernorm.register_forward_hook(lambda *_, number=number: calls.update([number]))
    plain_loss(model.module.train(), uneven_batch(0)).backward()
    assert list(calls.values()) == [2] * (5 - uncheckpointed) + [1] * uncheckpointed


@pytest.mark.slow
@pytest.mark.skipif(torch.cuda.is_available(), reason="they run on a GPU")
def test_a_baseline_that_cannot_run_says_why_and_does_not_fall_back(tmp_path):
    _, (tuned, reflow) = sweep(tmp_path, "zero3_tuned,reflow")
    for record, cause in ((tuned, "Liger kernels, which need a GPU"), (reflow, "Reflow needs a GPU")):
        assert (record["status"], record["losses"]) == ("unsupported", [])
        assert cause in record["error"]


@pytest.mark.gpu
@pytest.mark.skipif(not importlib.util.find_spec("liger_kernel"), reason="needs the liger extra")
@pytest.mark.parametrize("system", ["zero3", "zero3_tuned", "reflow", "fsdp", "fsdp_tuned", "native", "native_tuned"])
def test_bf16_tracks_the_engine_on_a_gpu(tmp_path, system):
    engine, (baseline,) = sweep(tmp_path, system, family="qwen2")
    assert_agree(engine, [baseline], loss=3e-3, norm=3e-2)
    assert baseline["allocator_retries"] == [0] * len(baseline["losses"])
