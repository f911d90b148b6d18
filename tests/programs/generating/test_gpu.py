"""The Triton kernel, compiled layers and CUDA graphs together, against plain transformers in fp32."""

import pytest
import torch

from megatrain import Engine, Settings
from megatrain.programs.generating import generator, graphs, pages, room
from tests.programs.generating.plain import plain_logits, uneven_prompts
from tests.programs.generating.test_generate import model_of
from tests.reference import ROWS, WIDTH, saved_model, uneven_batch

pytestmark = pytest.mark.gpu

PROMPTS = uneven_prompts((1, 64, 70, 9, 30))
WIDE = {"hidden_size": 256, "intermediate_size": 256, "max_position_embeddings": 256, "num_hidden_layers": 2}
WINDOWED = {"layer_types": ["sliding_attention", "full_attention"], "sliding_window": 20}


def assert_near_fp32(model, replies, samples):
    gaps = []
    for row, reply in list(enumerate(replies))[::3]:
        expected = plain_logits(model, PROMPTS[row // samples], reply.tokens).log_softmax(dim=1)
        gaps.append((reply.log_probabilities - expected[range(len(expected)), reply.tokens]).abs().mean())
    assert max(gaps) < (0.12 if model.config.model_type == "gpt_oss" else 0.03), gaps  # rounding can change an expert


@pytest.mark.parametrize(("family", "compiled"), [("qwen2", True), ("gpt_oss", False)])
def test_replayed_steps_follow_the_latest_weights(tmp_path, monkeypatch, family, compiled):
    """Rows wait, start late, and then run out, so that a second graph is captured."""
    model, captured, capture = saved_model(tmp_path, family, **WIDE, **WINDOWED).cuda(), [], graphs.Replayed._capture
    monkeypatch.setattr(
        graphs.Replayed, "_capture", lambda self, array: capture(self, array) or captured.append(bool(self._graph))
    )
    monkeypatch.setitem(room.MOST_ROWS_AT_ONCE, "cuda", 30)
    monkeypatch.setattr(graphs, "_MOST_UNHALVED", 16)
    settings = Settings(batch_size=ROWS, seq_len=WIDTH, lr=3e-3, placement="host", compile=False)
    with Engine(tmp_path, settings) as engine:
        engine.step(uneven_batch(0))
        engine.generate([[3]], 1)
        engine._executor._generator._kernels = generator.Kernels(compiled, None)  # without compiling the training step
        replies = engine.generate(PROMPTS, [70, 20, 5, 70, 30], top_p=0.99, samples=8, seed=0)
        model.load_state_dict(dict(engine.named_weights()), strict=False)
        assert len(captured) >= 2 and all(captured)
        assert_near_fp32(model, replies, samples=8)
        before_bytes = torch.cuda.memory_allocated()
        assert engine.generate(PROMPTS, [70, 20, 5, 70, 30], top_p=0.99, samples=8, seed=0) == replies
        assert torch.cuda.memory_allocated() <= before_bytes
        assert not engine.step(uneven_batch(1)).skipped


def test_a_graph_widens_as_replies_prove_short_and_preempted_rows_catch_up(tmp_path, monkeypatch):
    model, widths, capture = saved_model(tmp_path, **WIDE).cuda(), [], graphs.Replayed._capture
    divide, preempt, preempted = room.Sizing.divide, pages.Schedule._preempt, []
    monkeypatch.setattr(graphs.Replayed, "_capture", lambda *given: capture(*given) or widths.append(given[1].shape[1]))
    monkeypatch.setattr(pages.Schedule, "_preempt", lambda self: preempt(self) or preempted.append(self))
    small = {"rows": 16, "further_rows": 32, "pages": 50}
    monkeypatch.setattr(room.Sizing, "divide", lambda *given: divide(*given)._replace(**small))
    with Engine(tmp_path, Settings(batch_size=ROWS, seq_len=WIDTH, placement="host", compile=False)) as engine:
        short = engine.generate(PROMPTS, 180, samples=16, stop_tokens=range(10), seed=0)
        assert max(widths) > widths[0]
        long = engine.generate([[3]] * 2 + PROMPTS, [3] * 2 + [180] * 5, samples=16, stop_tokens=[0], seed=0)[32:]
        assert preempted
    for replies in (short, long):
        assert_near_fp32(model, replies, samples=16)


@pytest.mark.parametrize("family", ["llama", "lfm2"])
def test_streamed_weights_give_the_same_replies(tmp_path, monkeypatch, family):
    model = model_of(tmp_path, family).cuda()
    with Engine(tmp_path, Settings(batch_size=ROWS, seq_len=WIDTH, placement="host", compile=False)) as engine:
        monkeypatch.setattr(generator, "holding_bytes", lambda _, __, unit: 1e15 * (unit.name != "layer 1"))
        assert_near_fp32(model, engine.generate(PROMPTS, 8, samples=2, seed=0), samples=2)
