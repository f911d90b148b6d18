"""A recurrent state or a convolution never crosses from one packed row to the next."""

import sys
from itertools import pairwise
from types import SimpleNamespace

import pytest
import torch
from torch._dynamo.utils import counters
from transformers.models.nemotron_h import modeling_nemotron_h
from transformers.models.qwen3_5 import modeling_qwen3_5

from megatrain import Batch, Unsupported
from megatrain.kernels import delta_rule, delta_rule_tuning
from megatrain.model import attention, hybrid, scans
from megatrain.model.decoder import Decoder
from megatrain.model.families import FAMILIES, families_with
from megatrain.programs.measuring import Trial
from tests.command import run_in_process
from tests.model import survey
from tests.model.small import small
from tests.model.test_hybrid import PLAIN
from tests.reference import PlainTrainer, assert_same_gradients, assert_same_loss_and_gradients, cpu_engine
from tests.runtime.test_compiled import fresh_compiler, with_the_real_partitioner  # noqa: F401

HYBRIDS = sorted(set(families_with("packing")) - set(families_with("replaceable_attention")))


def rows_of(*lengths):
    generator = torch.Generator().manual_seed(0)
    return Batch([torch.randint(3, 60, (length,), generator=generator).tolist() for length in lengths])


def saved(folder, model_type, **changes):
    survey.save(small(model_type, **changes), folder)
    return survey.load(folder)


@pytest.mark.parametrize("model_type", [*HYBRIDS, "qwen3_5"])
def test_packed_rows_give_the_plain_loss_and_gradients(tmp_path, model_type):
    """Some rows are shorter than the convolution."""
    model = saved(tmp_path, model_type)
    with cpu_engine(tmp_path, pack=True, micro_batch_size=4, uncheckpointed_layers=1) as engine:
        assert not engine._work.size.sliceable
        assert_same_loss_and_gradients(engine, model, rows_of(9, 2, 3, 14, 5))


@pytest.mark.parametrize("model_type", ["jamba", "olmo_hybrid", "kimi_linear"])
def test_any_other_hybrid_is_not_packed(model_type):
    with pytest.raises(Unsupported, match="cannot be packed"):
        Decoder(small(model_type), torch.float32, 16, packed=True)


def test_a_hybrid_that_packs_is_not_sliced():
    with pytest.raises(Unsupported, match="in slices"):
        Decoder(small("qwen3_5"), torch.float32, 16, packed=True, sliced=True)


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
@pytest.mark.parametrize("model_type", ["qwen3_5", "nemotron_h"])
@pytest.mark.parametrize("part", ["convolution", "scan"])
def test_the_probe_notices_a_part_that_mixes_rows(monkeypatch, model_type, dtype, part):
    Decoder(small(model_type), dtype, 16, packed=True)
    if part == "scan":
        monkeypatch.setattr(scans, "_row_by_row", lambda scan, inputs, _: scan(*inputs))
    else:
        monkeypatch.setattr(scans, "convolve_apart", lambda convolve, line, *_: convolve(line))
    with pytest.raises(Unsupported, match="they see each other in layer"):
        Decoder(small(model_type), dtype, 16, packed=True)


def test_mambas_fused_kernel_never_gets_a_packed_line(monkeypatch):
    monkeypatch.setattr(
        modeling_nemotron_h, "mamba2_split_conv1d_scan_combined", lambda *_, **__: pytest.fail("called")
    )
    with cpu_engine(small("nemotron_h"), pack=True) as engine:
        assert engine.backward(rows_of(4, 5)).loss > 0


def test_transformers_has_its_own_functions_between_steps():
    before = dict(vars(modeling_qwen3_5))
    with cpu_engine(small("qwen3_5"), pack=True) as engine:
        engine.step(rows_of(4, 5))
        assert all(getattr(modeling_qwen3_5, name) is value for name, value in before.items())


@pytest.mark.parametrize(
    ("model_type", "has_fla", "packs"),
    [("qwen3_5_text", True, True), ("qwen3_5_text", False, False), ("lfm2", False, True), ("nemotron_h", True, False)],
)
def test_a_hybrid_packs_by_default_where_kernels_take_the_whole_line(monkeypatch, model_type, has_fla, packs):
    monkeypatch.setattr(attention, "has_flash", lambda *_: True)
    monkeypatch.setattr(attention, "find_spec", lambda _: has_fla)
    assert attention.packs_faster(small(model_type), torch.device("cuda"), torch.bfloat16) is packs


@pytest.mark.slow
def test_a_baseline_packs_a_hybrid_too(tmp_path):
    saved(tmp_path, "qwen3_5_text")
    options = ("system=native", f"model.path={tmp_path}", "data.lengths=chat", "train.steps=2")
    padded, packed = (run_in_process(*options, f"data.pack={pack}").losses for pack in (False, True))
    assert len(packed) == 2 and packed == pytest.approx(padded, rel=1e-5)


def _scan_rows(q, k, v, g, beta, cu_seqlens=None, **options):
    spans = [slice(None)] if cu_seqlens is None else [slice(*span) for span in pairwise(cu_seqlens.tolist())]
    q, k = (part.repeat_interleave(v.shape[2] // k.shape[2], dim=2) for part in (q, k))
    normalises = options.get("use_qk_l2norm_in_kernel", False)
    rows = ([part[:, span] for part in (q, k, v, g, beta)] for span in spans)
    return torch.cat([PLAIN(*row, use_qk_l2norm_in_kernel=normalises)[0] for row in rows], dim=1)


class _Passes:
    """What the operator calls in fla-core, in plain PyTorch."""

    listed_chunks = 0

    def prepare_chunk_indices(self, bounds, size):
        self.listed_chunks += 1
        return bounds.clone()

    def l2norm_fwd(self, x):
        scales = (x.square().sum(-1) + 1e-6).rsqrt()
        return (x * scales[..., None]).contiguous(), scales

    def l2norm_bwd(self, y, scales, dy):
        return ((dy - y * (dy * y).sum(-1, keepdim=True)) * scales[..., None]).contiguous()

    def chunk_gated_delta_rule_fwd(self, q, k, v, g, beta, **options):
        return g.clone(), _scan_rows(q, k, v, g, beta, **options), k.new_zeros((*g.shape, 64))

    def chunk_gated_delta_rule_bwd(self, q, k, v, g, beta, do, **options):
        of_q, of_k, of_v, of_g, of_beta = torch.func.vjp(lambda *x: _scan_rows(*x, **options), q, k, v, g, beta)[1](do)
        return [part.contiguous() for part in (of_q, of_k, of_v, of_beta, of_g)]


@pytest.fixture
def passes(monkeypatch):
    passes, public = _Passes(), lambda *inputs, **options: (_scan_rows(*inputs, **options), None)
    monkeypatch.setitem(sys.modules, "fla", SimpleNamespace(__version__=delta_rule.TESTED_VERSION))
    monkeypatch.setitem(sys.modules, "fla.ops.gated_delta_rule", SimpleNamespace(chunk_gated_delta_rule=public))
    monkeypatch.setattr(delta_rule, "_passes", lambda: passes)
    monkeypatch.setattr(hybrid, "_suits_kernels", lambda *_: True)
    # On a CPU, the trial follows each operator through a mode that `torch.func` cannot run under.
    monkeypatch.setattr("megatrain.programs.measuring._allocated", lambda _, work: work() or (1, 1))
    return passes


@pytest.mark.parametrize(("pack", "is_tested"), [(True, True), (False, True), (True, False)])
def test_the_kernels_give_the_plain_loss_and_gradients(tmp_path, passes, pack, is_tested):
    model = saved(tmp_path, "qwen3_5_text")
    if not is_tested:
        sys.modules["fla"].__version__ = "9.0"
    with cpu_engine(tmp_path, pack=pack, micro_batch_size=4, uncheckpointed_layers=1) as engine:
        passes.listed_chunks = 0
        assert_same_loss_and_gradients(engine, model, rows_of(9, 2, 3))
    assert passes.listed_chunks == (1 if pack and is_tested else 0)


@pytest.mark.slow
@pytest.mark.usefixtures("with_the_real_partitioner", "passes")
def test_a_compiled_layer_is_one_graph_that_the_trial_and_all_lines_share(tmp_path):
    model = saved(tmp_path, "qwen3_5_text")
    with cpu_engine(tmp_path, pack=True, compile=True, micro_batch_size=4, uncheckpointed_layers=0) as engine:
        with engine._runtime.computing():
            trial = Trial(engine._decoder, engine._fitting.kernels, None, torch.device("cpu"), True, False)
            trial.measure(4, engine.settings.seq_len)
        for lengths in ((9, 2, 3, 14), (7, 4), (13,)):
            assert_same_loss_and_gradients(engine, model, rows_of(*lengths))
            engine.update(0.0)
    assert not counters["graph_break"]
    assert counters["stats"]["unique_graphs"] == 5  # two kinds of layer, with and without gradients, and the loss


@pytest.mark.slow
@pytest.mark.usefixtures("with_the_real_partitioner", "passes")
def test_a_compiled_layer_is_one_graph_without_packing_too(tmp_path):
    model = saved(tmp_path, "qwen3_5_text")
    with cpu_engine(tmp_path, compile=True, micro_batch_size=2, uncheckpointed_layers=4) as engine:
        assert_same_loss_and_gradients(engine, model, rows_of(*[engine.settings.seq_len] * 2))
    assert not counters["graph_break"]


@pytest.mark.slow
@pytest.mark.usefixtures("with_the_real_partitioner")
def test_the_mode_that_fuses_other_hybrids_convolutions_breaks_no_graph(tmp_path, monkeypatch):
    monkeypatch.delitem(FAMILIES, "lfm2_moe")
    model = saved(tmp_path, "lfm2_moe")
    with cpu_engine(tmp_path, compile=True, micro_batch_size=2, uncheckpointed_layers=4) as engine:
        assert_same_loss_and_gradients(engine, model, rows_of(*[engine.settings.seq_len] * 2))
    assert not counters["graph_break"]


def test_tuning_keeps_only_configurations_that_the_kernel_allows():
    configs = [SimpleNamespace(all_kwargs=lambda n=n: {"num_warps": n, "BV": 64}) for n in (2, 4, 8)]

    def pruned(own_rule, size=128):
        return delta_rule_tuning._prune([{"num_warps": 4}], own_rule, configs, {}, K=size)

    assert pruned(None) == configs[1:2]
    assert pruned(lambda configs, *_, **__: configs[::2]) == configs[::2]
    assert pruned(None, size=256) == configs


@pytest.mark.gpu
def test_on_a_gpu_compiled_packed_rows_are_close_to_plain_fp32(tmp_path):
    """With heads of the published size, and rows that end inside a chunk and at its end."""
    pytest.importorskip("fla")
    model = saved(tmp_path, "qwen3_5_text", linear_key_head_dim=128, linear_value_head_dim=128)
    batch = rows_of(150, 2, 64, 70, 3, 129)
    with hybrid.suitable_kernels(torch.device("cpu"), torch.float32):
        loss, _, gradients = PlainTrainer(model, lr=0).step(batch)
    settings = {"device": "cuda", "placement": "host", "seq_len": 160, "micro_batch_size": 4}
    with cpu_engine(tmp_path, pack=True, compile=True, uncheckpointed_layers=0, **settings) as engine:
        assert engine.backward(batch).loss == pytest.approx(loss, rel=1e-2)
        assert_same_gradients(dict(engine.named_gradients()), gradients, tolerance=0.1)
    assert not counters["graph_break"]


@pytest.mark.gpu
def test_on_a_gpu_the_operator_equals_the_public_kernel_and_plain_rows():
    public = pytest.importorskip("fla.ops.gated_delta_rule").chunk_gated_delta_rule
    torch.manual_seed(0)
    bounds = torch.tensor([0, 150, 152, 216, 300], dtype=torch.int32, device="cuda")
    query, key, value = torch.randn(3, 1, 300, 2, 128, device="cuda", dtype=torch.bfloat16)
    decay, beta = -torch.rand(1, 300, 2, device="cuda") / 20, torch.rand(1, 300, 2, device="cuda").bfloat16()
    inputs = [part.clone().requires_grad_() for part in (query, key, value, decay, beta)]

    def results(output):
        return output, *torch.autograd.grad(output, inputs, value)

    ours = results(delta_rule.delta_rule(*inputs, bounds))
    torch.testing.assert_close(ours, results(public(*inputs, use_qk_l2norm_in_kernel=True, cu_seqlens=bounds)[0]))
    plain = results(_scan_rows(*inputs, bounds, use_qk_l2norm_in_kernel=True))
    assert all(
        (mine - exact).float().norm() < 0.03 * exact.float().norm() for mine, exact in zip(ours, plain, strict=True)
    )
