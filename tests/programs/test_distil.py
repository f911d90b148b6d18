"""Distillation, and scoring at a temperature, against plain PyTorch."""

import numpy as np
import pytest
import torch
from torch.nn.functional import cross_entropy, kl_div
from transformers import CONFIG_MAPPING, AutoModelForCausalLM

from megatrain import KL, Batch, DoesNotFit, Engine, InputError, Settings
from megatrain.data.tokenizer import load_tokenizer
from tests.model.small import small
from tests.reference import ROWS, WIDTH, assert_same_gradients, cpu_engine, saved_model, small_config, uneven_batch


def plain_kl(student, teacher, batch, reverse):
    total = 0
    for row, labels in zip(batch.input_ids, batch.labels, strict=True):
        logits = [model(torch.tensor(row)[None]).logits[0, :-1][labels[1:] != -100] for model in (student, teacher)]
        common = min(each.shape[1] for each in logits)
        ours, theirs = ((each[:, :common] / batch.temperature).log_softmax(-1) for each in logits)
        pair = (theirs.detach(), ours) if reverse else (ours, theirs.detach())
        total += kl_div(*pair, log_target=True, reduction="sum")
    return total / batch.targets


def taught_engine(folder, **settings):
    chosen = {"batch_size": ROWS, "seq_len": WIDTH, "device": "cpu", "dtype": "fp32", **settings}
    return Engine(folder / "student", Settings(**chosen), teacher=folder / "teacher")


def with_one_opening(batch):
    rows = [np.concatenate([[5, 6, 7, 8], row[4:]]) for row in batch.input_ids]
    return Batch(rows, temperature=1.5)


slow = pytest.mark.slow
STREAMED = {"placement": "host", "micro_batch_size": 1, "accumulation_size": 4, "uncheckpointed_layers": 2}
PADDED = {"vocab_size": 128}


@pytest.mark.parametrize(
    ("reverse", "student", "teacher", "settings"),
    [
        (False, {}, {"family": "qwen2", **PADDED}, STREAMED),
        (True, PADDED, {"family": "gemma2"}, {"share_prefixes": True}),
        pytest.param(False, {"family": "qwen2"}, {"family": "gpt2"}, {"pack": True}, marks=slow),
        pytest.param(True, {}, {"family": "mixtral"}, {"share_prefixes": True, "micro_batch_size": 1}, marks=slow),
        pytest.param(True, {}, {}, {"slice_tokens": 4}, marks=slow),
        pytest.param(False, {}, PADDED, {**STREAMED, "device": "cuda"}, marks=pytest.mark.gpu),
        pytest.param(True, PADDED, {}, {**STREAMED, "device": "cuda", "compile": True}, marks=pytest.mark.gpu),
    ],
)
def test_loss_and_gradients_equal_a_plain_kl(tmp_path, reverse, student, teacher, settings):
    student = saved_model(tmp_path / "student", num_hidden_layers=5, **student)
    teacher = saved_model(tmp_path / "teacher", hidden_size=64, **teacher).eval()
    batch = with_one_opening(uneven_batch(0)) if settings.get("share_prefixes") else uneven_batch(0)
    (expected := plain_kl(student, teacher, batch, reverse)).backward()
    with taught_engine(tmp_path, **settings) as engine:
        assert engine.evaluate(batch, loss=KL(reverse)) == pytest.approx(expected.item(), rel=1e-5)
        result = engine.backward(batch, loss=KL(reverse))
        gradients = dict(engine.named_gradients())
    assert result.loss == pytest.approx(expected.item(), rel=1e-5)
    assert bool(result.shared) == bool(settings.get("share_prefixes"))
    assert_same_gradients(gradients, {name: parameter.grad for name, parameter in student.named_parameters()})


def test_a_batch_is_scored_and_trained_at_its_temperature(tmp_path):
    model, tokens = saved_model(tmp_path, num_hidden_layers=1), torch.arange(24).view(3, 8)
    losses = cross_entropy(model(tokens).logits[:, :-1].transpose(1, 2) / 0.7, tokens[:, 1:], reduction="none")
    losses.square().sum().backward()
    with cpu_engine(tmp_path) as engine:
        result = engine.backward(Batch(tokens, temperature=0.7), loss=lambda _, rows: torch.cat(rows).square().sum())
        assert_same_gradients(dict(engine.named_gradients()), {name: p.grad for name, p in model.named_parameters()})
        with pytest.raises(InputError, match="made with teacher="):
            engine.step(Batch(tokens), loss=KL())
    torch.testing.assert_close(torch.stack(result.log_probabilities), -losses.detach())


def test_the_plan_holds_the_teacher_and_refuses_one_that_does_not_fit():
    settings = Settings(batch_size=2, seq_len=8, device="cpu", host_gb=4)
    student, teacher = small_config(num_hidden_layers=1), small_config(num_hidden_layers=2, hidden_size=256)
    with Engine(student, settings) as alone, Engine(student, settings, teacher=teacher) as taught:
        assert taught.plan.host_bytes - alone.plan.host_bytes > 4 * taught._teacher.decoder.parameters
        assert taught.plan.device_bytes > alone.plan.device_bytes
    with pytest.raises(DoesNotFit, match="with its teacher"):
        Engine(student, settings, teacher=small_config(num_hidden_layers=2, hidden_size=2**14))


def test_another_tokenizer_is_refused(tmp_path):
    for name, token in (("student", "<a>"), ("teacher", "<b>")):
        saved_model(tmp_path / name, "qwen2", vocab_size=300)
        (tokenizer := load_tokenizer(None)).add_tokens([token])
        tokenizer.save_pretrained(tmp_path / name)
    with pytest.raises(InputError, match="different tokenizers"):
        taught_engine(tmp_path)
    with pytest.raises(InputError, match="than padding makes"):
        Engine(small_config(), Settings(batch_size=2, seq_len=8), teacher=small_config(vocab_size=5000))


@slow
@pytest.mark.skipif("deepseek_v4" not in CONFIG_MAPPING, reason="this release of transformers lacks the model")
def test_a_teacher_whose_state_is_several_vectors_for_each_token(tmp_path):
    torch.manual_seed(0)
    (teacher := AutoModelForCausalLM.from_config(small("deepseek_v4")).eval()).save_pretrained(tmp_path / "teacher")
    student, batch = saved_model(tmp_path / "student", vocab_size=teacher.config.vocab_size), uneven_batch(0)
    with taught_engine(tmp_path, micro_batch_size=1) as engine:
        assert engine.evaluate(batch, loss=KL()) == pytest.approx(plain_kl(student, teacher, batch, False).item(), 1e-3)
